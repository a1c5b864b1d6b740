"""The steps that ask a model: the one named by MODEL, or without it a scripted stand-in."""

import asyncio
import os
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from perdure import Retry, current_step, step

WORD_SECONDS = 0.06
SCRIPT = (
    "This answer is scripted, and slow so that you can get in its way. Send a follow-up, reload "
    "the page, or kill the worker and start another: you will still end up with this answer once, "
    "whole. Mention an email to see an approval, or research to see a sub-agent. Set MODEL to talk "
    "to a real model."
)
FINDINGS = (
    "These findings are scripted too. They come from a sub-agent, which is a task of its own. Its "
    "plan and its text reach the page in the same feed as the chat's."
)
# By the reason that the model gives for stopping.
NOTES = {
    "length": "The answer was cut off at the model's length limit.",
    "content_filter": "The provider's filter stopped the answer.",
}


class Message(BaseModel):
    role: Literal["user", "assistant", "findings", "note"]
    text: str


class Email(BaseModel):
    """Send an email."""

    to: str
    body: str


class Research(BaseModel):
    """Have a researcher look into a topic."""

    topic: str


class Reply(BaseModel):
    text: str
    emails: list[Email] = []
    research: list[Research] = []
    #: What the user should know, if this is not a whole answer.
    note: str = ""


TOOLS: dict[str, type[Email | Research]] = {"send_email": Email, "research": Research}


@step(retry=Retry(attempts=3), timeout=300)
async def ask_model(history: list[Message]) -> Reply:
    if model := os.environ.get("MODEL"):
        return await _real(model, history, tools=True)
    last = history[-1]
    if last.role == "findings":
        return await _speak(Reply(text="The researcher has reported, and its findings are above."))
    if "research" in last.text.lower():
        topic = Research(topic=last.text)
        return await _speak(Reply(text="I will look into it.", research=[topic]))
    if "email" in last.text.lower():
        email = Email(to="team@example.com", body=last.text)
        return await _speak(Reply(text="I have drafted it. May I send it?", emails=[email]))
    return await _speak(Reply(text=SCRIPT))


@step(retry=Retry(attempts=3), timeout=300)
async def ask_researcher(prompt: str) -> Reply:
    if model := os.environ.get("MODEL"):
        return await _real(model, [Message(role="user", text=prompt)], tools=False)
    return await _speak(Reply(text=FINDINGS))


async def _speak(reply: Reply) -> Reply:
    for word in reply.text.split():
        current_step().stream(word + " ")
        await asyncio.sleep(WORD_SECONDS)
    return reply


async def _real(model: str, history: list[Message], tools: bool) -> Reply:
    import openai

    request: dict[str, Any] = {"model": model, "messages": [_for_model(m) for m in history]}
    if tools:
        request["tools"] = [openai.pydantic_function_tool(t, name=n) for n, t in TOOLS.items()]
    text, reason, calls = "", None, dict[int, list[str]]()
    async with (
        openai.AsyncOpenAI(max_retries=0) as client,
        await client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        ) as stream,
    ):
        async for chunk in stream:
            if chunk.usage:
                current_step().usage(chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
            for choice in chunk.choices:
                reason = choice.finish_reason or reason
                if words := choice.delta.content or choice.delta.refusal:
                    current_step().stream(words)
                    text += words
                for part in choice.delta.tool_calls or ():
                    call = calls.setdefault(part.index, ["", ""])
                    if part.function:
                        call[0] += part.function.name or ""
                        call[1] += part.function.arguments or ""
    if reason is None:  # the client takes a connection that closes early for the end
        raise ConnectionError("The model's stream broke off.")
    if reason in NOTES:  # its last call of a tool may be unfinished, so none is made
        return Reply(text=text, note=NOTES[reason])
    try:
        made = [TOOLS[name].model_validate_json(arguments) for name, arguments in calls.values()]
    except (KeyError, ValidationError):
        return Reply(text=text, note="The model called a tool wrongly, so nothing was done.")
    return Reply(
        text=text,
        emails=[call for call in made if isinstance(call, Email)],
        research=[call for call in made if isinstance(call, Research)],
        note="" if text or made else "The model gave no answer.",
    )


def _for_model(message: Message) -> dict[str, str]:
    """Findings and notes quote what a model wrote, so they do not get the system's role."""
    if message.role in ("user", "assistant"):
        return {"role": message.role, "content": message.text}
    return {"role": "user", "content": f"[{message.role}] {message.text}"}

"""The chat's durable side: one actor for each conversation, and a sub-agent that it can call."""

import asyncio
from typing import Annotated

from pydantic import Field

from examples.chat.model import Email, Message, ask_model, ask_researcher
from perdure import (
    Actor,
    App,
    Denied,
    OutcomeUnknown,
    emit,
    handler,
    plan,
    require_approval,
    step,
    take_messages,
)

app = App("chat")

# How often the model is asked in one turn, so that it cannot go on calling tools for ever.
MOST_ROUNDS = 6


@step(at_most_once=True)
async def send_email(email: Email) -> None:
    """Stands for a mail service: nothing is sent."""


@step
async def unfinished_answer(key: str) -> str:
    """What the model had streamed when it was stopped. It is in the actor's stream."""
    view = await app.inspect(Chat, key)
    return "".join(streamed.exact for streamed in view.streamed if not streamed.finished)


@app.task
async def research(topic: str) -> str:
    """A sub-agent. The page gets its plan and its text in the chat's own feed."""
    asking, answering = plan(["Choose the questions", "Answer them"])
    with asking:
        questions = await ask_researcher(f"List three short questions about this: {topic}")
    with answering:
        findings = await ask_researcher(f"Answer these briefly:\n{questions.text}")
    return f"{findings.text}\n{findings.note}".strip()


@app.actor
class Chat(Actor):
    history: list[Message] = []

    @handler(on_failure="keep")
    async def say(self, text: Annotated[str, Field(min_length=1, max_length=10_000)]) -> None:
        try:
            await self.add(Message(role="user", text=text))
            for _ in range(MOST_ROUNDS - 1):
                has_findings = await self.answer()
                # What the user has sent meanwhile joins this turn.
                follow_ups = [Message(role="user", **each) for each in await take_messages()]
                if not (has_findings or follow_ups):
                    return
                await self.add(*follow_ups)
            await self.answer()
        except asyncio.CancelledError:
            self.history.append(Message(role="note", text="Stopped."))
            raise
        except Exception:
            self.history.append(Message(role="note", text="That failed. See the worker's log."))
            raise

    async def answer(self) -> bool:
        """Returns whether there are findings that the model has yet to read."""
        try:
            reply = await ask_model(self.history)
        except asyncio.CancelledError:
            if text := await unfinished_answer(self.key):
                self.history.append(Message(role="assistant", text=text))
            raise
        await self.add(
            Message(role="assistant", text=reply.text), Message(role="note", text=reply.note)
        )
        for call in reply.research:
            await self.add(Message(role="findings", text=await research(call.topic)))
        for email in reply.emails:
            await self.add(Message(role="note", text=await self.deliver(email)))
        return bool(reply.research)

    async def add(self, *messages: Message) -> None:
        """Committed at once, so that a page that is loaded in mid-turn shows them."""
        self.history += [message for message in messages if message.text]
        await self.commit()
        emit("changed")

    async def deliver(self, email: Email) -> str:
        try:
            await require_approval("send_email", email, scopes=["session"])
            await send_email(email)
        except Denied:
            return f"The email to {email.to} was not sent."
        except OutcomeUnknown:
            return f"The email to {email.to} may or may not have been sent."
        return f"The email to {email.to} was sent."

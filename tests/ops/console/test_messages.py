import json
import random

import pytest

from perdure import step
from perdure.ops.console import transcripts
from perdure.ops.inspect.messages import joined, messages_of, prompt_in, reply_in

ARGS = {"order": 7}
CALL = {"name": "find", "arguments": json.dumps(ARGS)}
# A question, a call of a tool and its result; and the call as a response has it.
SHAPES = {
    "chat completions": (
        {"role": "user", "content": "Hi"},
        chat := {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "sent"},
        {"body": [json.dumps({"choices": [{"message": chat}]}).encode()]},
    ),
    "responses": (
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        item := {"type": "function_call", **CALL},
        {"type": "function_call_output", "output": "sent"},
        {"output": [item]},
    ),
    "anthropic": (
        {"role": "user", "content": "Hi"},
        use := {
            "role": "assistant",
            "content": [{"type": "tool_use", "name": "find", "input": ARGS}],
        },
        {"role": "user", "content": [{"type": "tool_result", "content": "sent"}]},
        {"type": "message", **use},
    ),
    "gemini": (
        {"role": "user", "parts": [{"text": "Hi"}]},
        said := {"role": "model", "parts": [{"functionCall": {"name": "find", "args": ARGS}}]},
        {"role": "user", "parts": [{"functionResponse": {"response": "sent"}}]},
        {"candidates": [{"content": said}]},
    ),
    "langchain": (
        ("human", "Hi"),
        ai := {"type": "ai", "content": "", "tool_calls": [{"name": "find", "args": ARGS}]},
        {"type": "tool", "content": "sent"},
        {"value": ai},
    ),
}


@pytest.mark.parametrize("library", SHAPES)
def test_each_librarys_messages_read_the_same(library):
    *history, response = SHAPES[library]
    prompt = prompt_in({"body": json.dumps({"system": "Be brief.", "messages": history, "n": 1})})
    assert (prompt.instructions, prompt.rest) == ("Be brief.", {"n": 1})
    read = joined([message for item in prompt.history for message in messages_of(item)])
    assert [(role, *part[:2]) for role, parts in read for part in parts] == [
        ("user", "text", "Hi"),
        ("assistant", "call", ARGS),
        ("tool", "result", "sent"),
    ]
    assert reply_in(response) == read[1:2]


async def test_steps_of_any_shape_are_drawn_once_each_and_show_no_secret(app, web, monkeypatch):
    monkeypatch.setattr(transcripts, "STEPS", 25)
    chance, secret = random.Random(4), "sk-ant-api03-" + "Zq8xW2" * 12
    keys = [
        "role",
        "type",
        "content",
        "parts",
        "tool_calls",
        "function",
        "name",
        "args",
        "text",
        "value",
        "output",
    ]
    leaves = [None, 1, b"{", "{", "user", "assistant", "tool", "tool_use", "<i>", secret]

    def anything(depth):
        if depth == 0 or chance.random() < 0.3:
            return chance.choice(leaves)
        items = [anything(depth - 1) for _ in range(chance.randrange(5))]
        return items if chance.random() < 0.4 else {chance.choice(keys): item for item in items}

    def message():
        role = chance.choice(["user", "assistant", "tool"])
        return {"role": role, "content": anything(3), chance.choice(keys): anything(3)}

    calls = [[anything(3), message(), anything(4)] for _ in range(100)]

    @step
    async def model(messages: list, system: object) -> object:
        return messages[1]

    @app.task
    async def job() -> None:
        for messages in calls:
            await model(messages, messages[0])

    async with app.worker():
        await job.options(id="j")()
    pages = [(await web.get(f"/transcript?id=j&skip={skip}")).text for skip in range(0, 100, 25)]
    assert [page.count('<section id="step-') for page in pages] == [25] * 4
    assert not any("Zq8x" in page or "<i>" in page for page in pages)

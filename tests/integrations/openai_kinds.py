"""Each kind of agent of the OpenAI Agents SDK, as a program that takes either runner."""

import dataclasses
import sys
from pathlib import Path

import agents
from agents import Agent, function_tool
from agents.mcp import MCPServerStdio
from pydantic import BaseModel

from perdure.openai_agents import ListSession, not_a_step
from tests.support import mcp_counter
from tests.support.responses_server import call, say

IMAGE = "data:image/png;base64,AA=="
KINDS = {}


def kind(*turns):
    """`turns` are the model's replies to a prompt, by how many rounds of calls have followed."""

    def script(body):
        if "include" not in body:  # a request to compact
            return [{"type": "compaction", "encrypted_content": "All that was said."}]
        items = body["input"]
        asked = max(at for at, item in enumerate(items) if item.get("role") == "user")
        if items[asked]["content"] == "inner":
            return [say("The inner agent's answer.")]
        rounds = {item["call_id"].rpartition("_")[0] for item in items[asked:] if "call_id" in item}
        return turns[len(rounds)] if len(rounds) < len(turns) else [say(f"Saw {len(items)} items.")]

    return lambda program: KINDS.setdefault(program.__name__, (program, script))


class Forecast(BaseModel):
    degrees: int


@dataclasses.dataclass
class Reading:
    degrees: int

    def __str__(self):
        return f"{self.degrees} {getattr(self, 'unit', 'of no unit')}"


@function_tool
async def weather(city: str) -> Forecast:
    return Forecast(degrees=len(city))


@function_tool(needs_approval=True)
async def refund(order: str) -> str:
    return f"refunded {order}"


def shown(result):
    usage = result.context_wrapper.usage
    return repr((result.final_output, result.to_input_list(), usage.requests, usage.total_tokens))


def seen(event):
    if event.type == "raw_response_event":
        return type(event.data).__name__, event.data.model_dump(exclude_unset=True, warnings=False)
    return event.type, getattr(event, "name", None)


async def approving(runner, agent, streamed=False, **options):
    """The SDK's own loop. A DurableRunner goes round it once."""
    state, events = "go", []
    while True:
        if streamed:
            result = runner.run_streamed(agent, state, **options)
            events += [seen(event) async for event in result.stream_events()]
        else:
            result = await runner.run(agent, state, **options)
        if not result.interruptions:
            return shown(result), events
        state = result.to_state()
        for item in result.interruptions:
            state.approve(item)


@kind([call("weather", city="Oslo")], [say('{"degrees": 4}')])
async def typed_output(runner, model, folder):
    return await approving(runner, Agent("a", model=model, tools=[weather], output_type=Forecast))


@kind([call("chart")], [call("read")], [call("broken")])
async def odd_results(runner, model, folder):
    async def chart():
        return agents.ToolOutputText(text="A chart"), agents.ToolOutputImage(image_url=IMAGE)

    async def read():
        reading = Reading(4)
        reading.unit = "Celsius"
        return reading

    async def broken():
        raise KeyError("gone")

    tools = [function_tool(tool) for tool in (chart, read, broken)]
    return await approving(runner, Agent("a", model=model, tools=tools))


@kind([call("transfer_to_b")], [call("weather", city="Oslo")])
async def streamed_handoff(runner, model, folder):
    other = Agent("b", model=model, tools=[weather])
    return await approving(runner, Agent("a", model=model, handoffs=[other]), streamed=True)


@kind([call("refund", order="7")])
async def streamed_approval(runner, model, folder):
    session = ListSession([])
    agent = Agent("a", model=model, tools=[refund])
    return await approving(runner, agent, streamed=True, session=session), session.items


@kind([call("clerk", input="inner")])
async def streamed_inner_agent(runner, model, folder):
    events = []
    inner = Agent("b", model=model)
    tool = inner.as_tool("clerk", "", on_stream=lambda each: events.append(seen(each["event"])))
    return await approving(runner, Agent("a", model=model, tools=[tool])), events


@kind()
async def guardrail(runner, model, folder):
    @agents.input_guardrail(run_in_parallel=False)
    async def check(ctx, agent, input):
        verdict = await runner.run(Agent("b", model=model), "inner")
        return agents.GuardrailFunctionOutput(verdict.final_output, False)

    return await approving(runner, Agent("a", model=model, input_guardrails=[check]))


async def remembering(runner, model, session):
    agent = Agent("a", model=model)
    await session.add_items([{"role": "user", "content": "hi"}])  # and the same is said again
    return (
        shown(await runner.run(agent, "hi", session=session)),
        await session.pop_item(),
        await session.get_items(),
    )


@kind()
async def session_in_a_file(runner, model, folder):
    return await remembering(runner, model, agents.SQLiteSession("ann", Path(folder, "chat.db")))


@kind()
async def session_in_memory(runner, model, folder):
    return await remembering(runner, model, agents.SQLiteSession("ann"))


async def compacting(runner, model, store):
    session = agents.OpenAIResponsesCompactionSession(
        "ann", store, client=model._client, should_trigger_compaction=lambda context: True
    )
    result = await runner.run(Agent("a", model=model), "hi", session=session)
    assert [item["type"] for item in await session.get_items()] == ["compaction"]
    return shown(result)


@kind()
async def compaction_in_a_file(runner, model, folder):
    return await compacting(runner, model, agents.SQLiteSession("ann", Path(folder, "chat.db")))


@kind()
async def compaction_in_memory(runner, model, folder):
    return await compacting(runner, model, agents.SQLiteSession("ann"))


class OwnSession:
    session_id, session_settings = "ann", None

    def __init__(self):
        self.kept = []

    async def get_items(self, limit=None):
        return self.kept[-limit:] if limit else list(self.kept)

    async def add_items(self, items):
        self.kept += items

    async def pop_item(self):
        return self.kept.pop()

    async def clear_session(self):
        self.kept.clear()


@kind()
async def own_session(runner, model, folder):
    return await remembering(runner, model, not_a_step(OwnSession()))


def counter(folder, **options):
    arguments = ["-S", mcp_counter.__file__, str(Path(folder, "mcp.log"))]
    return MCPServerStdio({"command": sys.executable, "args": arguments}, **options)


@kind([call("add", a=2, b=3)])
async def mcp_server(runner, model, folder):
    async with counter(folder, require_approval="always") as server:
        prompt = (await server.get_prompt("sums")).messages[0].content.text
        agent = Agent("a", model=model, instructions=prompt, mcp_servers=[server])
        return await approving(runner, agent)


SHELL = {"type": "shell_call", "status": "completed", "action": {"commands": ["ls"]}}
EXEC = {"type": "exec", "command": ["ls"], "env": {}}
PATCH = {"type": "create_file", "path": "a.txt", "diff": "+a\n"}


class Editor:
    def __init__(self, folder):
        self.folder = folder

    def create_file(self, operation):
        Path(self.folder, operation.path).write_text(operation.diff)
        return agents.ApplyPatchResult(output=f"Created {operation.path}")

    update_file = delete_file = create_file


@kind(
    [{"type": "apply_patch_call", "status": "completed", "operation": PATCH}],
    [SHELL],
    [{"type": "local_shell_call", "status": "completed", "action": EXEC}],
)
async def shell_and_patch(runner, model, folder):
    async def shell(request):
        text = Path(folder, "a.txt").read_text()
        return agents.ShellResult([agents.ShellCommandOutput(stdout=text)])

    tools = [
        agents.ApplyPatchTool(editor=Editor(folder)),
        agents.ShellTool(executor=shell, needs_approval=True),
        agents.LocalShellTool(executor=lambda request: str(request.data.action.command)),
    ]
    return await approving(runner, Agent("a", model=model, tools=tools))


CLICK = {"type": "click", "x": 1, "y": 2, "button": "left"}


@kind(
    [{"type": "computer_call", "status": "completed", "action": CLICK, "pending_safety_checks": []}]
)
async def computer(runner, model, folder):
    class Screen(agents.Computer):
        environment, dimensions = "browser", (8, 8)

        def click(self, x, y, button):
            Path(folder, "screen").write_text(f"{x}{y}==")

        def screenshot(self):
            return Path(folder, "screen").read_text()

        double_click = scroll = type = wait = move = keypress = drag = click

    return await approving(runner, Agent("a", model=model, tools=[agents.ComputerTool(Screen())]))

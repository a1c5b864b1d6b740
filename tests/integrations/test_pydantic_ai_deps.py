"""What tools change in `deps`, toolsets of the user's own class, tokens, and `durable_agents`."""

import asyncio
import itertools
import threading
from collections import Counter, UserDict
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel, ConfigDict
from pydantic_ai import (
    Agent,
    CancellationToken,
    FunctionToolset,
    ModelResponse,
    ModelRetry,
    RunCancelled,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDefinition,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapperCapability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, DynamicToolset, ToolsetTool
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR
from pydantic_core import SchemaSerializer, core_schema

from perdure import Actor, App, NotDurable, Retry, handler, testing, wait_signal
from perdure.integrations.common import frames
from perdure.pydantic_ai import Durability, durable_agents


def calling(*turns):
    """A model that calls the tools of each turn together, and then gives their last results."""

    async def answer(messages, info):
        if (turn := len(messages) // 2) < len(turns):
            return ModelResponse([ToolCallPart(name, {}) for name in turns[turn].split()])
        return ModelResponse([TextPart(str([part.content for part in messages[-1].parts]))])

    return FunctionModel(answer)


async def durably(work):
    """The test kit replays the handler after every step."""
    app = App("deps")

    @app.task
    async def job() -> str:
        return repr(await work())

    async with testing.env(app):
        return await job()


class Profile(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = ""


class Tally:
    def __init__(self):
        self._total = 0

    def __repr__(self):
        return str(self._total)


@dataclass
class Deps:
    client: object = field(default_factory=threading.Lock, repr=False)
    count: int = 0
    items: list = field(default_factory=lambda: [[1], [2]])
    index: dict = field(default_factory=lambda: {"a": 1, "b": 2, 3: Counter()})
    tags: set = field(default_factory=set)
    profile: Profile = field(default_factory=Profile)
    tally: Tally = field(default_factory=Tally)
    current: object = None
    extras: UserDict = field(default_factory=UserDict)


async def test_changes_to_deps_are_those_of_the_plain_run():
    calls = []

    def first(ctx: RunContext[Deps]) -> None:
        calls.append(deps := ctx.deps)
        deps.items.reverse()
        deps.items.append({"new": (new := Profile(name="new"))})
        deps.current, deps.index["a"] = deps.items[0], deps.index.pop("a")
        deps.index["new"], deps.profile.name, deps.profile.age = new, "Ann", 3
        deps.tags.add("x")
        deps.items.append((Profile(part=deps.current),))
        deps.extras["bytes"] = b"a"

    def second(ctx: RunContext[Deps]) -> None:
        calls.append(deps := ctx.deps)
        deps.current.append("through another name")
        deps.index["new"].name = "renamed"
        deps.index[3]["tea"] += 1
        deps.tally._total += 1
        del deps.index["b"]
        raise ModelRetry("Again.")

    def third(ctx: RunContext[Deps]) -> None:
        calls.append(ctx.deps)
        ctx.deps.count += 1
        ctx.deps.items.append(Profile(name="late"))
        raise LookupError

    async def work():
        with pytest.raises(LookupError) as failure, durable_agents():
            await agent.run("go", deps=(deps := Deps()))
        assert vars(failure.value).keys() <= {"__notes__"}
        return deps, deps.profile.model_dump(exclude_unset=True)

    agent = Agent(calling("first", "second", "third"), tools=[first, second, third])
    assert await durably(work) == repr(await work())
    assert len(calls) == 6


@pytest.mark.slow
async def test_deps_that_outlive_the_handler_are_changed_once_and_not_by_a_failed_attempt():
    app, kept, attempts = App("deps"), Deps(items=[]), []

    def add(ctx: RunContext) -> None:
        ctx.deps.items.append("tea")
        attempts.append(None)
        if len(attempts) == 1:
            raise OSError

    durability = Durability(tool_step={"retry": Retry(attempts=2)})
    agent = Agent(calling("add"), tools=[add], capabilities=[durability])

    @app.actor
    class Shop(Actor):
        items: list[str] = []
        stock: dict[str, list[str]] = {"tea": []}

        @handler
        async def order(self) -> None:
            await agent.run("go", deps=kept)
            await agent.run("go", deps=Deps(items=self.items, index=self.stock))
            await agent.run("go", deps=Deps(items=self.stock["tea"], index=self.stock))

        @handler
        async def ordered(self) -> list[str]:
            return self.items + self.stock["tea"]

    async with testing.env(app):
        await Shop.ref("a").order()
        await Shop.ref("a").order()
        assert await Shop.ref("a").ordered() == ["tea"] * 4
    assert kept.items == ["tea"] * 2


@pytest.mark.parametrize("tool", ["append", "count", "pick", "in_turn", "connect"])
async def test_a_change_that_would_be_lost_is_refused(tool):
    async def append(ctx: RunContext[Deps]) -> None:
        ctx.deps.items.append(0)

    async def count(ctx: RunContext[Deps]) -> None:
        ctx.deps.count += 1
        await asyncio.sleep(0.01)

    async def pick(ctx: RunContext[Deps]) -> None:
        """One moves a part while the other replaces it."""
        if next(turns) % 2:
            ctx.deps.current = ctx.deps.profile
            await asyncio.sleep(0.02)
        else:
            ctx.deps.profile = Profile(name="other")
            await asyncio.sleep(0.01)

    async def connect(ctx: RunContext[Deps]) -> None:
        ctx.deps.current = threading.Lock()

    async def work():
        await agent.run("go", deps=(deps := Deps(items=[])))
        return deps.count + len(deps.items)

    turns = itertools.count()
    tools = [append, count, pick, connect, Tool(count, name="in_turn", sequential=True)]
    agent = Agent(calling(f"{tool} {tool}"), tools=tools, capabilities=[Durability()])
    if tool in ("count", "pick", "connect"):
        with pytest.raises(NotDurable, match="be recorded" if tool == "connect" else "same time"):
            await durably(work)
    else:
        assert await durably(work) == "2"


async def test_an_output_step_may_not_change_deps():
    agent = Agent(calling(), capabilities=[Durability(output_step={})])

    @agent.output_validator
    def noted(ctx: RunContext[list], output: str) -> str:
        ctx.deps.append(output)
        return output

    with pytest.raises(NotDurable, match="leave out output_step"):
        await durably(lambda: agent.run("go", deps=[]))


@pytest.mark.slow
async def test_data_frames_in_deps_are_recorded():
    import pandas as pd

    frame = pd.DataFrame({"n": [1, 2], "text": ["a", None], "any": [[1], {"b": 2}]})
    frame["at"] = pd.to_datetime(["2025-01-01", None], utc=True)
    frame["kind"], frame["maybe"] = pd.Categorical(["x", "y"]), pd.array([1, None], "Int64")
    for each in (frame.set_index(["n", "kind"]), frame.describe(), frame[:0], pd.DataFrame()):
        pd.testing.assert_frame_equal(frames.load(deepcopy(frames.dump(each))), each)

    def keep(ctx: RunContext[dict]) -> None:
        ctx.deps["out"] = frame.copy()

    def edit(ctx: RunContext[dict]) -> None:
        ctx.deps["out"].loc[0, "n"] += 5

    async def work():
        with durable_agents():
            await Agent(calling("keep", "edit"), tools=[keep, edit]).run("go", deps=(deps := {}))
        return deps, deps["out"].dtypes

    assert await durably(work) == repr(await work())


async def test_a_result_that_can_be_read_only_once_is_refused():
    def count():
        calls.append(None)
        return {"numbers": (number for number in range(2))}

    calls, durability = [], Durability(tool_step={"retry": Retry(attempts=2)})
    agent = Agent(calling("count"), tools=[count], capabilities=[durability])
    with pytest.raises(NotDurable, match=r"returned a generator.*Return a list"):
        await durably(lambda: agent.run("go"))
    assert len(calls) == 1


class Counts:
    __slots__ = ()
    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(
            serialization=core_schema.plain_serializer_function_ser_schema(lambda counts: [0, 1])
        )
    )


async def test_a_result_that_cannot_be_stored_is_logged(caplog):
    def count():
        return Counts()

    async def work():
        return (await agent.run("go")).output

    agent = Agent(calling("count"), tools=[count], capabilities=[Durability()])
    assert await durably(work) == repr("[[0, 1]]")
    assert "Counts reaches hooks and messages as the JSON" in caplog.text


class Homemade(AbstractToolset):
    id = None

    def __init__(self, act):
        self.act = act

    async def get_tools(self, ctx):
        definition = ToolDefinition(name="act")
        return {
            "act": ToolsetTool(
                toolset=self,
                tool_def=definition,
                max_retries=1,
                args_validator=TOOL_SCHEMA_VALIDATOR,
            )
        }

    async def call_tool(self, name, tool_args, ctx, tool):
        return await self.act()


@dataclass
class Adding(AbstractCapability):
    added: AbstractToolset

    def get_wrapper_toolset(self, toolset):
        return CombinedToolset([toolset, self.added])


@pytest.mark.parametrize("way", ["own class", "own class, added", "functions, added"])
async def test_no_toolset_is_called_again_on_replay(way):
    calls = []

    async def act() -> int:
        calls.append(None)
        return len(calls)

    async def work():
        with durable_agents():
            return (await agent.run("go")).output

    toolset = Homemade(act) if "own" in way else FunctionToolset([act])
    toolsets, more = ([], [Adding(toolset)]) if "added" in way else ([toolset], [])
    more += [Durability()] if "own" in way else []
    agent = Agent(calling("act"), toolsets=toolsets, capabilities=more)
    assert await durably(work) == repr("[1]") and len(calls) == 1


class AddingOutermost(Adding):
    def get_ordering(self):
        return CapabilityOrdering(position="outermost")


@pytest.mark.parametrize("way", ["outermost", "wrapped", "one run", "dynamic"])
async def test_an_added_toolset_is_recorded_wherever_its_capability_stands(way):
    calls = []

    async def act() -> int:
        calls.append(None)
        return len(calls)

    async def work():
        return (await agent.run("go", capabilities=both if way == "one run" else [])).output

    tools = FunctionToolset([act])
    added = DynamicToolset(lambda ctx: tools) if way == "dynamic" else tools
    both = [
        WrapperCapability(Durability()) if way == "wrapped" else Durability(),
        AddingOutermost(added) if way == "outermost" else Adding(added),
    ]
    both = both[::-1] if way == "wrapped" else both
    agent = Agent(calling("act"), capabilities=[] if way == "one run" else both)
    assert await durably(work) == repr("[1]") and len(calls) == 1


async def test_only_its_handler_may_cancel_a_token():
    app, tokens, outer = App("tokens"), [], CancellationToken()

    async def slow() -> None:
        await asyncio.sleep(3600)

    agent = Agent(calling("slow"), tools=[slow], capabilities=[Durability()])

    @app.task
    async def turn(is_own: bool) -> int:
        async def stop():
            await wait_signal("stop")
            token.cancel()

        tokens.append(token := CancellationToken() if is_own else outer)
        stopping = asyncio.create_task(stop())
        try:
            await agent.run("go", cancellation_token=token)
        except RunCancelled as cancelled:
            await agent.run("again", model=calling())
            return len(cancelled.all_messages()[1].tool_calls)
        finally:
            stopping.cancel()

    async with testing.env(app) as t:
        run = await turn.spawn(True)
        await t.advance(1)
        with pytest.raises(NotDurable, match="cancelled from outside"):
            tokens[-1].cancel()
        await run.signal("stop", None)
        assert await run.result() == 1
        with pytest.raises(NotDurable, match="from outside its handler"):
            await turn(False)


async def test_durable_agents_leaves_an_agent_its_own_durability():
    app, plain = App("every"), Agent(calling())
    own = Agent(calling(), name="own", capabilities=[Durability()])

    @app.task
    async def both() -> None:
        with durable_agents(name="any"):
            await plain.run("one")
            await own.run("two")
        with pytest.raises(NotDurable, match="durable_agents"):
            await plain.run("three")

    async with testing.env(app):
        await (run := await both.spawn()).result()
        steps = [event.name async for event in run.events() if event.kind == "step"]
    assert steps == ["any.model", "own.model"]

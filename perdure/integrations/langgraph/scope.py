"""Where a handler is in a graph. These objects travel in LangGraph's config.

LangGraph's ids of tasks all change when a deploy adds a node, so they cannot identify a step. A
*place* does: a digest of the graph's input, the names of the nodes that lead here, what each was
sent, and how often it has been visited.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from perdure.integrations.common.calls import Approver, StepOptions
from perdure_actors.lowlevel import handler_context

CONF: Final = "configurable"
#: The keys of a config's `configurable` that hold the `Invocation` and the `Visit`.
INVOCATION, VISIT = "__perdure_invocation", "__perdure_visit"
#: Set in a step's config if the graph around the step has a checkpointer.
CHECKPOINTED = "__perdure_checkpointed"
#: The key of a node's or a tool's metadata that holds its options.
OPTIONS = "perdure"
IN_HANDLER = (
    'run it in the handler: give the node or tool metadata={"perdure": False}, or mark the task '
    "@not_a_step"
)


@dataclass(frozen=True)
class Question:
    """A call of `interrupt()` that needs an answer."""

    #: The name of the step that asks, such as `support.review`.
    step: str
    value: Any
    #: The JSON schema that the answer must fit, if `interrupt()` was given one.
    schema: dict[str, Any] | None = None
    #: Why the last answer did not fit, if this is asked again.
    problem: str | None = None


Interrupts = Literal["signal", "approval"] | Callable[[Question], Awaitable[Any]] | None


@dataclass(frozen=True)
class Settings:
    """What `durable` was given."""

    name: str
    stream: bool
    node_step: StepOptions
    model_step: StepOptions | None
    tool_step: StepOptions
    interrupts: Interrupts
    approver: Approver


@dataclass
class Invocation:
    """One run of a graph or a subgraph."""

    graph: Any
    settings: Settings
    #: What the names of its steps begin with.
    prefix: str
    place: str
    #: The user's checkpointer, which a subgraph with `checkpointer=True` shares.
    saver: Any
    #: Whether anybody reads what is given to the stream writer.
    streams_custom: bool
    #: The names and arguments of the tool calls that a person has approved, by the calls' ids.
    approved: dict[str, Any]
    #: The outcomes of at-most-once steps, for a retry policy or a middleware that calls again.
    once: dict[str, Any] = field(default_factory=dict)
    #: The results of the functional API's tasks, by their ids, for a caller that starts again.
    tasks: dict[str, asyncio.Future[list[Any]]] = field(default_factory=dict)
    visits: Counter[str] = field(default_factory=Counter)
    #: How many of its tasks are at work, and whether the last to end has failed.
    running: int = 0
    failing: bool = False


@dataclass
class Visit:
    """One run of a node, a task or a tool call, with all its tries."""

    invocation: Invocation
    step: str
    place: str
    #: LangGraph's `TimeoutPolicy`, which is kept inside the step.
    timeout: Any = None
    answers: list[Any] = field(default_factory=list)
    #: The output of each subgraph that it has run to the end, for when it starts again.
    subgraphs: dict[str, list[Any]] = field(default_factory=dict)
    visits: Counter[str] = field(default_factory=Counter)


def next_place(within: Invocation | Visit, what: Any, counted_as: str = "") -> str:
    key = digest(within.place, what)
    within.visits[key + counted_as] += 1
    return f"{key}-{within.visits[key + counted_as]}"


def digest(*plain: Any) -> str:
    return handler_context("A graph").vault.digest(list(plain)).hex()[:20]


def configured(config: Any, entries: Mapping[str, Any]) -> Any:
    return {**config, CONF: {**config.get(CONF, {}), **entries}}

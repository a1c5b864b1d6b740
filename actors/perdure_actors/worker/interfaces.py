"""What the parts of a worker need of the parts that hold them, so that none imports its holder."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from perdure_actors.api.steps import Step
from perdure_actors.client.client import Client
from perdure_actors.model.definitions import Registry
from perdure_actors.model.hooks import Hooks
from perdure_actors.replay.execution import Execution
from perdure_actors.worker.committer import Committer
from perdure_actors.worker.in_flight import InFlight
from perdure_actors.worker.pacing import Pacer
from perdure_actors.worker.slots import Slot, Slots
from perdure_actors.worker.threads import Threads
from perdure_actors.worker.trials import Trial, Trials
from perdure_streams.store.operations.fleet import Lease
from perdure_streams.store.store import Store


class Host(Protocol):
    """The `Worker`, as its parts see it."""

    client: Client
    store: Store
    registry: Registry
    hooks: Hooks
    loop: asyncio.AbstractEventLoop
    pid: int
    lease: float
    queues: list[str]
    outdated: set[str]
    code: dict[str, Any]
    draining: bool
    pacer: Pacer
    slots: Slots
    trials: Trials
    threads: Threads
    stand_ins: dict[Step[..., Any], Callable[..., Any]]
    refused_snapshot: int
    activations: dict[str, Any]
    steps: set[Any]

    def activate(self, partition: int, lease: Lease, confirmed: float, doubtful: bool) -> Any: ...

    def schedule(self, activation: Any) -> None: ...

    def forget(self, activation: Any, fenced: bool) -> None: ...

    def offer(self, committer: Committer, freed: int) -> None: ...

    def claim_children(self, committer: Committer) -> None: ...

    def has_rival(self, project: str, priority: int) -> bool: ...

    def call_hooks(self, hooks: tuple[Callable[..., None], ...], *args: object) -> None: ...

    def hook_failed(self, hook: Callable[..., None], error: Exception) -> None: ...

    def complain(self, message: str) -> None: ...


class Holder(Protocol):
    """An `Activation`, as its dispatcher and its steps see it."""

    worker: Host
    lease: Lease
    committer: Committer
    attempts: InFlight
    slot: Slot
    trial: Trial | None
    barrier: int
    suspect: bool

    @property
    def execution(self) -> Execution | None: ...

    @property
    def overstayed(self) -> bool: ...

    def wake(self) -> None: ...

    def wake_from_thread(self) -> None: ...

    def take_slot(self) -> bool: ...

    def step_ended(self, recorded: bool) -> None: ...

    def made_progress(self) -> None: ...

    def release(self, queue: str = "", again: bool = False, forget: bool = False) -> None: ...

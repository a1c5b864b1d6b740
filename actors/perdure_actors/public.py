"""The kernel's public names, for the packages that are built on it. Users import `perdure`."""

from perdure_actors.api.actor import Actor, handler
from perdure_actors.api.primitives import (
    CurrentRun,
    continue_as_new,
    current_run,
    drain_signals,
    emit,
    now,
    patched,
    rng,
    tag,
    take_messages,
    uuid,
    wait_signal,
)
from perdure_actors.api.resources import Resource
from perdure_actors.api.run import Run
from perdure_actors.api.steps import Step, StepInfo, current_step, step
from perdure_actors.api.tasks import Task
from perdure_actors.errors import (
    Busy,
    Conflict,
    Deadlock,
    NotDurable,
    OutcomeUnknown,
    ProjectErasing,
    ResumeRefused,
    RetryAfter,
    RunCancelled,
    RunFinished,
    RunNotFound,
    RunParked,
)
from perdure_actors.model.hooks import Attempt, Middleware, RunInfo
from perdure_actors.model.options import Budget, Retry
from perdure_actors.model.status import Event, Phase, PlanItem, Status, Usage
from perdure_actors.replay.sandbox.blocking import unguarded
from perdure_streams.codec.storables import storable
from perdure_streams.errors import (
    ConfigError,
    HistoryTrimmed,
    InvalidArguments,
    LimitExceeded,
    PerdureError,
    RemoteError,
    Unavailable,
    Unreadable,
    Unstorable,
)

__all__ = [
    "Actor",
    "Attempt",
    "Budget",
    "Busy",
    "ConfigError",
    "Conflict",
    "CurrentRun",
    "Deadlock",
    "Event",
    "HistoryTrimmed",
    "InvalidArguments",
    "LimitExceeded",
    "Middleware",
    "NotDurable",
    "OutcomeUnknown",
    "PerdureError",
    "Phase",
    "PlanItem",
    "ProjectErasing",
    "RemoteError",
    "Resource",
    "ResumeRefused",
    "Retry",
    "RetryAfter",
    "Run",
    "RunCancelled",
    "RunFinished",
    "RunInfo",
    "RunNotFound",
    "RunParked",
    "Status",
    "Step",
    "StepInfo",
    "Task",
    "Unavailable",
    "Unreadable",
    "Unstorable",
    "Usage",
    "continue_as_new",
    "current_run",
    "current_step",
    "drain_signals",
    "emit",
    "handler",
    "now",
    "patched",
    "rng",
    "step",
    "storable",
    "tag",
    "take_messages",
    "unguarded",
    "uuid",
    "wait_signal",
]

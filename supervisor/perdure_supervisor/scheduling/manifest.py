"""What a worker's code declares, in a form that a worker with other code can act on."""

import hashlib
import inspect
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from perdure_actors.lowlevel import StoredCall

Overlap = Literal["skip", "queue", "cancel", "allow"]
CatchUp = Literal["latest", "all", "none"]


class Schedule(BaseModel, frozen=True):
    """A call to start at each tick of a cron expression."""

    call: StoredCall
    cron: str
    tz: str
    overlap: Overlap
    catch_up: CatchUp

    @property
    def project(self) -> str | None:
        return self.call.options.get("project")

    def of_project(self, project: str) -> "Schedule":
        call = self.call.model_copy(update={"options": self.call.options | {"project": project}})
        return self.model_copy(update={"call": call})


class Service(BaseModel, frozen=True):
    """A task to keep running."""

    call: StoredCall
    #: A change in this replaces the run, as does one in the call.
    version: str


class Manifest(BaseModel):
    """All the schedules and services of one worker's code, by their ids."""

    schedules: dict[str, Schedule] = {}
    services: dict[str, Service] = {}


def source_digest(fn: Any) -> str:
    source = ""
    with suppress(OSError):  # typed at a prompt, or shipped without its source
        source = inspect.getsource(fn)
    return hashlib.sha256(source.encode()).hexdigest()[:16]

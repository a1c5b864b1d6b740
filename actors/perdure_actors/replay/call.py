"""One durable call of a handler, as replay keeps it."""

import sys
from collections.abc import Callable
from typing import Any

from perdure_actors.api.steps import Step
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.entries import Entry, Shown
from perdure_streams.vault import Vault


class Call:
    """One call that a handler has made: of a step, another run, a timer or the like."""

    __slots__ = (
        "about", "adopted", "arguments", "cancelled", "effect", "excerpt", "former", "handling",
        "index", "key", "label", "name", "open", "origin", "passed", "payload", "recorded",
        "releases", "sealed", "settled_at", "stand_in", "starts_run", "step", "stop", "variables",
        "waiter", "write",
    )  # fmt: skip

    def __init__(self, key: str, name: str, index: int) -> None:
        self.key, self.name, self.index = key, name, index
        self.recorded = self.cancelled = self.adopted = self.starts_run = False
        #: Whether it was made in an `except` or a `finally`, with an exception on its way.
        self.handling = False
        self.open = True
        #: How many calls had been made when its outcome was delivered, or it was abandoned.
        self.settled_at = sys.maxsize
        self.waiter: Any = None
        #: How it is issued: written into a commit, or run as a step with `payload` as arguments.
        self.write: Callable[[Commit], object] | None = None
        self.step: Step[..., Any] | None = None
        self.payload: Any = None
        #: The start of its arguments, packed and not masked.
        self.excerpt = b""
        #: A step's arguments for the transcript, unless the excerpt has them whole.
        self.arguments: dict[str, Any] | None = None
        #: A step's result as this worker has sealed it, and as it was packed.
        self.sealed: tuple[bytes, bytes] | None = None
        #: In a fork: the sealed value that it is to give, in place of running.
        self.stand_in: bytes | None = None
        #: A timer's description, or a hold's label.
        self.label = ""
        #: The run that it starts, if any.
        self.about = ""
        #: A record under another name, or of another function, that it may well be the call of.
        self.former: Entry | None = None
        #: A step's origin as it is stored, and the digest of its effect if it has one of its own.
        self.origin: list[Any] | None = None
        self.effect = ""
        #: The handler's context variables at a step's call, until it ends: they refer to the run.
        self.variables: Any = None
        #: Digests of the arguments that were passed although they equal their defaults.
        self.passed: dict[str, str] | None = None
        #: Once a step has been cancelled: the call that records that it has stopped.
        self.stop: Stop | None = None
        #: For the release of a hold: the call that asked for the hold.
        self.releases: Call | None = None

    @property
    def acts(self) -> bool:
        """Whether it runs the user's code: as a step, a task or an actor's handler."""
        return self.step is not None or self.starts_run

    def stored_excerpt(self, vault: Vault) -> Shown:
        """What its record keeps of its arguments."""
        return vault.seal_packed(self.excerpt) if self.excerpt else self.label


class Stop(Call):
    """The wait for a cancelled step to stop. The step's await ends when this has its record."""

    target: Call
    #: That of the cancel, by which anyio knows its own.
    message: Any = None
    #: Whether the step caught the cancel, so that its own outcome stands.
    absorbed = False

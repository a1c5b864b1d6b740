"""What approvals are made of, as handlers and approvers see them."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

from perdure_actors.lowlevel import NonRetryable, Vault, entries
from perdure_actors.public import PerdureError

Scope = Literal["once", "run", "session", "project"]

#: The kind of the audit events, named requested, granted, denied, withdrawn and revoked.
APPROVAL = "approval"


@dataclass(frozen=True)
class ApprovalRequest:
    """A call that waits for a decision, as an approver sees it."""

    id: str
    tool: str
    #: In full, with only the secrets masked.
    args: Any
    run_id: str
    project: str | None
    session: str | None
    #: The scopes that it can be granted with.
    scopes: tuple[Scope, ...]
    #: Whether a mask hides part of the arguments, so that the approver cannot see all they allow.
    masked: bool
    created: datetime
    #: In seconds.
    timeout: float | None

    @property
    def expires(self) -> datetime | None:
        return None if self.timeout is None else self.created + timedelta(seconds=self.timeout)

    @classmethod
    def recorded_in(cls, entry: entries.Entry, vault: Vault) -> Self | None:
        """The request, if this entry is its audit event."""
        if not isinstance(entry, entries.Event) or (entry.name, entry.tag) != (
            "requested",
            APPROVAL,
        ):
            return None
        return cls(
            **vault.open(entry.payload), created=datetime.fromtimestamp(entry.time / 1000, UTC)
        )


@dataclass(frozen=True)
class Grant:
    """Permission for one call or, with a wider scope, for all of a tool's calls in that scope."""

    id: str
    tool: str
    scope: Scope
    #: Those of the request that it was given for. Its scope says which of them bind it.
    run_id: str
    project: str | None
    session: str | None
    by: str | None
    created: datetime
    expires: datetime | None

    def holds_at(self, time: datetime) -> bool:
        return self.expires is None or time < self.expires


@dataclass(frozen=True)
class Approval:
    """Who allowed a call, and with which grant."""

    by: str | None
    scope: Scope
    grant_id: str


class Denied(NonRetryable):
    """A person refused the call, or nobody answered in time."""

    def __init__(
        self, tool: str, reason: str = "", by: str | None = None, timed_out: bool = False
    ) -> None:
        super().__init__(tool, reason, by, timed_out)
        self.tool, self.reason, self.by, self.timed_out = tool, reason, by, timed_out

    def __str__(self) -> str:
        who = f" by {self.by}" if self.by else ""
        return f"{self.tool} was denied{who}" + (f": {self.reason}" if self.reason else ".")


class ApprovalNotFound(PerdureError, LookupError):
    """No such request is pending, or no such grant stands."""


class ScopeRefused(PerdureError, ValueError):
    """The request cannot be granted with that scope."""

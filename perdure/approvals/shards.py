"""The shards: system actors that keep pending requests and standing grants, and decide races.

All that one grant could reach is at one shard, so its mailbox orders every ask, decision, timeout
and revocation that bear on each other. A shard changes only in `apply`, which has no effects of its
own. A reader can therefore apply the waiting mail to a copy, and know the outcome with no worker.
"""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from perdure.approvals.types import APPROVAL, ApprovalRequest, Grant, Scope
from perdure_actors.lowlevel import Vault, answer, handler_context, system_actor, system_task, tell
from perdure_actors.public import Actor, handler, now

SHARDS = "0123456789abcdef"
# These keep a shard well below the limit on state.
MOST_REQUESTS, MOST_GRANTS = 25_000, 50_000

# What `apply` gives for an order that it cannot carry out.
MISSING, CROWDED = "missing", "crowded"


def shard_for(vault: Vault, project: str | None, session: str | None, run_id: str) -> str:
    return SHARDS[vault.digest(project or session or run_id)[0] % len(SHARDS)]


def request_id(vault: Vault, shard: str, reply_address: str) -> str:
    """It starts with its shard. The grant that answers a request takes the same id."""
    return shard + vault.digest(reply_address).hex()[:23]


@dataclass
class StoredRequest:
    """A request at its shard. Its arguments are in the run's stream, after the event `after`."""

    request: ApprovalRequest
    reply_address: str
    address: str
    after: int | None

    @classmethod
    def open(cls, vault: Vault, sealed: bytes) -> "StoredRequest":
        created, asked, *rest = vault.open(sealed)
        return cls(ApprovalRequest(**asked, created=created), *rest)


def open_grant(vault: Vault, sealed: bytes) -> Grant:
    return Grant(*vault.open(sealed))


@dataclass
class Transaction:
    """The handling of one order: when it was sent, the time now, and what is to be sent for it."""

    vault: Vault
    sent: datetime
    now: datetime
    answers: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    revoked: list[dict[str, Any]] = field(default_factory=list)


# A run of its own, because a shard's history is trimmed and the run that asked may be long gone.
@system_task("perdure.revocation")
async def revocation(data: dict[str, Any]) -> None:
    handler_context("A revocation").emit("revoked", lambda: data, APPROVAL)


@system_actor("perdure.approvals", private=True)
class ApprovalShard(Actor):
    """Keeps the requests and grants of some projects, sessions and runs.

    A reach is what one standing grant covers: a tool, in one run, session or project.
    """

    # Rows are flat, because a state of bytes and strings is compared quickly after each message.
    requests: dict[str, bytes] = {}
    #: By request: the reaches that would cover it, as `scope:digest` words.
    reaches: dict[str, str] = {}
    #: By reach. A request that one covers is never pending, so a reach has at most one.
    grants: dict[str, bytes] = {}

    @handler
    async def order(self, verb: str, details: dict[str, Any], mark: str = "") -> Any:
        """By `mark`, a sender finds its order among the waiting mail."""
        context = handler_context("An approval")
        transaction = Transaction(
            context.vault, datetime.fromtimestamp(context.info.queued / 1000, UTC), now()
        )
        outcome = self.apply(transaction, verb, details)
        for reply_address, decision in transaction.answers:
            answer(reply_address, decision)
        for data in transaction.revoked:
            labels = {name: data[name] for name in ("project", "session") if data[name]}
            tell(revocation.options(id=f"{revocation.name}.{data['id']}", **labels), data)
        return outcome

    def apply(self, at: Transaction, verb: str, details: dict[str, Any]) -> Any:
        return getattr(self, "_" + verb)(at, **details)

    def _ask(self, at: Transaction, id: str, row: bytes, reaches: str) -> None:
        self.requests[id] = at.vault.seal([at.sent, *at.vault.open(row)], "A request")
        if reaches:
            self.reaches[id] = reaches
        if grant := self._standing(at, reaches):
            self._allow(at, id, grant)
        elif len(self.requests) > MOST_REQUESTS:
            self._settle(at, id, {"crowded": True})

    def _standing(self, at: Transaction, reaches: str) -> Grant | None:
        for reach in reaches.split():
            if reach in self.grants:
                grant = open_grant(at.vault, self.grants[reach])
                if grant.holds_at(at.now):
                    return grant
                del self.grants[reach]
        return None

    def _grant(
        self, at: Transaction, id: str, scope: Scope, lasts: float | None, by: str | None
    ) -> Any:
        if (request := self._pending(at, id)) is None:
            return MISSING
        if scope not in request.scopes:
            return {"scopes": request.scopes}
        expires = None if lasts is None else at.sent + timedelta(seconds=lasts)
        place = (request.run_id, request.project, request.session)
        grant = Grant(id, request.tool, scope, *place, by, at.sent, expires)
        covered = []
        if scope != "once":
            if not self._has_room(at):
                return CROWDED
            reach = next(word for word in self.reaches[id].split() if word.startswith(scope))
            self.grants[reach] = at.vault.seal(list(vars(grant).values()), "A grant")
            covered = [other for other, words in self.reaches.items() if reach in words]
        self._allow(at, id, grant)
        for other in covered:
            if grant.holds_at(at.now) and self._pending(at, other):
                self._allow(at, other, grant)
        # A result is kept for a while, so it has only ids and names. The order's sender has `by`.
        return {"grant": list(vars(replace(grant, by=None)).values())}

    def _has_room(self, at: Transaction) -> bool:
        if len(self.grants) >= MOST_GRANTS:
            for reach in list(self.grants):
                self._standing(at, reach)  # which drops it if it has expired
        return len(self.grants) < MOST_GRANTS

    def _deny(self, at: Transaction, id: str, reason: str, by: str | None) -> Any:
        if self._pending(at, id) is None:
            return MISSING
        self._settle(at, id, {"reason": reason, "by": by, "timed_out": False})
        return None

    def _expire(self, at: Transaction, id: str) -> None:
        if id in self.requests:
            self._settle(
                at, id, {"reason": "nobody answered in time", "by": None, "timed_out": True}
            )

    def _revoke(self, at: Transaction, id: str, by: str | None) -> Any:
        for reach, sealed in self.grants.items():
            if (grant := open_grant(at.vault, sealed)).id == id and grant.holds_at(at.sent):
                del self.grants[reach]
                at.revoked.append(vars(grant) | {"granted_by": grant.by, "by": by, "at": at.sent})
                return None
        return MISSING

    def _withdraw(self, at: Transaction, id: str) -> None:
        self.requests.pop(id, None)
        self.reaches.pop(id, None)

    def _lapse(self, at: Transaction, reach: str) -> None:
        """The run that a grant was for has ended."""
        self.grants.pop(reach, None)

    def _erase(self, at: Transaction, id: str) -> list[int]:
        requests, reaches = self.of_project(at.vault, id)
        for request in requests:
            self._withdraw(at, request)
        for reach in reaches:
            del self.grants[reach]
        return [len(requests), len(reaches)]

    def of_project(self, vault: Vault, id: str) -> tuple[list[str], list[str]]:
        """The keys of a project's requests and grants. `id` is the shard and the name's digest."""

        def matches(item: ApprovalRequest | Grant) -> bool:
            return item.project is not None and vault.digest(item.project).hex() == id[1:]

        requests, grants = self.requests.items(), self.grants.items()
        return (
            [key for key, row in requests if matches(StoredRequest.open(vault, row).request)],
            [key for key, row in grants if matches(open_grant(vault, row))],
        )

    def _pending(self, at: Transaction, id: str) -> ApprovalRequest | None:
        if id not in self.requests:
            return None
        request = StoredRequest.open(at.vault, self.requests[id]).request
        return request if request.expires is None or at.sent < request.expires else None

    def _allow(self, at: Transaction, id: str, grant: Grant) -> None:
        self._settle(at, id, {"by": grant.by, "scope": grant.scope, "grant_id": grant.id})

    def _settle(self, at: Transaction, id: str, decision: dict[str, Any]) -> None:
        at.answers.append((StoredRequest.open(at.vault, self.requests[id]).reply_address, decision))
        self._withdraw(at, id)

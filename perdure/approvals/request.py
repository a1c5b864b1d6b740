"""A handler's side of an approval: asking, waiting, and the audit trail in its own stream."""

import asyncio
from collections.abc import Coroutine, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, get_args

from perdure.approvals.index import index_of
from perdure.approvals.shards import (
    MOST_REQUESTS,
    ApprovalShard,
    request_id,
    shard_for,
)
from perdure.approvals.types import APPROVAL, Approval, Denied, Scope
from perdure_actors.lowlevel import (
    HandlerContext,
    Hold,
    check_key,
    flatten,
    handler_context,
    prerequisite,
    seconds,
    tell,
)
from perdure_actors.public import InvalidArguments, LimitExceeded

SCOPES: tuple[Scope, ...] = get_args(Scope)
# The arguments have met the limit on a payload by themselves, and masks may have lengthened them.
EVENT_BYTES = 256 * 2**20


def require_approval(
    tool: str,
    args: object = None,
    timeout: float | timedelta | None = None,
    scopes: Iterable[Scope] = ("once",),
) -> Coroutine[Any, Any, Approval]:
    """Wait until a person or a standing grant allows this call. It holds no worker meanwhile.

    Raises `Denied` if it is refused, or not answered within `timeout`. `scopes` are the standing
    grants that the call accepts; it can always be granted `once`. A resume keeps the approvals
    that were given, and asks again for one that was denied or still pending.
    """
    # Without its `await`, the handler would go on to the very thing that needs approving.
    return prerequisite("require_approval", partial(_approval, tool, args, timeout, scopes))


async def _approval(
    tool: str, args: object, timeout: float | timedelta | None, scopes: Iterable[Scope]
) -> Approval:
    context = handler_context("require_approval()")
    tool = check_key("The name of a tool", tool)
    terms = checked_terms(timeout, scopes)
    plain = flatten(args, f"the arguments of {tool}")
    return await _Request(context, tool, plain, *terms).answered()


def approval_identity(tool: str, args: Any) -> list[Any]:
    """What identifies a request among its run's calls. `args` is in its plain form."""
    return [APPROVAL, tool, args]


def checked_terms(
    timeout: float | timedelta | None, scopes: Iterable[Scope]
) -> tuple[float | None, list[Scope]]:
    accepted = list(scopes) if isinstance(scopes, Iterable) else [scopes]
    if not all(scope in SCOPES for scope in accepted):
        raise InvalidArguments(f"scopes is {scopes!r}. Give a list of some of {SCOPES}.")
    wait = None if timeout is None else max(seconds(timeout, "An approval's timeout"), 0.001)
    return wait, accepted


class _Request:
    """One call's wait for approval: a hold on its shard, with audit events in the run's stream.

    Its identity has the tool and the exact arguments, so no other call can be given its answer.
    """

    def __init__(
        self,
        context: HandlerContext,
        tool: str,
        args: Any,
        timeout: float | None,
        accepted: list[Scope],
    ) -> None:
        self.context, self.tool, self.timeout = context, tool, timeout
        self.what = f"The request to approve {tool}"
        run, vault = context.info, context.vault
        # A run is not named by its id, which another run can have once this one is deleted.
        places = {"run": context.unique(APPROVAL), "session": run.session, "project": run.project}
        self.reaches = {
            scope: f"{scope}:{vault.digest([tool, run.project, place]).hex()}"
            for scope, place in places.items()
            if scope in accepted and place is not None
        }
        self.shard = shard_for(vault, run.project, run.session, run.id)
        self.order = ApprovalShard.ref(self.shard).order
        # Checked before the call is made, so that arguments that are too large leave no trace.
        vault.check_size(args, self.what)
        self.hold = context.request_hold(
            approval_identity(tool, args),
            self.order.target.address or "",
            partial(self._prepare, args),
        )
        self.id = self.hold.label

    def _prepare(self, args: Any, hold: Hold) -> None:
        run, vault, position = self.context.info, self.context.vault, self.context.position
        # Recorded as the label, because a resume changes the reply address.
        hold.label = id = request_id(vault, self.shard, hold.reply_address)
        shown = vault.sanitizer.mask_secrets(args)
        asked = {
            "id": id,
            "tool": self.tool,
            "args": shown,
            "run_id": run.id,
            "project": run.project,
            "session": run.session,
            "scopes": ("once", *self.reaches),
            "masked": vault.digest(shown) != vault.digest(args),
            "timeout": self.timeout,
        }
        # The arguments stay in the run's stream alone, so that they go when the run is deleted.
        inline, after = (asked, None) if shown in (None, {}) else (asked | {"args": None}, position)
        row = vault.seal([inline, hold.reply_address, run.address, after], "A request")
        order, details = self.order.target, {"id": id, "row": row}
        details["reaches"] = " ".join(self.reaches.values())
        hold.request(order, "ask", details, key=f"{hold.key} ask")
        hold.on_release(order, "withdraw", {"id": id}, key=f"{hold.key} withdraw")
        hold.emit("requested", vault.seal(asked, self.what, EVENT_BYTES), APPROVAL)
        if asked["masked"]:
            hold.keep(vault.seal(args, self.what))
        if reach := self.reaches.get("run"):
            hold.add_finalizer(reach, order, "lapse", {"reach": reach}, key=f"{hold.key} lapse")
        if owner := run.options.get("owner"):
            pin, place = index_of(vault, owner).pin.target, (run.address, position)
            hold.tell(pin, id, place, key=f"{id} {place}")
            hold.add_finalizer(id, pin, id, None, key=f"{id} None")

    def _audit(self, name: str, decision: dict[str, Any]) -> None:
        """Record how the request ended, and take it out of its owner's index."""
        data = {"id": self.id, "tool": self.tool, **decision}
        unpin = self.id if "owner" in self.context.info.options else ""
        self.context.emit(name, lambda: data, APPROVAL, key=f"{name}{self.id}", finalizer=unpin)

    async def answered(self) -> Approval:
        loop, timer = asyncio.get_running_loop(), None
        if self.timeout is not None:
            # The shard settles a race between the timeout and a decision, so both sides agree.
            timer = loop.call_later(self.timeout, tell, self.order, "expire", {"id": self.id})
        try:
            decision = await self._decision()
        finally:
            if timer is not None:
                timer.cancel()
        if "grant_id" in decision:
            self._audit("granted", decision)
            return Approval(**decision)
        raise self._refusal(decision, timer)

    async def _decision(self) -> dict[str, Any]:
        try:
            async with self.hold.held(f"approval of {self.tool}") as decision:
                return dict(decision)
        except asyncio.CancelledError:
            if not self.context.unloading:
                self._audit("withdrawn", {})
            raise

    def _refusal(
        self, decision: dict[str, Any], timer: asyncio.TimerHandle | None
    ) -> BaseException:
        """The error, blamed on the answer so that a resume asks again."""
        if "crowded" in decision:
            self._audit("withdrawn", {})
            return self.hold.blame(
                LimitExceeded(
                    f"{MOST_REQUESTS:,} approvals are pending beside this one, which is the limit. "
                    "Answer some, or give them a timeout."
                )
            )
        self._audit("denied", decision)
        error = Denied(self.tool, **decision)
        return self.hold.blame(error, timer if error.timed_out else None)

"""What every kind of call that a handler makes needs to know of its run."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from perdure_actors.arguments.capture import LastList
from perdure_actors.arguments.list_cache import ListCache
from perdure_actors.arguments.signature import Signature
from perdure_actors.model.definitions import Definition, Registry
from perdure_actors.model.empties import EMPTY_DICT
from perdure_actors.model.hooks import RunInfo
from perdure_actors.model.origins import variant_of
from perdure_actors.replay.call import Call
from perdure_actors.replay.core import Replay
from perdure_actors.replay.divergence import changed_default
from perdure_actors.replay.live_state import LiveState
from perdure_streams.protocol import commands
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.vault import Vault


class Scope:
    """One execution of a run: its code, its records, and the keys that are derived from it."""

    __slots__ = (
        "_incarnation", "definition", "for_steps", "info", "last_lists", "list_cache",
        "maybe_forgotten", "registry", "replay", "vault",
    )  # fmt: skip

    def __init__(
        self,
        registry: Registry,
        vault: Vault,
        definition: Definition,
        info: RunInfo,
        replay: Replay,
        incarnation: str,
        live_state: LiveState | None,
    ) -> None:
        self.registry, self.vault, self.definition = registry, vault, definition
        self.info, self.replay = info, replay
        self._incarnation = incarnation
        #: The values that steps get in place of those that the handler has set.
        self.for_steps: dict[ContextVar[Any], Any] = EMPTY_DICT
        self.list_cache = live_state.list_cache if live_state else ListCache()
        self.last_lists: dict[str, LastList] = live_state.last_lists if live_state else {}
        if self.list_cache:
            self.list_cache.next_run()
        #: Reasons to look for a forgotten `await` at each call, which is slow: one for each step
        #: that is called and not yet awaited, and one if the handler's own source allows for it.
        self.maybe_forgotten = int(definition.has_dead_ends)

    def unique(self, key: str) -> str:
        """The same for this key on every replay and resume, and for nothing else."""
        return self.vault.digest(f"{self._incarnation} {self.replay.journal.birth} {key}").hex()

    def idempotency_key(self, key: str) -> str:
        """The same, but a call that a fork or a rewind makes again has the key that it had."""
        return self._derived(self.replay.journal.lineage, key)

    def seed(self, purpose: str) -> str:
        """The same as `unique`, but up to its branch point a fork has its original's."""
        ahead = self.replay.journal.branches[self.replay.branched :]
        return self._derived(ahead[0].seed if ahead else "", purpose)

    def _derived(self, source: str, key: str) -> str:
        return self.vault.digest(f"{source} {key}").hex() if source else self.unique(key)

    def ticket(self, key: str) -> str:
        return commands.reply_address(self._incarnation, self.info.mail, key, self.info.id)

    def passed_defaults(
        self, signature: Signature, plain: Any, args: Any, kwargs: Any
    ) -> dict[str, str] | None:
        """Digests of the arguments that a call's identity leaves out as equal to their defaults."""
        if len(args) + len(kwargs) <= len(plain):
            return None
        passed = signature.with_defaults(plain, args, kwargs).items()
        return {name: variant_of(self.vault, v) for name, v in passed if name not in plain} or None

    def is_for_other_defaults(self, call: Call, signature: Signature) -> bool:
        """Whether to pass over the call's record, whose identity left out other values.

        That is so when a default has changed together with the argument that equalled it.
        """
        journal = self.replay.journal
        record = journal.issued.get(call.key) or journal.outcomes[call.key]
        assert isinstance(record, (kinds.Step, kinds.Begun, kinds.Ask))
        for name, digest in (record.passed or {}).items():
            if (now := signature.default_of(name)) and variant_of(self.vault, now[0]) != digest:
                if (policy := journal.policy_for(record)) == "park":
                    self.replay.divergence = changed_default(record, name)
                return policy == "rerun"
        return False

    def renamed(self, call: Call, identity: Callable[[str], Any]) -> Entry | None:
        """`identity` gives what the call's digest would be of, had it this other name."""
        replay, digest = self.replay, self.vault.digest
        assert replay.matcher is not None
        return replay.matcher.renamed(
            call, replay.horizon, lambda name: digest(identity(name)).hex()
        )

    def blamed(self, error: BaseException, call: Call) -> BaseException:
        return self.replay.unwinding.raising(error, call.key, call.settled_at)

    async def park(self, reason: str) -> NoReturn:
        """Stop the run, with all that it has, until someone resumes it."""
        self.replay.divergence = reason
        await self.replay.loop.create_future()
        raise AssertionError("nothing resolves that future")

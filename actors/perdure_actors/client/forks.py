"""Making a fork: the entries of a new stream, from those of a run that has been taken back.

Inherited entries keep their numbers and times, since replay's order and clock come from those.
After them come a `Branch`, the actor's state and the records of later effects.
"""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from perdure_actors import fixes
from perdure_actors.api.run import NO_RESULT
from perdure_actors.arguments.transcript import Transcript
from perdure_actors.client.queries import read_actor_log
from perdure_actors.client.records import StoredRun, declared_step
from perdure_actors.client.rewinding import borrowed_runs, go_back, stopped_at
from perdure_actors.model.definitions import Registry
from perdure_actors.model.messages import refusal
from perdure_actors.replay.journal import SIDE
from perdure_actors.replay.rewinds import Borrowed, Heritage
from perdure_streams.codec.codec import codec_for
from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol import commands, constants
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import (
    actor_address,
    check_key,
    random_id,
    split_address,
    task_address,
)
from perdure_streams.store.operations.reading import partition_at

# A fork is a root, and runs on today's code.
_NOT_INHERITED = {"parent", "depth", "owner", "root", "cleanup", "version"}
_NOT_INHERITED |= {constants.CARRIED_TWIN, constants.CARRIED_CEILINGS}
_BOOKKEEPING = (kinds.Alias, kinds.Claimed, kinds.Drained)


class Fork:
    """One fork of a stored run."""

    def __init__(
        self,
        registry: Registry,
        run: StoredRun,
        at: int,
        result: object,
        id: str | None,
        key: str | None,
    ) -> None:
        self._registry, self._run, self._vault = registry, run, run.store.vault
        name = random_id() if id is None else check_key("The id of a fork", id)
        kind, own_key = split_address(run.record.actor)
        if not kind and key is not None:
            raise InvalidArguments(
                f"The run {run.record.id} is a task, and has no key. {fixes.FORK_ID}"
            )
        if kind:
            key = f"{own_key}-fork-{id or name[:8]}" if key is None else key
            self.address = actor_address(kind, check_key("The key of a fork", key))
            self.id = f"{self.address}~{name}"
        else:
            self.address, self.id = task_address(name), name
        self._step = stopped_at(run, at, forking=True)
        self._stand_in = [] if result is NO_RESULT else [self._plain(result)]
        # With it, to make the same fork again is to get the same run.
        identity = ["fork", run.record.id, at, self._stand_in]
        self._digest = "" if id is None else self._vault.digest(identity).hex()
        self._options = self._own_options()
        self._pinned = 0

    def _plain(self, result: object) -> Any:
        """The worker validates it. So does this, for a quick error, if it has the step's code."""
        step = declared_step(self._step)
        if step is not None and step.stand_in is None:
            step.signature.as_result(result)
        return codec_for(Any).dump(result, "the fork's result")

    def _own_options(self) -> dict[str, Any]:
        """It keeps its own budget, and none of an ancestor's."""
        options = self._run.journal.options
        own = {name: value for name, value in options.items() if name not in _NOT_INHERITED}
        for owner, *limits in options.get(constants.CARRIED_CEILINGS, ()):
            if owner == self._run.record.id:
                own[constants.CARRIED_CEILINGS] = [[self.id, *limits]]
        return own

    def command(self, reply: str, token: str, summary: bytes) -> commands.Command:
        record = self._run.record
        fields = {
            "forked_from": record.id,
            "forked_at": str(self._run.number_of(self._step)),
            "project": record.project,
            "session": record.session,
            "tags": record.tags,
            "once": record.once,
            constants.RUN_PINNED: str(self._pinned or ""),
            "priority": str(self._options.get("priority") or ""),
            constants.RUN_UNDER_CEILING: "1" if constants.CARRIED_CEILINGS in self._options else "",
        }
        words = [word for name, value in fields.items() if value for word in (name, value)]
        return commands.send(
            self.id, reply, self.address, token.encode(), summary, record.name, self._digest,
            record.queue, staged=True, fields=words,
        )  # fmt: skip

    async def entries(self, policy: str) -> list[Entry]:
        run, journal = self._run, self._run.journal
        state, borrowed = await self._state(), await borrowed_runs(run)
        resume = await go_back(self._registry, run, self._step, policy, True, bool(self._stand_in))
        assert resume.rewind is not None
        cut, attempts, arguments = resume.rewind["at"], run.attempts(), await run.arguments()
        if self._stand_in:  # if it is at-most-once, that it had begun stays known
            journal.outcomes.pop(self._step.key, None)
            journal.spare.discard(self._step.key)
        inherited = {entry.seq: entry for entry in self._surroundings(cut)}
        later: list[Entry] = [self._branch(cut, policy, borrowed), *state]
        transcript = Transcript()
        records = [*journal.issued.values(), *journal.outcomes.values()]
        for record in sorted(records, key=lambda each: (each.key in journal.spare, each.seq)):
            if not record.key:  # new defaults or a migration, which the state has already
                continue
            others = attempts.get(record.seq, []) if type(record) is kinds.Step else []
            # What a step was asked may refer to other runs' entries, so it is stored anew.
            for at, old in enumerate(others):
                if type(old) is kinds.Arguments and type(record) is kinds.Step:
                    others[at] = new = kinds.Arguments("", "", old.name, b"", old.seq, old.time)
                    transcript.write(self._vault, new, arguments(record))
            group = [*(replace(other, key=record.key) for other in others), record]
            stays = (
                record.seq < cut and record.key not in journal.spare and record.seq not in inherited
            )
            if not stays or record.key in journal.copies:
                group = [e if type(e) is kinds.Arguments else kinds.Spare.of(e) for e in group]
            if stays:
                inherited |= {entry.seq: entry for entry in group}
            else:
                later += group
        self._pinned = self._pinned_among(inherited.values())
        now = run.store.batcher(partition_at(run.store, run.record.actor)).now()
        return [replace(inherited[seq], run=self.id) for seq in sorted(inherited)] + [
            replace(entry, run=self.id, seq=seq, time=now) for seq, entry in enumerate(later, cut)
        ]

    def _pinned_among(self, inherited: Iterable[Entry]) -> int:
        """The number of the last event of the kind that the original's status shows."""
        run = self._run
        tags = [e.tag for e in run.entries if type(e) is kinds.Event and e.seq == run.record.plan]
        return max(
            (e.seq for e in inherited if type(e) is kinds.Event and e.tag in tags), default=0
        )

    def _surroundings(self, cut: int) -> list[Entry]:
        """The inherited entries that are not the records of calls."""
        journal = self._run.journal
        message, start = journal.message, journal.start
        assert message is not None and start is not None
        found: list[Entry] = [
            kinds.Message(
                "", "", message.name, message.payload, message.seq, message.time, self._options
            ),
            replace(start, children=None, version=None),
            *(replace(branch, heritage=None, payload=b"") for branch in journal.branches),
            *(signal for signals in journal.signals.values() for signal in signals),
            *journal.taken,
        ]
        for entry in self._run.entries:
            hold, side, _ = entry.key.partition(SIDE)
            if entry.seq > journal.birth and (
                isinstance(entry, _BOOKKEEPING)
                or (type(entry) is kinds.Step and entry.key in journal.copies)
                or (side and type(entry) is kinds.Event and hold in journal.issued)
            ):
                found.append(entry)
        return [entry for entry in found if entry.seq < cut]

    def _branch(self, cut: int, policy: str, borrowed: dict[str, Borrowed]) -> kinds.Branch:
        run, journal, step = self._run, self._run.journal, self._step
        resumes = [[entry.seq, entry.time] for entry in journal.interrupts if entry.seq < cut]
        seed = next((branch.seed for branch in journal.branches if branch.seq > cut), run.seed)
        branch = kinds.Branch("", step.key, policy, seed=seed, step=step.name)
        heritage = Heritage(
            spare=sorted(journal.spare),
            earlier={key: journal.once_steps.get(key, []) for key in sorted(journal.earlier)},
            voided=sorted(journal.voided - journal.twins.keys()),
            repeatable=sorted(journal.repeatable | journal.twins.keys()),
            elsewhere=journal.elsewhere.name if journal.elsewhere else "",
            twin=[journal.lineage or run.seed, journal.twins],
            resumes=resumes,
            borrowed={run_id: list(about) for run_id, about in borrowed.items()},
        )
        branch.heritage = asdict(heritage)
        for plain in self._stand_in:
            branch.payload = self._vault.seal(plain, "The fork's result")
        return branch

    async def _state(self) -> list[Entry]:
        """That of a message's actor as the message found it."""
        run = self._run
        if run.record.actor.startswith(constants.TASK_PREFIX):
            return []
        actor_log = await read_actor_log(
            run.store, run.record.actor, run.journal.last_start or None
        )
        if actor_log is None:
            raise refusal(constants.REFUSED_MISSING, run.record.id, b"", self._vault)
        state, version = actor_log.copy_state()
        payload = self._vault.seal(state, "The state", 2 * self._vault.state_limit)
        return [kinds.State("", patch=[version, True, payload])] if version else []

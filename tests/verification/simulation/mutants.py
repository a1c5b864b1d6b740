"""Plant bugs, one at a time, in a copy of the real code. Fails unless the simulation finds each.

Arguments choose some of them by number.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
PACKAGES = (
    "streams/perdure_streams",
    "actors/perdure_actors",
    "supervisor/perdure_supervisor",
    "perdure",
)
SEEDS = "0:2000"
LUA = "perdure_streams/store/lua/"


class Mutant(NamedTuple):
    bug: str
    path: str
    right: str
    wrong: str
    #: Whether only a seed with a history store can find it.
    history: bool = False


MUTANTS = (
    Mutant(
        "a commit is not fenced",
        LUA + "commit.lua",
        "if not actor or actor.fence ~= fence then return '' end",
        "if not actor then return '' end",
    ),
    Mutant(
        "a call that is sent again is carried out again",
        LUA + "main.lua",
        "local repeated = last_number == NUMBER",
        "local repeated = false",
    ),
    Mutant(
        "an at-most-once step starts before that is committed",
        "perdure_actors/worker/attempts.py",
        "        await committer.durable(self._once)\n",
        "",
    ),
    Mutant(
        "a release overlooks what has just arrived",
        LUA + "leases.lua",
        "again or (actor.news or 0) > seen or",
        "again or",
    ),
    Mutant(
        "a lease whose notification was missed is not asked after",
        LUA + "claims.lua",
        "handed or 0}",
        "0}",
    ),
    Mutant(
        "a command that is relayed twice is accepted twice",
        LUA + "outbox.lua",
        "if number <= last then return 'ok' end",
        "if number <= last then last = number - 1 end",
    ),
    Mutant(
        "a cancelled step's await ends before the step has unwound",
        "perdure_actors/worker/dispatcher.py",
        "is not None:\n                attempt.stop()\n",
        "is not None:\n                attempt.stop()\n"
        "                record_stop(self.committer.commit, execution.info.id, call, False)\n",
    ),
    Mutant(
        "a run ends while a step that it left behind is unwinding",
        "perdure_actors/worker/dispatcher.py",
        "attempts.running > attempts.lingering\n",
        "False\n",
    ),
    Mutant(
        "the record of a stop does not say that the step answered the cancel",
        "perdure_actors/worker/attempts.py",
        "call.stop.key, call.name, absorbed=absorbed))",
        "call.stop.key, call.name, absorbed=False))",
    ),
    Mutant(
        "a replay cancels an await whose step had answered the cancel",
        "perdure_actors/replay/core.py",
        "record.absorbed and outcome is not None:",
        "record.absorbed and outcome is not None and record.seq > self._known:",
    ),
    Mutant(
        "an end is not called off for a signal that came after the last drain",
        "perdure_actors/worker/dispatcher.py",
        "if missed := execution.missed_signals(committer.actor_log.seen):",
        "if missed := []:",
    ),
    Mutant(
        "a run's signal does not stop the end of a run that is closing",
        LUA + "control.lua",
        "    if actor.fence then revoke(actor) end\n",
        "",
    ),
    Mutant(
        "the status overlooks signals that came while the end was on its way",
        "perdure_actors/client/queries.py",
        "min([seen + 1, *unread.values()]), record.signalled)",
        "min([seen + 1, *unread.values()]), seen)",
    ),
    Mutant(
        "a fresh start forgets the run's at-most-once steps",
        "perdure_actors/replay/journal.py",
        "self._start_afresh(entry, once)",
        "self._start_afresh(entry, set())",
    ),
    Mutant(
        "a fresh start runs a child again that has made an at-most-once call",
        "perdure_actors/client/queries.py",
        "record.once or record.phase != Phase.DONE",
        "record.phase != Phase.DONE",
    ),
    Mutant(
        "an at-most-once call by another route does not park after a fresh start",
        "perdure_actors/worker/attempts.py",
        "if policy := (replay.unclaimed_once() or {}).get(step.name):",
        "if policy := None:",
    ),
    Mutant(
        "a new child is not told of the at-most-once calls from before a fresh start",
        "perdure_actors/replay/messenger.py",
        "self.replay.unclaimed_once() if call.starts_run else None",
        "None",
    ),
    Mutant(
        "a turn is written although a later one has been",
        "perdure_streams/history/database.py",
        ", turns.c.turn < turn.number)",
        ")",
        history=True,
    ),
    Mutant(
        "a record that changes during a turn moves all the same",
        LUA + "records.lua",
        "  if record.moving then record.moving = nil end\n",
        "",
        history=True,
    ),
    Mutant(
        "a run is restored from a row that was read for another token",
        LUA + "restoring.lua",
        "if stub and stub.wanted == token then",
        "if stub then",
        history=True,
    ),
    Mutant(
        "a restored parent has no stubs made for its children",
        LUA + "restoring.lua",
        "    post({'keep', adoptions[i], ''})\n",
        "",
        history=True,
    ),
    Mutant(
        "a run whose delete is pending is looked for in the history store",
        LUA + "restoring.lua",
        " and not is_being_deleted(id))",
        ")",
        history=True,
    ),
    Mutant(
        "a parent that moves leaves its children's stubs",
        LUA + "delete.lua",
        "post({'let_go', child, '', run.id, gone})",
        "",
        history=True,
    ),
)


def simulate(copy, seeds, history):
    """The first failure, as its seed and its description, or None."""
    command = [
        sys.executable,
        "-B",
        "-m",
        "tests.verification.simulation",
        "--first",
        "--seeds",
        seeds,
        *(["--history"] if history else []),
    ]
    environment = {**os.environ, "PYTHONPATH": str(copy)}
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if "seeds passed" not in done.stdout:
        sys.exit(f"The simulation did not run:\n{done.stdout}{done.stderr}")
    return re.search(r"^seed (\d+): (.*)", done.stdout, re.MULTILINE)


def verdict(copy, mutant):
    path = copy / mutant.path
    source = path.read_text()
    if source.count(mutant.right) != 1:
        return False, f"{mutant.path} no longer has this exactly once: {mutant.right!r}"
    path.write_text(source.replace(mutant.right, mutant.wrong))
    failure = simulate(copy, SEEDS, mutant.history)
    path.write_text(source)
    if failure is None:
        return False, f"seeds {SEEDS} all pass"
    if simulate(copy, failure[1], mutant.history):
        return False, f"seed {failure[1]} fails without the bug too"
    return True, failure[0][:200]


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy, skipped = Path(folder), shutil.ignore_patterns("__pycache__")
        for package in PACKAGES:
            shutil.copytree(ROOT / package, copy / Path(package).name, ignore=skipped)
        shutil.copytree(
            ROOT / "tests/verification/simulation",
            copy / "tests/verification/simulation",
            ignore=skipped,
        )
        for mutant in [MUTANTS[int(number) - 1] for number in sys.argv[1:]] or MUTANTS:
            caught, detail = verdict(copy, mutant)
            print(f"{'caught' if caught else 'MISSED'}: {mutant.bug}\n  {detail}", flush=True)
            missed += not caught
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

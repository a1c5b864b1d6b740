"""Plant bugs, one at a time, in a copy of the real code. Fails unless the simulation finds each.

Arguments choose some of them by number. A change to the code can shift what a seed does. The search
then goes on from there, and the seed that it prints can be noted here to save that time.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import cache_from_source
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
PACKAGES = (
    "streams/perdure_streams",
    "actors/perdure_actors",
    "supervisor/perdure_supervisor",
    "perdure",
)
SEARCHED = 2000
LUA = "perdure_streams/store/lua/"


class Mutant(NamedTuple):
    bug: str
    path: str
    right: str
    wrong: str
    #: The scenario that finds it, and the seed to search from: the last that was known to.
    play: str
    seed: int = 0


MUTANTS = (
    Mutant(
        "a commit is not fenced",
        LUA + "commit.lua",
        "if not actor or actor.fence ~= fence then return '' end",
        "if not actor then return '' end",
        play="chains",
        seed=17,
    ),
    Mutant(
        "a call that is sent again is carried out again",
        LUA + "main.lua",
        "local repeated = last_number == NUMBER",
        "local repeated = false",
        play="chains",
    ),
    Mutant(
        "an at-most-once step starts before that is committed",
        "perdure_actors/worker/attempts.py",
        "        await committer.durable(self._once)\n",
        "",
        play="fresh_starts",
        seed=129,
    ),
    Mutant(
        "a release overlooks what has just arrived",
        LUA + "leases.lua",
        "again or (actor.news or 0) > seen or",
        "again or",
        play="signals",
        seed=10,
    ),
    Mutant(
        "a lease whose notification was missed is not asked after",
        LUA + "claims.lua",
        "handed or 0}",
        "0}",
        play="trees",
        seed=6,
    ),
    Mutant(
        "a command that is relayed twice is accepted twice",
        LUA + "outbox.lua",
        "if number <= last then return 'ok' end",
        "if number <= last then last = number - 1 end",
        play="budgets",
        seed=81,
    ),
    Mutant(
        "a cancelled step's await ends before the step has unwound",
        "perdure_actors/worker/dispatcher.py",
        "is not None:\n                attempt.stop()\n",
        "is not None:\n                attempt.stop()\n"
        "                record_stop(self.committer.commit, execution.info.id, call, False)\n",
        play="unwinding",
    ),
    Mutant(
        "a run ends while a step that it left behind is unwinding",
        "perdure_actors/worker/dispatcher.py",
        "attempts.running > attempts.lingering\n",
        "False\n",
        play="unwinding",
        seed=7,
    ),
    Mutant(
        "the record of a stop does not say that the step answered the cancel",
        "perdure_actors/worker/attempts.py",
        "call.stop.key, call.name, absorbed=absorbed))",
        "call.stop.key, call.name, absorbed=False))",
        play="unwinding",
        seed=4,
    ),
    Mutant(
        "a replay cancels an await whose step had answered the cancel",
        "perdure_actors/replay/core.py",
        "record.absorbed and outcome is not None:",
        "record.absorbed and outcome is not None and record.seq > self._known:",
        play="unwinding",
        seed=4,
    ),
    Mutant(
        "an end is not called off for a signal that came after the last drain",
        "perdure_actors/worker/dispatcher.py",
        "if missed := execution.missed_signals(committer.actor_log.seen):",
        "if missed := []:",
        play="last_signals",
        seed=4,
    ),
    Mutant(
        "a run's signal does not stop the end of a run that is closing",
        LUA + "control.lua",
        "    if actor.fence then revoke(actor) end\n",
        "",
        play="last_signals",
        seed=6,
    ),
    Mutant(
        "the status overlooks signals that came while the end was on its way",
        "perdure_actors/client/queries.py",
        "min([seen + 1, *unread.values()]), record.signalled)",
        "min([seen + 1, *unread.values()]), seen)",
        play="last_signals",
    ),
    Mutant(
        "a fresh start forgets the run's at-most-once steps",
        "perdure_actors/replay/journal.py",
        "self._start_afresh(entry, once)",
        "self._start_afresh(entry, set())",
        play="fresh_starts",
    ),
    Mutant(
        "a fresh start runs a child again that has made an at-most-once call",
        "perdure_actors/client/queries.py",
        "record.once or record.phase != Phase.DONE",
        "record.phase != Phase.DONE",
        play="fresh_starts",
        seed=12,
    ),
    Mutant(
        "an at-most-once call by another route does not park after a fresh start",
        "perdure_actors/worker/attempts.py",
        "if policy := (replay.unclaimed_once() or {}).get(step.name):",
        "if policy := None:",
        play="fresh_starts",
        seed=7,
    ),
    Mutant(
        "a new child is not told of the at-most-once calls from before a fresh start",
        "perdure_actors/replay/messenger.py",
        "self.replay.unclaimed_once() if call.starts_run else None",
        "None",
        play="fresh_starts",
        seed=7,
    ),
    Mutant(
        "a turn is written although a later one has been",
        "perdure_streams/history/database.py",
        ", turns.c.turn < turn.number)",
        ")",
        play="erasures",
        seed=13,
    ),
    Mutant(
        "a record that changes during a turn moves all the same",
        LUA + "records.lua",
        "  if record.moving then record.moving = nil end\n",
        "",
        play="revivals",
        seed=2,
    ),
    Mutant(
        "a run is restored from a row that was read for another token",
        LUA + "restoring.lua",
        "if stub and stub.wanted == token then",
        "if stub then",
        play="erasures",
        seed=287,
    ),
    Mutant(
        "a restored parent has no stubs made for its children",
        LUA + "restoring.lua",
        "    post({'keep', adoptions[i], ''})\n",
        "",
        play="revivals",
        seed=7,
    ),
    Mutant(
        "a run whose delete is pending is looked for in the history store",
        LUA + "restoring.lua",
        " and not is_being_deleted(id))",
        ")",
        play="erasures",
        seed=10,
    ),
    Mutant(
        "a parent that moves leaves its children's stubs",
        LUA + "delete.lua",
        "post({'let_go', child, '', run.id, gone})",
        "",
        play="revivals",
    ),
    Mutant(
        "a message that was taken and not heard ends with its taker",
        "perdure_actors/replay/execution.py",
        "if given < len(journal.taken):",
        "if False:",
        play="conversations",
        seed=101,
    ),
    Mutant(
        "a run ends while its take is on its way",
        "perdure_actors/worker/dispatcher.py",
        "self._takes is not None and self._takes.in_flight:",
        "False:",
        play="conversations",
        seed=96,
    ),
    Mutant(
        "a fresh start keeps the runs that it had taken",
        LUA + "control.lua",
        "  if run.took and how == 'fresh' then later.give_back(run, 0) end\n",
        "",
        play="conversations",
        seed=3,
    ),
    Mutant(
        "a step starts before its run is known to have a seat",
        "perdure_actors/worker/dispatcher.py",
        "self._activation.barrier = self.seat_asked =",
        "self.seat_asked =",
        play="crowds",
        seed=19,
    ),
    Mutant(
        "every partition lends seats of its own",
        LUA + "caps.lua",
        "partition_of(project) == PARTITION and not",
        "not",
        play="crowds",
    ),
    Mutant(
        "a seat that is granted to an empty line is dropped",
        LUA + "caps.lua",
        "    later.return_spare_seats(project, 0)\n  elseif",
        "    cap.spare = 0\n  elseif",
        play="crowds",
        seed=15,
    ),
    Mutant(
        "a top-up is missed by a run that is just about to wait",
        LUA + "projects.lua",
        "project.version ~= version or due",
        "due",
        play="budgets",
        seed=16,
    ),
    Mutant(
        "a cleanup waits for its project's budget",
        "perdure/agents/budgets.py",
        "    if attempt.cleaning_up:\n        return\n",
        "",
        play="budgets",
        seed=3,
    ),
)


def simulate(copy, mutant, seeds):
    """The first failure, as its seed and its description, or None."""
    command = [
        sys.executable,
        "-m",
        "tests.verification.simulation",
        "--first",
        "--seeds",
        seeds,
        "--play",
        mutant.play,
    ]
    environment = {**os.environ, "PYTHONPATH": str(copy), "PYTHONHASHSEED": "0"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if "seeds passed" not in done.stdout:
        sys.exit(f"The simulation did not run:\n{done.stdout}{done.stderr}")
    return re.search(r"^seed (\d+): (.*)", done.stdout, re.MULTILINE)


def rewrite(path, source):
    path.write_text(source)
    # Python would trust it after an edit of the same length within the same second.
    Path(cache_from_source(path)).unlink(missing_ok=True)


def verdict(copy, mutant):
    path = copy / mutant.path
    source = path.read_text()
    if source.count(mutant.right) != 1:
        return False, f"{mutant.path} no longer has this exactly once: {mutant.right!r}"
    seeds = f"{mutant.seed}:{mutant.seed + SEARCHED}"
    rewrite(path, source.replace(mutant.right, mutant.wrong))
    failure = simulate(copy, mutant, seeds)
    rewrite(path, source)
    if failure is None:
        return False, f"seeds {seeds} all pass"
    if simulate(copy, mutant, failure[1]):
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

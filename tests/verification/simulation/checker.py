"""Judges a finished seed from the stores' raw contents and from what the world saw happen.

It imports nothing of perdure's, so that a fault in the kernel's own reading cannot hide one.
"""

import re
from collections import Counter, defaultdict
from itertools import pairwise

from perdure_streams.store.admin.records import unpack_record
from tests.verification.simulation.stores import is_system

RECEIPT = re.compile(r"[\w.]+#\d+")
MAIL = ("message", "resume", "continue")
# What only the owner writes, and only in the run's own turn.
OWN = ("start", "begun", "retry", "step", "stopped", "ask", "timer", "mark", "drained", "event")
# All of this must be gone when all is done: ready entries and commands in transit, whose streams
# stay, and timers, debts, lines, seats that are counted, and waits for a budget.
PENDING = re.compile(rb"\}:(?:(q:|outbox$)|timers$|o:|w[psh]?:|caps$|J:|awaited$)")


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")


def require(condition, invariant, detail):
    if not condition:
        raise Violation(invariant, detail)


def leftovers(ask):
    """The work that the server still holds."""
    found = []
    for key in ask("KEYS", "*"):
        if b"}:r:" in key:
            run = unpack_record(ask("GET", key))
            if "cold" not in run and run["phase"] not in ("done", "failed", "cancelled"):
                found.append(f"{key.decode()} is {run['phase']} ({run.get('note')})")
        elif (match := PENDING.search(key)) and (not match[1] or ask("XLEN", key)):
            found.append(key.decode())
    return found


def check(world):
    if world.history:
        check_nothing_lost(world)
        check_forgotten(world.stores, world.secrets)
        check_nothing_leaked(world.stores)
    streams = world.stores.streams()
    for address, records in streams.items():
        # A system actor trims its history, and a deleted message leaves only a part of its turn.
        whole = not any(record.run in world.deleted for record in records)
        if records and records[0].seq == 1 and whole:
            check_turns(address, records)
            check_calls(records)
            world.met["messages taken"] += check_takes(address, records)
    records = [record for stream in streams.values() for record in stream]
    steps = check_effects(world.effects, records)
    check_visibility(world, records, steps)
    if not world.faults.counts:
        check_calm(world.effects, records)
    check_locks(world.exclusive, steps)
    check_compensation(world.implied, records, steps)
    check_unwinding(world, streams)
    check_endings(world, records)
    check_spending(world.stores, records)


def check_turns(address, records):
    """Mail is taken one at a time, in order, and each piece is ended exactly once."""
    merged = any(record.name == "narrate" for record in records)
    require(merged or records[-1].seq == len(records), "one writer", f"{address} has holes")
    waiting, active, messages = {}, None, Counter()
    for record in records:
        where = f"entry {record.seq} of {address} ({record.kind})"
        if record.kind in OWN:
            head = next(iter(waiting.values()), None)
            require(head == record.run, "one writer", f"{where} is out of turn")
            if record.kind == "start":
                require(active is None, "one writer", f"{where} starts a turn within a turn")
            active = record.run
        elif record.kind == "joined":
            mail, turns = int(record.key), [*waiting.items()]
            is_next = turns[0][1] == record.name and turns[1:2] == [(mail, record.run)]
            require(is_next, "handled once", f"{where} is not the next in {waiting}")
            del waiting[mail]
        elif record.kind in ("end", "continue") and record.key != "0":
            mail = int(record.key)
            require(waiting.get(mail) == record.run, "handled once", f"{where} ends nothing")
            in_order = record.name == "cancelled" or mail == next(iter(waiting))
            require(in_order, "handled once", f"{where} is out of order")
            del waiting[mail]
            active = None if active == record.run else active
        if record.kind in MAIL:
            waiting[record.seq] = record.run
            messages[record.run] += record.kind == "message"
            require(messages[record.run] <= 1, "handled once", f"{where} came twice")
    require(not waiting, "nothing lost", f"{address} never handled {waiting}")


def check_takes(address, records):
    """A taken run has no turn, and ends once for each end of its taker, in the same way.

    One that has moved to the history store may miss an end that a later one replaces. Returns how
    many were taken.
    """
    takers, ends, followed = {}, {}, {}
    for before, record in pairwise(records):
        where = f"entry {record.seq} of {address} ({record.kind})"
        taker = takers.get(record.run)
        if record.kind == "joined":
            require(taker is None, "taken once", f"{where} takes what {taker} has")
            takers[record.run] = record.name
        elif record.kind == "taken":
            paired = (before.kind, before.run, before.name) == ("joined", record.name, record.run)
            require(paired, "taken once", f"{where} is of a run that has not joined")
        elif record.kind == "resume" and taker:
            del takers[record.run]
        elif record.kind == "end" and taker:
            end = ends.get(taker)
            require(end and end is not followed.get(record.run), "ends once", f"{where} is extra")
            same = (record.name, record.value) == (end.name, end.value)
            require(same, "same outcome", f"{where} differs from {end}")
            followed[record.run] = end
        elif record.kind == "end":
            ends[record.run] = record
    for run, taker in takers.items():
        require(followed.get(run) is ends[taker], "ends once", f"{run} did not end with {taker}")
    return sum(record.kind == "joined" for record in records)


def check_spending(stores, records):
    """What each project has spent is the sum of its runs' committed reports."""
    runs = {run_id: run for run_id, (run, _) in stores.run_rows().items()}
    runs |= {run_id: run for run_id, run in stores.records("r").items() if "cold" not in run}
    reported, counted = Counter(), Counter()
    for record in records:
        if record.kind == "usage":
            reported[runs[record.run]["project"]] += sum(record.info[:2])
    for name, project in stores.records("j").items():
        counted[name] = project.get("month_in", 0) + project.get("month_out", 0)
    require(reported == counted, "spending", f"{counted} is counted, of {reported}")


def check_calls(records):
    """In one attempt at a run, a call is issued once and answered once. No timer is early."""
    attempts = defaultdict(dict)
    for record in records:
        seen = attempts[record.run]
        if record.kind in MAIL:
            seen.clear()
        elif record.kind in ("begun", "step", "stopped", "ask", "timer", "event", "fired"):
            call = (record.kind, record.key)
            require(call not in seen, "one writer", f"{record.run} has {call} twice")
            seen[call] = record
            if record.kind == "fired" and (timer := seen.get(("timer", record.key))):
                span = timer.info[0]
                due = span if record.key.startswith("u") else timer.time + span
                require(record.time >= due, "timers", f"{record.run} woke before {due}")


def check_effects(effects, records):
    """Returns the record of each step call that succeeded, by its label."""
    steps, by_label = {}, defaultdict(list)
    for effect in effects:
        by_label[effect.label].append(effect)
    for record in records:
        if record.kind == "step" and record.info[0] and RECEIPT.fullmatch(str(record.value)):
            label = record.value.partition("#")[0]
            require(label not in steps, "recorded step", f"{label} is recorded twice")
            require(by_label[label], "recorded step", f"{label} is recorded, and never ran")
            steps[label] = record
    for label, runs in by_label.items():
        require(len({e.key for e in runs}) == 1, "idempotency key", f"{label} has several")
        if runs[0].step == "pay":
            require(len(runs) == 1, "at most once", f"{label} started {len(runs)} times")
        if label in steps:
            late = [e for e in runs if e.time > steps[label].time]
            require(not late, "recorded step", f"{label} ran again after its record: {late}")
    keys = [runs[0].key for runs in by_label.values()]
    require(len(set(keys)) == len(keys), "idempotency key", "two calls share one")
    return steps


def check_calm(effects, records):
    """With no fault, no retry and no resume, nothing runs twice and no outcome is unknown."""
    resumed = {record.run for record in records if record.kind in ("resume", "unpark")}
    plain = (e for e in effects if e.step in ("work", "crunch") and e.run not in resumed)
    for label, count in Counter(effect.label for effect in plain).items():
        require(count == 1, "no fault", f"{label} ran {count} times")
    for record in records:
        unknown = record.kind == "step" and record.name == "pay" and not record.info[0]
        require(not unknown or record.run in resumed, "no fault", f"{record.run} lost a payment")


def check_visibility(world, records, steps):
    """Whatever a step or the client was shown had been committed by then, and stayed."""

    def committed(value, time, where):
        for receipt in RECEIPT.findall(repr(value)):
            record = steps.get(receipt.partition("#")[0])
            sound = record is not None and record.value == receipt and record.time <= time
            require(sound, "seen before commit", f"{where} saw {receipt}; recorded is {record}")

    for effect in world.effects:
        committed(effect.after, effect.time, effect.label)
    for record in records:
        if record.kind in ("end", "event", "reply") and record.name != "failed":
            committed(record.value, record.time, record.run)
    ends = {record.run: record for record in records if record.kind == "end"}
    for run, value, time in world.results:
        end = ends.get(run)
        sound = end and end.name == "done" and end.value == value and end.time <= time
        require(sound, "seen before commit", f"the client saw {value} from {run}; its end is {end}")
    for run in world.accepted:
        require(run in ends, "nothing lost", f"{run} was accepted and never ended")


def check_locks(groups, steps):
    for names in groups:
        spans = sorted(
            (steps[name + ".in"].time, steps.get(name + ".out", steps[name + ".in"]).time, name)
            for name in names
            if name + ".in" in steps
        )
        for first, second in pairwise(spans):
            require(first[1] <= second[0], "lock", f"{first} and {second} held it together")


def check_compensation(implied, records, steps):
    """A run that had recorded one step when its cancel came must have recorded the other."""
    for done, undone, run in implied:
        cancel = next((r for r in records if r.kind == "cancel" and r.run == run), None)
        if cancel and done in steps and steps[done].seq < cancel.seq:
            require(undone in steps, "cancel", f"{run} did not compensate")


def check_unwinding(world, streams):
    """Nothing overtakes a cancelled step, unless its actor has been taken from its worker."""
    for span in world.spans:
        stream = next(s for s in streams.values() if any(r.run == span.run for r in s))
        lost = (r.time for r in stream if r.kind == "takeover" and r.time >= span.began)
        over = min([span.ended, *lost])
        for effect in world.effects:
            overtook = effect.label in world.follows[span.label] and effect.time < over
            require(not overtook, "unwinding", f"{effect} began before the end of {span}")


def check_endings(world, records):
    """A cancelled await ends one way on every replay: with what the step made of the cancel."""
    for label, witnesses in world.endings.items():
        endings = {effect.after for effect in world.effects if effect.label in witnesses}
        require(len(endings) <= 1, "same ending", f"the await of {label} ended as {endings}")
        for span in world.spans:
            kept = any(r.kind == "step" and r.value == span.receipt for r in records)
            if span.label == label and span.cancelled and kept:
                require(endings <= {span.receipt}, "same ending", f"{span} ended as {endings}")


def check_nothing_lost(world):
    """Every entry that a mover could take from Redis is in one of the stores, unless deleted."""
    stores = world.stores
    kept = stores.entries()
    for (address, incarnation), seen in stores.witnessed.items():
        if (address, incarnation) in world.deleted:
            continue
        require((address, incarnation) in kept, "nothing lost", f"{address} is gone or began anew")
        for seq, fields in seen.items():
            excused = fields[1] == b"chunk" or fields[3].decode() in world.deleted
            same = kept[address, incarnation].get(seq) == fields
            require(same or excused, "nothing lost", f"entry {seq} of {address} is gone or changed")


def check_forgotten(stores, secrets):
    everything = stores.decrypted()
    for secret in secrets:
        where = [place for place, text in everything if secret in text]
        require(not where, "deleted", f"{secret} is still in {where}")


def check_nothing_leaked(stores):
    """Once all has moved, Redis has only stubs that stand for something, and SQL has no orphan."""
    actors, rows = stores.actors(), stores.run_rows()
    for run_id, stub in stores.records("r").items():
        if "cold" in stub:
            needed = run_id in rows and "digest" in rows[run_id][0] and "digest" in stub
            require(needed, "leak", f"{run_id} has the stub {stub}")
    for run_id, (run, _) in rows.items():
        require(run["actor"] in actors, "leak", f"the row of {run_id} has no actor")
        stubbed = "digest" not in run or run_id in stores.records("r")
        require(stubbed, "nothing lost", f"the given id {run_id} has no stub")
        ends = stores.entries()[run["actor"], actors[run["actor"]]["inc"]].get(run["ended"])
        sound = ends and ends[1:4:2] == [b"end", run_id.encode()]
        require(sound, "nothing lost", f"the row of {run_id} points to {ends}")
    covered = Counter()
    for address, incarnation, first, last, *_ in stores.segments():
        owned = actors.get(address, {}).get("inc") == incarnation
        require(owned, "leak", f"entries {first} to {last} of {address} have no actor")
        require(first == covered[address] + 1, "nothing lost", f"{address} has a gap at {first}")
        covered[address] = last
    for address, actor in actors.items():
        whole = is_system(address) or covered[address] == actor["top"]
        require(whole, "nothing lost", f"{address} has {covered[address]} entries, and is {actor}")
    taken = {(actor["inc"], actor["base"]) for actor in actors.values() if "base" in actor}
    needed = {(a["inc"], a["base"]) for at, a in actors.items() if "base" in a and covered[at]}
    snapshots = stores.snapshots()
    require(needed <= snapshots <= taken, "leak", f"the snapshots are {snapshots}, not {needed}")
    counted = Counter(f"{run['phase']}:{run['name']}" for run, _ in rows.values())
    require(stores.moved() == counted, "leak", f"Redis counts {stores.moved()}, not {counted}")

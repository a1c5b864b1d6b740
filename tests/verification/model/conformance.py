"""The model must explain every trace of the real workers, and none that has been tampered with."""

import json
import re
import sys
from copy import deepcopy

from tests.verification.model.recording import HANDLER, MESSAGES
from tests.verification.model.tlc import tlc
from tests.verification.model.traces import traces

CONFIGURATION = """
INIT TraceInit NEXT TraceNext
CONSTANTS Workers <- Sessions Program <- Handlers Capped = TRUE Faults = 0 Broken = "" None = None
INVARIANTS Report NoLostWakeUp NoSeatLost
"""


def commits(event, *, writes):
    return event["op"] == "commit" and bool(event["appended"]) == writes


def is_fenced(event):
    return commits(event, writes=False) and event["lease"] != event["keys"]["fence"]


# A recording that lacks one of these would pass without showing much.
NEEDED = {
    "a takeover": lambda e: e["op"] == "evict" and e["appended"],
    "a fenced commit": lambda e: "keys" in e and is_fenced(e) and e["release"] == "no",
    "a commit sent again": lambda e: commits(e, writes=False) and e["resent"] and e["entries"],
    "a release": lambda e: e.get("release") == "idle",
    "a retry": lambda e: e["op"] == "fired",
}


def first(events, test):
    return next(at for at, event in enumerate(events) if test(event))


def after_a_lost_fence(events):
    at = first(events, lambda e: e["op"] == "evict")
    commit = next(e for e in reversed(events[:at]) if e["op"] == "commit")
    written = [("step", 1, 3)]
    late = {"entries": written, "appended": written, "resent": False, "seen": seen(events, at) - 1}
    late["phases"] = []
    events.insert(at + 1, {key: commit[key] for key in ("op", "w", "lease", "release")} | late)
    return at + 1


def seen(events, at):
    return sum(len(event["appended"]) for event in events[: at + 1])


def resent_and_applied(events):
    at = first(events, lambda e: commits(e, writes=True))
    events.insert(at + 1, events[at] | {"resent": True})
    return at + 1


def recorded_step_runs(events):
    body = events[first(events, lambda e: e["op"] == "body")]
    at = first(events, lambda e: ("step", 1, 1) in e["appended"])
    events.insert(at + 1, body)
    return at + 1


def body_before_begun(events):
    at = first(events, lambda e: ("begun", 1, 3) in e["appended"])
    events.insert(at, events.pop(first(events, lambda e: e["op"] == "body" and e["s"] == 3)))
    return at


def body_without_a_seat(events):
    events[first(events, lambda e: e.get("phases") == ["running"])]["phases"] = []
    return first(events, lambda e: e["op"] == "body")


def wake_up_is_lost(events):
    at = first(events, lambda e: e["op"] == "signal")
    events[at]["keys"]["ready"] = "none"
    return at


def result_before_end(events):
    at = first(events, lambda e: ("end", 1, 0) in e["appended"])
    events.insert(at, events.pop(first(events, lambda e: e["op"] == "result")))
    return at


# Each spoils a scripted actor's trace, and returns the place of the event that must be refused.
TAMPERINGS = (
    after_a_lost_fence,
    resent_and_applied,
    recorded_step_runs,
    body_before_begun,
    body_without_a_seat,
    wake_up_is_lost,
    result_before_end,
)


def tla(value):
    if isinstance(value, dict):
        return "[" + ", ".join(f"{key} |-> {tla(item)}" for key, item in value.items()) + "]"
    if isinstance(value, list | tuple):
        return "<<" + ", ".join(map(tla, value)) + ">>"
    return str(value).upper() if isinstance(value, bool) else json.dumps(value)


def explained(all_events):
    """How many events of each trace the model can explain."""
    sessions = {event["w"] for events in all_events for event in events if "w" in event}
    recorded = (
        f"Sessions == {{{', '.join(map(tla, sessions))}}}\n"
        f"Handlers == {tla([HANDLER] * MESSAGES)}\n"
        f"Traces == {tla(all_events)}"
    )
    verdict = tlc("Trace", CONFIGURATION, {"Recorded": recorded})
    if not verdict.holds:
        sys.exit(f"{verdict.output}\nFAILED: a trace violates an invariant")
    reached = dict(re.findall(r'<<"matched", (\d+), (\d+)>>', verdict.output))
    return [int(reached.get(str(n + 1), 0)) for n in range(len(all_events))]


def check_traces(commands):
    real = traces(commands)
    everything = [event for events in real.values() for event in events]
    for what, test in NEEDED.items():
        if not any(map(test, everything)):
            sys.exit(f"FAILED: the recording lacks {what}")
    spoiled = [deepcopy(real["Order/a"]) for _ in TAMPERINGS]
    places = [tamper(events) for tamper, events in zip(TAMPERINGS, spoiled, strict=True)]
    counts = explained([*real.values(), *spoiled])
    for (address, events), count in zip(real.items(), counts, strict=False):
        if count < len(events):
            print(*events[: count + 1], sep="\n")
            sys.exit(f"FAILED: the model cannot explain the last of these events of {address}")
    print(f"explained all {len(everything)} events in {len(real)} traces of real workers")
    for tamper, place, count in zip(TAMPERINGS, places, counts[len(real) :], strict=True):
        if count != place:
            sys.exit(f"FAILED: {tamper.__name__} is at event {place}, and TLC stopped at {count}")
        print(f"refused a tampered trace at its false event  {tamper.__name__}")

"""The verdict on a ledger. It reads nothing else, and imports nothing of perdure's."""

from collections import Counter, defaultdict


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


def name_of(receipt):
    return receipt.partition("@")[0]


def judge(lines, steps_a_job):
    """Raises `Violation`, or returns the run's figures."""
    by_kind = defaultdict(list)
    for line in lines:
        by_kind[line["kind"]].append(line)
    recorded, late = check_records(lines)
    check_jobs(by_kind, steps_a_job)
    check_accounts(by_kind, recorded)
    check_probes(lines)
    history = check_history(by_kind) if by_kind["left"] else {}
    for name, count in Counter(line["name"] for line in by_kind["once"]).items():
        require(count == 1, f"doubled: the at-most-once step {name} began {count} times")
    keys = {}
    for line in by_kind["step"]:
        first = keys.setdefault(line["name"], line["key"])
        require(first == line["key"], f"{line['name']} had two idempotency keys")
    require(len(set(keys.values())) == len(keys), "two steps had one idempotency key")
    faults = Counter(line["fault"] for line in by_kind["fault"])
    return {
        "jobs": len(by_kind["result"]),
        "steps recorded": len(recorded),
        "steps in flight that ran again": len(by_kind["step"]) - len(keys),
        "of those, begun by a thawed worker after the record": late,
        "at-most-once steps begun": len(by_kind["once"]),
        "at-most-once outcomes unknown": sum(len(line["unknown"]) for line in by_kind["result"]),
        "parked runs resumed": len(by_kind["resumed"]),
        "probes": len(by_kind["outcome"]),
        **history,
        "faults": faults.total(),
        **{f"faults: {name}": count for name, count in sorted(faults.items())},
    }


def check_records(lines):
    """A receipt that anyone has seen is the step's record: the only one, and the last to begin.

    An async body follows its lease check with no await between, so a freeze can separate the two
    for one step at most.
    """
    issued, recorded, shown_at, frozen_at, late = set(), {}, {}, {}, 0
    for at, line in enumerate(lines):
        for receipt in line.get("shown", ()):
            name = name_of(receipt)
            require(receipt in issued, f"invented: no execution returned {receipt}")
            require(recorded.setdefault(name, receipt) == receipt, f"{name} had two outcomes")
            shown_at.setdefault(name, at)
        if line.get("fault") == "freeze a worker":
            frozen_at[line["pid"]] = at
        if "receipt" in line:
            issued.add(line["receipt"])
        if line["kind"] == "step" and line["name"] in recorded:
            in_flight = frozen_at.pop(line["pid"], at) < shown_at[line["name"]]
            require(in_flight, f"repeated: {line['name']} began again after it was recorded")
            late += 1
    return recorded, late


def check_jobs(by_kind, steps_a_job):
    results = {line["job"]: line for line in by_kind["result"]}
    for sent in by_kind["sent"]:
        job, result = sent["job"], results.get(sent["job"])
        require(result, f"lost: the job {job} was accepted and has no result")
        names = {*map(name_of, result["shown"]), *result["unknown"]}
        own = {name for name in names if name.startswith(f"{job}.")}
        require(len(own) == steps_a_job, f"lost: the job {job} shows {len(own)} steps")
        require(result["signals"] == sent["signals"], f"the job {job} got {result['signals']}")


def check_accounts(by_kind, recorded):
    """Each deposit is in the state once, and was shown the one before it."""
    lines = {line["receipt"]: line for line in by_kind["step"]}
    held = Counter()
    for account in by_kind["state"]:
        held.update(account["shown"])
        for before, after in zip(account["shown"], account["shown"][1:], strict=False):
            require(before in lines[after]["shown"], f"{after} did not follow {before}")
    made = Counter(receipt for name, receipt in recorded.items() if name.endswith(".deposit"))
    require(held == made, f"deposits lost: {[*(made - held)]}; doubled: {[*(held - made)]}")


def check_history(by_kind):
    """Each job is read back as it was, unless it was deleted. Redis has only stubs left."""
    deleted, gone = ({line["job"] for line in by_kind[kind]} for kind in ("deleted", "gone"))
    require(gone == deleted, f"jobs lost: {gone - deleted}; not deleted: {deleted - gone}")
    read_back = {line["job"]: line | {"kind": "result"} for line in by_kind["read back"]}
    for result in by_kind["result"]:
        same = result["job"] in deleted or read_back.get(result["job"]) == result
        require(same, f"lost: the job {result['job']} was not read back as it was")
    stubs = {f"r:child-{job}" for job in read_back}
    others = ("a:Account/", "r:probe-", "r:killer-")
    leaked = [key for key in by_kind["left"][0]["keys"] if key not in stubs]
    leaked = [key for key in leaked if not key.startswith(others)]
    require(not leaked, f"leaked: Redis still has {leaked[:20]}")
    return {
        "jobs read back from the history store": len(read_back),
        "jobs deleted": len(deleted),
        "jobs resumed after a failure": len(by_kind["helped up"]),
        "ids given again": len(by_kind["called again"]),
    }


def check_probes(lines):
    """Judge each fault that had the site to itself, by the lines from its start to its end."""
    began = 0
    for at, line in enumerate(lines):
        if line["kind"] == "fault":
            began = at
        elif line["kind"] == "over":
            check_probe(lines[began], lines[began:at])


def check_probe(fault, lines):
    during = f"during the fault {fault['fault']!r}"
    by_kind = defaultdict(list)
    for line in lines:
        by_kind[line["kind"]].append(line)
    ends = {line["name"]: line for line in by_kind["outcome"]}
    for probe in by_kind["probe"]:
        name, expected = probe["name"], probe["expected"]
        outcome = ends.get(name, {}).get("outcome")
        require(outcome == expected, f"{name} gave {outcome!r} and not {expected!r} {during}")
    require(not by_kind["resumed"], f"a job was parked {during}")
    if fault.get("harmless"):  # a worker that had been replaced would have had steps in flight
        for name, count in Counter(x["name"] for x in by_kind["act"] + by_kind["step"]).items():
            require(count == 1, f"repeated: {name} began {count} times {during}")
    if "seconds" in fault:
        spans = [ends[x["name"]]["time"] - x["time"] for x in by_kind["act"] if x["name"] in ends]
        require(max(spans, default=0) > fault["seconds"], f"no call was slow {during}")

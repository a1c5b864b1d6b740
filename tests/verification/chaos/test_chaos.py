import pytest

from tests.verification.chaos import faults
from tests.verification.chaos.judge import Violation, judge
from tests.verification.chaos.run import chaos


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_short_run_with_every_kind_of_fault(tmp_path):
    figures = await chaos(tmp_path, steps=4000, faults=24, seed=0, partitions=4)
    assert figures["steps recorded"] >= 4000 and figures["faults"] == 24
    assert sum(name.startswith("faults: ") for name in figures) == 11


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_short_run_in_which_everything_moves_and_postgresql_is_killed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(faults, "PROBES", ())  # they would take most of the time
    figures = await chaos(tmp_path, 3000, faults=22, seed=0, partitions=4, history="postgresql")
    assert figures["faults: kill PostgreSQL"] == 2
    assert figures["jobs deleted"] and figures["ids given again"]


def began(receipt, *shown, kind="step", pid=1):
    name = receipt.partition("@")[0]
    return {"kind": kind, "name": name, "receipt": receipt, "shown": shown, "pid": pid, "key": name}


def result(*shown, signals=(0, 1)):
    return {"kind": "result", "job": 0, "shown": shown, "unknown": [], "signals": signals}


def state(*shown):
    return {"kind": "state", "shown": shown}


FREEZE = {"kind": "fault", "fault": "freeze a worker", "pid": 2}
RECEIPTS = ("0.link@b", "0.charge@c", "0.deposit@d")
SOUND = [
    {"kind": "sent", "job": 0, "signals": (0, 1)},
    began("0.link@a"),
    began("0.link@b"),
    began("0.charge@c", "0.link@b", kind="once"),
    began("0.deposit@d", "0.charge@c"),
    result(*RECEIPTS),
    state("0.deposit@d"),
]
LATE = began("0.link@e", pid=2)
READ_BACK = result(*RECEIPTS) | {"kind": "read back"}
LEFT = {"kind": "left", "keys": ["a:Account/0", "r:child-0"]}
ACT = {"kind": "act", "name": "p", "time": 100}


def probed(*lines, expected=0, outcome=0, **fault):
    return [
        *SOUND,
        {"kind": "fault", "fault": "any", **fault},
        {"kind": "probe", "name": "p", "expected": expected},
        *lines,
        {"kind": "outcome", "name": "p", "outcome": outcome, "time": 120},
        {"kind": "over"},
    ]


def test_the_judge_allows_a_probe_to_repeat_unless_its_fault_is_harmless():
    assert judge(probed(ACT, ACT), 3)["probes"] == 1
    assert judge(probed(ACT, harmless=True, seconds=15), 3)["probes"] == 1


def test_the_judge_allows_steps_that_were_in_flight():
    assert judge(SOUND, 3)["steps in flight that ran again"] == 1
    assert judge([FREEZE, *SOUND, LATE], 3)["steps in flight that ran again"] == 2


@pytest.mark.parametrize(
    ("ledger", "verdict"),
    [
        ([*SOUND, LATE], "repeated"),
        ([*SOUND, FREEZE, LATE], "repeated"),
        ([FREEZE, *SOUND, LATE, LATE], "repeated"),
        ([*SOUND, began("0.charge@e", kind="once")], "doubled"),
        ([*SOUND, began("0.other@e", "0.link@a")], "two outcomes"),
        ([*SOUND, began("0.other@e", "0.link@z")], "invented"),
        ([began("0.link@e") | {"key": "other"}, *SOUND], "two idempotency keys"),
        ([*SOUND, began("0.other@e") | {"key": "0.link"}], "one idempotency key"),
        ([*SOUND[:5], SOUND[6]], "has no result"),
        ([*SOUND[:5], result(*RECEIPTS[1:]), SOUND[6]], "shows 2 steps"),
        ([*SOUND[:5], result(*RECEIPTS, signals=(0, 0)), SOUND[6]], r"got \(0, 0\)"),
        ([*SOUND[:6], state()], r"lost: \['0.deposit@d"),
        ([*SOUND, SOUND[6]], r"doubled: \['0.deposit@d"),
        ([*SOUND[:6], began("1.deposit@e"), state("0.deposit@d", "1.deposit@e")], "did not follow"),
        ([*SOUND, LEFT, {"kind": "gone", "job": 0}], r"jobs lost: \{0"),
        ([*SOUND, LEFT, READ_BACK, {"kind": "deleted", "job": 0}], r"not deleted: \{0"),
        ([*SOUND, LEFT, READ_BACK | {"signals": ()}], "not read back"),
        ([*SOUND, LEFT | {"keys": ["r:child-1"]}, READ_BACK], "leaked"),
        (probed(ACT, ACT, harmless=True), "p began 2 times"),
        (probed(began("1.link@e"), began("1.link@f"), harmless=True), "1.link began 2 times"),
        (probed(expected=[0, 1, 2], outcome=[0, 2]), r"gave \[0, 2\]"),
        (probed(expected="parked for deaths"), "gave 0"),
        (probed({"kind": "probe", "name": "q", "expected": 3}), "q gave None"),
        (probed({"kind": "resumed"}), "a job was parked"),
        (probed(ACT, seconds=30), "no call was slow"),
    ],
)
def test_the_judge_finds(ledger, verdict):
    with pytest.raises(Violation, match=verdict):
        judge(ledger, 3)

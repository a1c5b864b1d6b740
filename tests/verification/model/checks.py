"""The configurations that TLC is given: those that must pass, and those that must not."""

from typing import NamedTuple

from tests.verification.model.tlc import tlc

HISTORY = "NothingLost ReadsAreTrue StartedOnce DeletedForGood"
SEATS = "StepsHaveSeats NoSeatLost"
INVARIANTS = {
    *f"NoLostWakeUp OnceAndInOrder RepliesAreTrue WithinCap SeatsAddUp {SEATS} {HISTORY}".split()
}
SAFETY = "OneWriter NoRerun AtMostOnce CommittedFirst HandledOnce NoLostWakeUp"


class Model(NamedTuple):
    module: str
    constants: str


def actor(program, faults, capped=False):
    settings = f"Program <- {program} Capped = {str(capped).upper()} Faults = {faults}"
    return Model("Actor", f"Workers = {{w1, w2}} {settings} None = None")


def history(kind, acts, budget, turns):
    quoted = ", ".join(f'"{act}"' for act in acts.split())
    return Model(
        "History", f'Kind = "{kind}" Acts = {{{quoted}}} Budget = {budget} Turns = {turns}'
    )


CALLS = Model("Calls", "Calls = 3 Breaks = 3")
OUTBOX = Model("Outbox", "Relays = {r1, r2} Commands = 4 Page = 2 Crashes = 2")
CAPPED = actor("OneStep", 1, capped=True)
CAPS = Model("Caps", "Cap = 2 Runs = 4 Faults = 1")
STREAM = history("absent", "append delete read", budget=3, turns=2)
TASK = history("given", "send resume erase read", budget=3, turns=2)
TASK_REMADE = history("given", "send erase", budget=4, turns=3)
MESSAGE = history("message", "resume delete read", budget=2, turns=2)
TREE = history("child", "resume", budget=2, turns=3)
TREE_ERASED = history("child", "resume erase", budget=2, turns=2)
ROLLBACK = history("given", "append send rollback read", budget=2, turns=2)


class Check(NamedTuple):
    model: Model
    properties: str
    broken: str = ""

    def __str__(self):
        return f"{self.model.module}: {self.broken or self.model.constants}: {self.properties}"

    def configuration(self):
        lines = ["SPECIFICATION Spec", f'CONSTANTS {self.model.constants} Broken = "{self.broken}"']
        for name in self.properties.split():
            lines.append(f"{'INVARIANT' if name in INVARIANTS else 'PROPERTY'} {name}")
        return "\n".join(lines)

    def run(self, brief=True):
        return tlc(self.model.module, self.configuration(), brief=brief)


SOUND = (
    Check(actor("StepThenWait", 1), f"{SAFETY} Finishes"),
    Check(actor("TwoSteps", 1), f"{SAFETY} Finishes"),
    Check(actor("Everything", 0), f"{SAFETY} Finishes"),
    Check(CAPPED, f"{SAFETY} {SEATS} Finishes"),
    Check(actor("Everything", 0, capped=True), f"{SAFETY} {SEATS} Finishes"),
    Check(CAPS, "WithinCap SeatsAddUp AllAreSeated"),
    Check(CALLS, "OnceAndInOrder RepliesAreTrue AllAnswered"),
    Check(OUTBOX, "OnceAndInOrder NothingLost AllArrive"),
    *(
        Check(model, HISTORY)
        for model in (STREAM, TASK, TASK_REMADE, MESSAGE, TREE, TREE_ERASED, ROLLBACK)
    ),
)

LARGE = (
    Check(actor("Everything", 1), SAFETY),
    Check(history("absent", "append delete read", budget=3, turns=3), HISTORY),
    Check(history("message", "resume delete read", budget=3, turns=3), HISTORY),
    Check(history("child", "resume erase", budget=2, turns=3), HISTORY),
)

# Each is given only the property that it is meant to break, so no other can stand in for it.
BROKEN = (
    Check(actor("TwoSteps", 1), "OneWriter", "NoFence"),
    Check(actor("TwoSteps", 1), "NoRerun", "NoReplay"),
    Check(actor("TwoSteps", 1), "NoRerun", "NoLeaseCheck"),
    Check(actor("TwoSteps", 1), "AtMostOnce", "BodyBeforeBegun"),
    Check(actor("TwoSteps", 1), "AtMostOnce", "BegunIgnored"),
    Check(actor("TwoSteps", 0), "CommittedFirst", "OutcomeBeforeCommit"),
    Check(actor("TwoMessages", 0), "CommittedFirst", "NoBarrier"),
    Check(actor("TwoSteps", 1), "HandledOnce", "NoCallNumbers"),
    Check(actor("TwoSteps", 0), "NoLostWakeUp", "AckAtClaim"),
    Check(actor("StepThenWait", 0), "NoLostWakeUp", "ReleaseIgnoresNews"),
    Check(actor("TwoMessages", 0), "NoLostWakeUp", "ReleaseIgnoresMail"),
    Check(actor("StepThenWait", 1), "Finishes", "NoReaper"),
    Check(actor("StepThenWait", 1), "Finishes", "NoRetryTimer"),
    Check(actor("StepThenWait", 1), "Finishes", "ClaimSkipsOrphans"),
    Check(CAPPED, "NoLostWakeUp", "RefusalOnlyReleases"),
    Check(CAPPED, "StepsHaveSeats", "RefusalKeepsFence"),
    Check(CAPPED, "StepsHaveSeats", "StepBeforeSeat"),
    Check(CAPPED, "NoSeatLost", "EvictKeepsSeat"),
    Check(CAPS, "WithinCap", "AnyPartitionLends"),
    Check(CAPS, "WithinCap", "OfferKeepsSpare"),
    Check(CAPS, "SeatsAddUp", "LateGrantIsDropped"),
    Check(CAPS, "AllAreSeated", "ReturnGrantsNothing"),
    Check(CAPS, "AllAreSeated", "LineStaysShut"),
    Check(CAPS, "AllAreSeated", "NoSpareTimer"),
    Check(CALLS, "OnceAndInOrder", "LateCallsRun"),
    Check(CALLS, "RepliesAreTrue", "ResendLeavesNoMark"),
    Check(CALLS, "AllAnswered", "RepeatsAreIgnored"),
    Check(OUTBOX, "OnceAndInOrder", "NoCommandNumbers"),
    Check(OUTBOX, "NothingLost", "RemoveAtFetch"),
    Check(OUTBOX, "AllArrive", "PollIgnoresOutbox"),
    Check(STREAM, "NothingLost", "TrimBeforeWrite"),
    Check(STREAM, "NothingLost", "TrimAll"),
    Check(STREAM, "NothingLost", "TrimIgnoresIncarnation"),
    Check(TASK, "NothingLost", "NoMovingCheck"),
    Check(TASK, "NothingLost", "NoToken"),
    Check(TASK, "NothingLost", "OrdersLast"),
    Check(TASK_REMADE, "NothingLost", "AnyTurnTrims"),
    Check(TASK_REMADE, "NothingLost", "MoveBeforeOrders"),
    Check(TREE, "NothingLost", "LetGoDropsDeferred"),
    Check(ROLLBACK, "NothingLost", "WriteIgnoresRollback"),
    Check(ROLLBACK, "NothingLost", "StoredGoesBack"),
    Check(MESSAGE, "ReadsAreTrue", "NoRecordMeansNoRun"),
    Check(TASK, "ReadsAreTrue", "ReaderIgnoresOrders"),
    Check(STREAM, "ReadsAreTrue", "ReaderIgnoresMark"),
    Check(STREAM, "ReadsAreTrue", "ReaderIgnoresIncarnation"),
    Check(ROLLBACK, "ReadsAreTrue", "ReaderIgnoresRollback"),
    Check(TASK, "StartedOnce", "NoStub"),
    Check(TREE, "StartedOnce", "NoKeep"),
    Check(TREE, "StartedOnce", "UnorderedOutbox"),
    Check(TREE, "StartedOnce", "RestoreForgetsHeld"),
    Check(ROLLBACK, "StartedOnce", "LoadIgnoresRollback"),
    Check(TASK, "DeletedForGood", "NoTurnFence"),
    Check(TASK, "DeletedForGood", "FiledAtEnd"),
    Check(TASK, "DeletedForGood", "RestoreForgetsFiled"),
    Check(TASK, "DeletedForGood", "CommandIgnoresOrders"),
    Check(TASK_REMADE, "DeletedForGood", "OrdersByCount"),
    Check(TREE_ERASED, "DeletedForGood", "KeepIgnoresOrders"),
    Check(MESSAGE, "DeletedForGood", "ActorGoesFirst"),
)

# What docs/guarantees.md says is not promised. The protocol as it is must violate each.
LIMITS = (
    Check(actor("TwoSteps", 1), "StepsBeginOnce"),
    Check(actor("TwoSteps", 1), "NoLateStep"),
    Check(actor("TwoSteps", 1), "NoEffectAfterUnknown"),
)

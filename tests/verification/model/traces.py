"""Turns what MONITOR showed into one trace an actor, in the terms of spec/Trace.tla.

What was asked comes from a call's arguments, and what was done from the commands inside it.
Nothing here decides whether the two agree: that is left to the model.
"""

from collections import defaultdict

import msgpack

from perdure.testing.server import unpacked_call
from tests.verification.model.recording import PLACES

OWNERS_KINDS = ("start", "begun", "retry", "step", "end")
# A new actor's defaults, and that a run has reached a wait. The protocol depends on neither.
LEFT_OUT = ("state", "mark")


def text(word):
    return word.decode()


def groups(words):
    """Operations and effects are both a name, a count, and so many arguments."""
    while words:
        end = 2 + int(words[1])
        yield text(words[0]), words[2:end]
        words = words[end:]


class Actor:
    def __init__(self):
        self.events, self.fields, self.appended = [], {}, []
        self.evicted = self.claimed = None
        self._runs, self._places, self._leases, self._numbers = {}, {}, {None: 0}, []

    def fact(self, kind, run, head):
        key, name, _ = msgpack.unpackb(head)
        if name in PLACES:
            self._places[key] = PLACES[name]
        message = self._runs.setdefault(run, len(self._runs) + 1)
        return (text(kind), message, self._places.get(key.partition("/")[0], 0))

    def append(self, entry_id, kind, run, head):
        if text(kind) not in LEFT_OUT:
            self._numbers.append(int(entry_id.partition(b"-")[2]))
            self.appended.append(self.fact(kind, run, head))

    def lease(self, fence):
        return self._leases.setdefault(fence, len(self._leases))

    def take(self, *kinds):
        taken = [fact for fact in self.appended if fact[0] in kinds]
        self.appended = [fact for fact in self.appended if fact[0] not in kinds]
        return taken

    def add(self, op, appended=(), **fields):
        self.events.append({"op": op, "appended": list(appended), **fields})

    def deliveries(self, *kinds):
        for fact in self.take(*kinds):
            self.add(fact[0], [fact], m=fact[1], s=fact[2])

    def commit(self, worker, resent, fence, seen, count, *rest):
        end = 4 * int(count)
        entries = [self.fact(*rest[at : at + 3]) for at in range(0, end, 4)]
        effects = list(groups(rest[end:]))
        release = dict(effects).get("release")
        self.add(
            "commit",
            self.take(*OWNERS_KINDS),
            w=worker,
            resent=resent,
            lease=self.lease(text(fence)),
            seen=sum(number <= int(seen) for number in self._numbers),
            entries=[fact for fact in entries if fact[0] not in LEFT_OUT],
            phases=[
                "waiting" if name == "finish" else text(arguments[1])
                for name, arguments in effects
                if name in ("phase", "finish")
            ],
            release="no" if release is None else "again" if release[1] == b"1" else "idle",
        )

    def keys(self):
        places = {"rank": "line", "fence": "held", "ready": "orphan"}
        return {
            "ready": next((places[field] for field in places if field in self.fields), "none"),
            "seat": "seat" in self.fields,
            "fence": self.lease(self.fields.get("fence")),
            "active": "active" in self.fields,
        }


class Reader:
    def __init__(self):
        self.actors = defaultdict(Actor)
        self._calls = set()

    def echo(self, op, worker, address, number, name):
        fields = {"w": worker, "s": PLACES[name]} if op == "body" else {}
        self.actors[address].add(op, m=int(number), **fields)

    def call(self, words, commands):
        prefix, session, number = words[5], text(words[8]), words[9]
        resent = (session, number) in self._calls
        self._calls.add((session, number))
        before = {actor: (len(actor.events), actor.keys()) for actor in self.actors.values()}
        self._note_writes(prefix, commands)
        for name, arguments in groups(unpacked_call(words)[13:]):
            if name == "commit":
                self.actors[text(arguments[0])].commit(session, resent, *arguments[1:])
            for actor in self.actors.values():
                self._explain(actor, session, name, arguments)
        for address, actor in self.actors.items():
            count, keys = before.get(actor, (0, None))
            if actor.claimed:  # handed to a worker that had left an offer
                actor.add("claim", w=actor.claimed.split()[0])
                actor.claimed = None
            assert not actor.appended, f"No operation explains {actor.appended} in {address}"
            if len(actor.events) > count:
                actor.events[-1]["keys"] = actor.keys()
            else:
                assert actor.keys() == keys, f"No operation explains the keys of {address}"

    def _explain(self, actor, session, name, arguments):
        if name == "command":
            actor.deliveries("message", "signal")
        elif name == "poll":
            actor.deliveries("fired")
            if actor.claimed and actor.claimed.startswith(session):
                actor.add("claim", w=session)
                actor.claimed = None
        elif name == "evict" and actor.evicted == arguments[0]:
            actor.add("evict", actor.take("takeover"), w=text(actor.evicted))
            actor.evicted = None

    def _note_writes(self, prefix, commands):
        listed = None
        for name, key, *rest in (command for command in commands if len(command) > 1):
            family, _, address = text(key.removeprefix(prefix)).partition(":")
            if (name, family) == (b"XADD", "s"):
                self.actors[address].append(rest[0], rest[2], rest[4], rest[8])
            elif name == b"MSET":
                self._note_records(prefix + b"a:", [key, *rest])
            elif name == b"XPENDING":
                listed = rest[-1]
            elif name == b"XCLAIM" and rest[1] == b"orphans":
                for actor in self.actors.values():
                    if actor.fields.get("ready") == text(rest[3]):
                        actor.evicted = listed

    def _note_records(self, prefix, words):
        for key, record in zip(words[::2], words[1::2], strict=True):
            if key.startswith(prefix):
                actor, fields = self.actors[text(key.removeprefix(prefix))], msgpack.unpackb(record)
                if fields.get("fence") != actor.fields.get("fence"):
                    actor.claimed = fields.get("fence")
                actor.fields = fields


def traces(commands):
    """The events of each actor, by address."""
    calls = []
    for scripted, words in commands:
        if scripted:
            calls[-1][1].append(words)
        else:
            calls.append((words, []))
    reader = Reader()
    for words, inner in calls:
        if words[0] == b"ECHO":
            reader.echo(*text(words[1]).split())
        # Only the batch script reads the numbers of calls.
        elif any(command[0] == b"HGET" and command[1].endswith(b":calls") for command in inner):
            reader.call(words, inner)
    return {address: actor.events for address, actor in reader.actors.items()}

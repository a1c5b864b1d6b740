"""What Redis and the history store hold, read raw, so that no fault in perdure's reading hides."""

import re
from base64 import b64decode
from collections import Counter, defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import msgpack

from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.admin.records import unpack_record
from perdure_streams.vault import Vault, unwrap_key
from tests.verification.simulation.network import Network

MOST_PARTITIONS = 3
# A refusal's detail is plain text.
SEALED = (b"\x07", b"\x0b")
# What Redis may have only of work in progress, and of perdure's own actors.
HOT = re.compile(r"(s|z|t|x|d|k|i|ip|is|it):.*|quiet|orders|ordering|wanted|renewed")


class Record(NamedTuple):
    seq: int
    kind: str
    run: str
    time: int
    key: str
    name: str
    info: Any
    value: Any


def is_system(name):
    return "perdure." in name


class Stores:
    def __init__(self, ask, engine):
        self._ask, self._engine = ask, engine
        #: Every entry that was in Redis when a turn ended, as `entries` gives them.
        self.witnessed = defaultdict(dict)
        self.counts = Counter()

    @cached_property
    def _vault(self):
        [meta] = [key for key in self._ask("KEYS", "*") if key.endswith(b"{0}:meta")]
        key = unwrap_key(b64decode(self._ask("HGET", meta, "key")), Network.seal_key)
        return Vault(key, Sanitizer())

    def _keys(self, prefix=""):
        """Each key whose name has this prefix, after the rest of that name."""
        names = ((key.decode().partition("}:")[2], key) for key in sorted(self._ask("KEYS", "*")))
        return [(name.removeprefix(prefix), key) for name, key in names if name.startswith(prefix)]

    def _select(self, columns, table):
        if self._engine is None:
            return []
        with self._engine.connect() as connection:
            return connection.exec_driver_sql(f"SELECT {columns} FROM perdure_{table}").all()

    def _opened(self, table):
        return sorted(self._vault.open(data) for (data,) in self._select("data", table))

    def records(self, kind):
        return {name: unpack_record(self._ask("GET", key)) for name, key in self._keys(kind + ":")}

    def record(self, kind, name):
        """One of those, which is empty if there is none."""
        suffix = f"}}:{kind}:{name}".encode()
        keys = (b"sim:{%d%s" % (partition, suffix) for partition in range(MOST_PARTITIONS))
        return next((unpack_record(found) for key in keys if (found := self._ask("GET", key))), {})

    def letters(self):
        """The commands that are on their way to another partition."""
        keys = (b"sim:{%d}:outbox" % partition for partition in range(MOST_PARTITIONS))
        return [fields[-1] for key in keys for _, fields in self._ask("XRANGE", key, "-", "+")]

    def segments(self):
        return self._opened("segments")

    def snapshots(self):
        return set(map(tuple, self._select("incarnation, base", "snapshots")))

    def run_rows(self):
        """Each run's record, and for a task that of its actor."""
        return {
            run_id: (unpack_record(record), task and unpack_record(task))
            for run_id, record, _, _, _, task, *_ in self._opened("runs")
        }

    def moved(self):
        counts = Counter()
        for _, key in self._keys("moved"):
            flat = self._ask("HGETALL", key)
            counts.update(
                dict(zip(map(bytes.decode, flat[::2]), map(int, flat[1::2]), strict=True))
            )
        return counts

    def actors(self):
        rows = self.run_rows().values()
        cold = {run["actor"]: task | {"cold": task["top"]} for run, task in rows if task}
        return cold | self.records("a")

    def _hot_entries(self):
        actors, found = self.records("a"), defaultdict(dict)
        for address, key in self._keys("s:"):
            items = self._ask("XRANGE", key, "-", "+")
            found[address, actors[address]["inc"]].update((int(n[2:]), f) for n, f in items)
        for address, key in self._keys("x:"):
            items = (
                msgpack.unpackb(each, raw=True) for each in self._ask("ZRANGE", key, "0", "-1")
            )
            found[address, actors[address]["inc"]].update((int(n[2:]), f) for n, f in items)
        return found

    def witness(self):
        self.counts["turns ended"] += 1
        for stream, entries in self._hot_entries().items():
            if not is_system(stream[0]):
                self.witnessed[stream].update(entries)

    def tasks_given(self, word):
        """The witnessed streams of tasks that had this among their arguments."""
        tasks = {at: seen for at, seen in self.witnessed.items() if at[0].startswith("/")}
        return [at for at, seen in tasks.items() if word in repr(self._record(1, seen[1]))]

    def entries(self):
        """By address and incarnation, and then by number, the fields of each entry."""
        actors, found = self.actors(), self._hot_entries()
        for address, incarnation, _, _, _, packed, *_ in self.segments():
            if (actor := actors.get(address)) and actor["inc"] == incarnation:
                items = ((int(n[2:]), fields) for n, fields in msgpack.unpackb(packed, raw=True))
                found[address, incarnation].update(i for i in items if i[0] <= actor.get("cold", 0))
        return dict(found)

    def _record(self, seq, fields):
        kind, run, time, head, payload = fields[1::2]
        value = self._vault.open(payload) if payload[:1] in SEALED else None
        call, name, info = msgpack.unpackb(head)
        if kind == b"begun":
            info[1] = self._vault.show_arguments(info[1])
        return Record(seq, kind.decode(), run.decode(), int(time), call, name, info, value)

    def streams(self):
        return {
            address: [self._record(*entry) for entry in sorted(entries.items())]
            for (address, _), entries in self.entries().items()
        }

    def decrypted(self):
        """The text of every entry, snapshot and run, also in rows that nothing leads to."""

        def shown(payload):
            return repr(self._vault.open(payload) if payload[:1] in SEALED else payload)

        found = [
            (f"the stream {address}", repr(self._record(*entry)))
            for (address, _), entries in self._hot_entries().items()
            for entry in entries.items()
        ]
        found += ((f"the snapshot {at}", shown(self._ask("GET", k))) for at, k in self._keys("z:"))
        found += (("a snapshot's row", shown(row[0])) for row in self._select("data", "snapshots"))
        for address, _, _, _, _, packed, *_ in self.segments():
            items = msgpack.unpackb(packed, raw=True)
            found += ((f"a segment of {address}", repr(self._record(0, f))) for _, f in items)
        for run_id, _, failure, pinned, *_ in self._opened("runs"):
            found.append((f"the row of {run_id}", shown(failure) + shown(pinned)))
        return found

    def unmoved(self):
        """What Redis still has that should go, now that no work is left."""
        left = [name for name, _ in self._keys() if HOT.fullmatch(name)]
        left += (f"the run {run_id}" for run_id, r in self.records("r").items() if "cold" not in r)
        for address, actor in self.records("a").items():
            if address.startswith("/") or "deleting" in actor:
                left.append(f"the actor {address}")
        return [name for name in left if not is_system(name)]

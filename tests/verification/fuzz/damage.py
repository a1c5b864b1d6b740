"""Ways to damage a stored actor. Each takes a seeded generator and a `Stored`, which it changes."""

import pickle
from dataclasses import dataclass

import msgpack

from perdure_streams.codec.packing import pack
from perdure_streams.vault import Vault

CLEAR = b"\0"
ODDITIES = (None, True, -1, 2**63, 0.5, "", "x", b"", b"\0\xc1", [], [[]], [1, 2, 3], {}, {"a": 1})
BAD_PATCHES = (
    None,
    [],
    {"explode": {}},
    {"set": []},
    {"set": {1: 2}},
    {"set": {"pages": 7}},
    {"set": {"__class__": "os.system"}},
    {"truncate": {"pages": 10**9}},
    {"truncate": {"pages": -1}},
    {"remove": {"index": {"absent": None}}},
    {"update": {"pages": {10**9: "x"}}},
    {"extend": {"index": ["x"]}},
    {"extend": {"absent": []}},
)


@dataclass
class Stored:
    entries: dict  # by id, each a dict of its fields
    snapshot: bytes | None
    vault: Vault
    #: Source code that leaves a mark if it is run, and a module that does if it is imported.
    code: str
    module: str
    what: str = ""

    def pick(self, rng, test=lambda fields: True):
        """One entry. Each kind is as likely as any other, however many there are of it."""
        fitting = [(id_, fields) for id_, fields in self.entries.items() if test(fields)]
        kind = rng.choice(sorted({fields[b"k"] for _, fields in fitting}))
        id_, fields = rng.choice([item for item in fitting if item[1][b"k"] == kind])
        self.what = f"{kind.decode()} {id_.decode()}"
        return fields

    def __reduce__(self):
        return exec, (self.code,)


def flipped(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def garbled(rng, data, stored):
    """Bytes that no decoder may accept."""
    bombs = (b"\xdd\xff\xff\xff\xff", b"\x91" * 5000, pickle.dumps(stored))
    return rng.choice(
        (
            data[: rng.randrange(len(data))],
            data + rng.randbytes(3),
            b"\xc1" + rng.randbytes(20),
            rng.choice(bombs),
            CLEAR + rng.choice(bombs),
        )
    )


def reshaped(rng, value):
    """The value with one part of it, at any depth, replaced by something odd."""
    if isinstance(value, list | dict) and value and rng.random() < 0.75:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = reshaped(rng, value[key])
        return value
    return rng.choice(ODDITIES)


def has_patch(fields):
    info = msgpack.unpackb(fields[b"h"])[2]
    return fields[b"k"] == b"state" or (fields[b"k"] == b"end" and bool(info[0]))


def change_patch(rng, stored, change):
    fields = stored.pick(rng, has_patch)
    head = msgpack.unpackb(fields[b"h"])
    patch = head[2] if fields[b"k"] == b"state" else head[2][0]
    patch[2] = change(patch[2])
    fields[b"h"] = msgpack.packb(head)


# Damage that leaves what perdure could not have written.


def garbled_head(rng, stored):
    fields = stored.pick(rng)
    fields[b"h"] = garbled(rng, fields[b"h"], stored)


def garbled_payload(rng, stored):
    fields = stored.pick(rng, lambda fields: fields[b"p"])
    fields[b"p"] = garbled(rng, fields[b"p"], stored)


def flipped_seal(rng, stored):
    fields = stored.pick(rng, lambda fields: fields[b"p"][:1] not in (b"", CLEAR))
    fields[b"p"] = flipped(rng, fields[b"p"])


def garbled_field(rng, stored):
    stored.pick(rng)[rng.choice((b"k", b"r", b"t"))] = b"\xff" + rng.randbytes(4)


def unknown_kind(rng, stored):
    stored.pick(rng)[b"k"] += b"x"


def missing_field(rng, stored):
    fields = stored.pick(rng)
    del fields[rng.choice(sorted(fields))]


def missing_entry(rng, stored):
    gone = stored.pick(rng)
    stored.entries = {id_: fields for id_, fields in stored.entries.items() if fields is not gone}


def garbled_patch(rng, stored):
    change_patch(rng, stored, lambda payload: garbled(rng, payload, stored))


def impossible_patch(rng, stored):
    change_patch(rng, stored, lambda _: CLEAR + msgpack.packb(rng.choice(BAD_PATCHES)))


def garbled_snapshot(rng, stored):
    stored.snapshot = garbled(rng, stored.snapshot, stored)


def flipped_snapshot(rng, stored):
    stored.snapshot = flipped(rng, stored.snapshot)


def reshaped_snapshot(rng, stored):
    content = reshaped(rng, stored.vault.open(stored.snapshot))
    stored.snapshot, stored.what = CLEAR + pack(content), repr(content)[-100:]


def missing_snapshot(rng, stored):
    stored.snapshot = None


# Damage that may leave a record which is well formed, and says something else.


def flipped_bit(rng, stored):
    fields = stored.pick(rng)
    name = rng.choice([name for name, value in fields.items() if value])
    fields[name] = flipped(rng, fields[name])
    stored.what += f" {name.decode()}={fields[name][:80]}"


def reshaped_head(rng, stored):
    fields = stored.pick(rng)
    head = msgpack.unpackb(fields[b"h"])
    head[2] = reshaped(rng, head[2])
    fields[b"h"] = msgpack.packb(head)
    stored.what += f" {head!r:.100}"


def reshaped_payload(rng, stored):
    fields = stored.pick(rng, lambda fields: fields[b"p"])
    value = reshaped(rng, stored.vault.open(fields[b"p"]))
    fields[b"p"] = CLEAR + pack(value)
    stored.what += f" {value!r:.100}"


def start_without_a_number(rng, stored):
    """What a start record holds is sent back to the server, in a call shared with other actors."""
    fields = stored.pick(rng, lambda fields: fields[b"k"] == b"start")
    head = msgpack.unpackb(fields[b"h"])
    head[2][rng.randrange(2)] = rng.choice((None, [], {}))
    fields[b"h"] = msgpack.packb(head)


def swapped_kind(rng, stored):
    kind = stored.pick(rng)[b"k"]
    stored.pick(rng)[b"k"] = kind
    stored.what += f" to {kind.decode()}"


def failure_names_code(rng, stored):
    """The record of a step's exception is the one place where stored data names a class."""
    fields = stored.pick(
        rng,
        lambda fields: (
            fields[b"k"] == b"step" and b"KeyError" in stored.vault.open_packed(fields[b"p"])
        ),
    )
    module, name = rng.choice(
        (("builtins", "exec"), ("builtins", "eval"), (stored.module, "Error"), ("timeit", "timeit"))
    )
    swaps = {"builtins": module, "KeyError": name, "absent": stored.code}

    def renamed(value):
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(renamed, value)]
        return swaps.get(value, value)

    fields[b"p"] = CLEAR + msgpack.packb(renamed(stored.vault.open(fields[b"p"])))
    assert stored.code.encode() in fields[b"p"] and module.encode() in fields[b"p"]


MALFORMED = (
    garbled_head,
    garbled_payload,
    flipped_seal,
    garbled_field,
    unknown_kind,
    missing_field,
    missing_entry,
    garbled_patch,
    impossible_patch,
    garbled_snapshot,
    flipped_snapshot,
    reshaped_snapshot,
    missing_snapshot,
)
PLAUSIBLE = (
    flipped_bit,
    reshaped_head,
    reshaped_payload,
    swapped_kind,
    start_without_a_number,
    failure_names_code,
)

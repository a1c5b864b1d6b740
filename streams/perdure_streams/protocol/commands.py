"""Commands: everything that one party asks of a run, wherever that run lives.

A command is a flat tuple of an op, the run it is for, a reply address, and the op's
arguments. Clients and handlers post the same commands, and commands.lua carries them out.
"""

from collections.abc import Iterable, Sequence

import msgpack

from perdure_streams.protocol import constants

#: The script takes a number as text, since Lua would keep only 14 of its digits.
Word = str | bytes
Arg = Word | int
Command = tuple[Word, ...]

NO_REPLY = ""
_WHEN_BUSY = {"queue": "", "reject": constants.SEND_REJECT, "interrupt": constants.SEND_INTERRUPT}

# Whether a watch starts a finished run again. The first is never; constants.py explains the others.
AS_IT_IS, REVIVE = "", constants.REVIVE_ANY
REVIVE_SWEPT, REVIVE_AFRESH = constants.REVIVE_SWEPT, constants.REVIVE_AFRESH


def reply_address(incarnation: str, mail: int, key: str, run: str) -> str:
    """Where the answer to one call of one attempt at a run goes. Any other attempt ignores it."""
    return f"{constants.REPLY_TO_RUN}{incarnation} {mail} {key} {run}"


def is_reply_address(text: str) -> bool:
    return text.startswith(constants.REPLY_TO_RUN) and text.count(" ") >= 3


def reply_key(reply: str) -> str:
    """The key of the call that a reply address belongs to."""
    return reply.split(" ", 3)[2]


def reply_run(reply: str) -> str:
    """The id of the run that a reply address belongs to."""
    return reply.split(" ", 3)[3]


def send(
    run: str,
    reply: str,
    address: str,
    head: bytes,
    payload: bytes,
    name: str,
    digest: str,
    queue: str,
    *,
    existing: bool = False,
    staged: bool = False,
    watch: bool = False,
    when_busy: str = "queue",
    revive: str = AS_IT_IS,
    delay_ms: int = 0,
    fields: Iterable[str] = (),
) -> Command:
    """Queue a message. `fields` are more names and values for the run's record.

    If its entries are `staged`, staging.lua says what `head` and `payload` are.
    """
    flags = (constants.SEND_EXISTING if existing else "") + _WHEN_BUSY[when_busy]
    flags = constants.SEND_STAGED if staged else flags
    options = (flags + constants.SEND_WATCH if watch else flags, revive, str(delay_ms))
    return ("send", run, reply, address, head, payload, name, digest, queue, *options, *fields)


def with_elsewhere(send: Command, steps: Iterable[str]) -> Command:
    """Have a `send` tell its run which at-most-once steps an earlier attempt called above it."""
    return (*send, constants.SEND_ELSEWHERE, " ".join(steps))


def bundle(address: str, name: str, payload: bytes) -> Command:
    """Queue a message for a system actor, as one with the others that the server gets at once."""
    return ("bundle", address, NO_REPLY, name, payload)


def watch(run: str, reply: str, revive: str = AS_IT_IS) -> Command:
    return ("watch", run, reply, revive)


def signal(run: str, reply: str, name: str, payload: bytes, receipt: str = "") -> Command:
    """A client's signal with a `receipt` is delivered once, however often it is sent."""
    command = ("signal", run, reply, name, payload)
    return (*command, receipt) if receipt else command


def signal_receipt(mark: str, kept_until: int) -> str:
    """`mark` is of letters and digits, and `kept_until` is in seconds since the epoch."""
    return f"{mark}@{kept_until};"


def cancel(run: str, reply: str, force: bool) -> Command:
    return ("cancel", run, reply, "force" if force else "", "")


def resume(run: str, reply: str, on_divergence: str, fresh: bool) -> Command:
    return ("resume", run, reply, "fresh" if fresh else on_divergence)


def rewind(run: str, reply: str, head: bytes, mail: int) -> Command:
    """Resume a run with this `Resume` entry's head, unless it has had mail since the one given."""
    return ("rewind", run, reply, head, str(mail))


def move(run: str, reply: str, version: str) -> Command:
    """Pin a run to this version of the app, or to none."""
    return ("move", run, reply, version)


def top_up(run: str, reply: str, tokens: int, cost: int) -> Command:
    """Raise a run's own ceiling. The cost is in billionths."""
    return ("top_up", run, reply, str(tokens), str(cost))


def set_project(name: str, reply: str, settings: dict[str, str | float | None]) -> Command:
    given = {field: value for field, value in settings.items() if value is not None}
    return ("set_project", name, reply, msgpack.packb(given))


def top_up_project(name: str, reply: str, period: str, tokens: int, cost: int) -> Command:
    return ("top_up_project", name, reply, period, str(tokens), str(cost))


def forget_project(name: str, reply: str) -> Command:
    return ("forget_project", name, reply)


def await_project(name: str, reply: str, version: int, due: int) -> Command:
    """Have `reply` told once the project's record is past this version, or at this time."""
    return ("await_project", name, reply, str(version), str(due))


def stop_awaiting_project(name: str, reply: str) -> Command:
    return ("stop_awaiting_project", name, NO_REPLY, reply)


def delete_run(run: str, reply: str) -> Command:
    return ("erase", run, reply, "")


def delete_actor(address: str, reply: str) -> Command:
    return ("delete", address, reply)


def disown(run: str, child: str) -> Command:
    """Take a child off its parent's list."""
    return ("disown", run, NO_REPLY, child)


def ring_after(run: str, reminder: str) -> Command:
    """Have a reminder rung when the run has ended."""
    return ("ring_after", run, NO_REPLY, reminder)


def forewarn(run: str, amounts: Iterable[int]) -> Command:
    """Tell a ceiling's owner of usage that is still on its way up from a deep descendant."""
    return ("forewarn", run, NO_REPLY, *map(str, amounts))


def answer(reply: str, payload: bytes) -> Command:
    return ("reply", reply_run(reply), NO_REPLY, reply, constants.PHASE_DONE, payload)


def payload_of(command: Sequence[Arg]) -> bytes:
    """Empty if it has none."""
    payload = command[5] if command[0] == "send" else command[-1]
    return payload if type(payload) is bytes else b""


def oversized(encoded: bytes) -> Command:
    """What goes in place of a command that the server will not take: a refusal for who waits."""
    op, run, reply, *arguments = msgpack.unpackb(encoded, raw=True)
    return ("oversized", run, arguments[0] if op == b"reply" else reply)


def encode(command: Command) -> bytes:
    """The stored form of a command. Lua's msgpack has one type for text and bytes."""
    packed: bytes = msgpack.packb(command, use_bin_type=False)
    return packed

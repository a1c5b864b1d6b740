"""The Lua scripts, and the keys that every call of one declares."""

import hashlib
import re
from collections.abc import Callable, Sequence
from importlib.resources import files

import hiredis
import redis

from perdure_streams.protocol import constants, entries, limits
from perdure_streams.protocol.commands import Arg

_CONSTANTS = {
    **{name: value for name, value in (vars(constants) | vars(limits)).items() if name.isupper()},
    **{
        f"ENTRY_{each.kind.upper()}": each.kind
        for each in vars(entries).values()
        if isinstance(each, type) and hasattr(each, "kind")
    },
    "FORMAT": entries.FORMAT,
}
_CAPITALS = re.compile(r"\b[A-Z][A-Z_]+\b")
# For Lua: what a file declares at its top level, comments and strings, and the variables in code.
_LOCALS = re.compile(r"^local (?:function )?([\w, ]+)", re.MULTILINE)
_NAME = re.compile(r"\w+")
_NOT_CODE = re.compile(r"--.*|'[^'\n]*'")
_USED = re.compile(r"(?<![.\w])\w+")
_SHADOWING = "-- luacheck: push ignore 211 431\n{}-- luacheck: pop\n"


class Script:
    """A Lua script, and the digest by which a server that has cached it knows it."""

    def __init__(self, source: str) -> None:
        self.source = source.encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()

    def command(self, prefix: str, *, cached: bool = True) -> tuple[Arg, ...]:
        """The start of a call on the partition with this prefix; its arguments follow."""
        start = ("EVALSHA", self.sha) if cached else ("EVAL", self.source)
        return (*start, 2, prefix + "meta", prefix + "never")


def lua(names: str) -> str:
    """These files, joined, with the value of each shared constant in place of its name.

    Locals would not do, since each costs time at every call, and a function may have only 200.
    """
    folder = files(__package__) / "lua"
    source = "\n".join((folder / f"{name}.lua").read_text("utf-8") for name in names.split())
    return _CAPITALS.sub(lambda m: repr(_CONSTANTS[m[0]]) if m[0] in _CONSTANTS else m[0], source)


def _layered(layers: Sequence[str], direct: int) -> str:
    """Each layer sees the locals of those before it. base.lua says why there are layers.

    A Lua function can refer to only 60 locals from outside it, counting those of the functions in
    it. So the layers after the first `direct` ones are given copies, through the table `lenders`.
    """
    sources = [lua(names) for names in layers]
    defined = [set(_NAME.findall(" ".join(_LOCALS.findall(source)))) for source in sources]
    used = [set(_USED.findall(_NOT_CODE.sub("", source))) - {"next_layer"} for source in sources]
    joined = ""
    for at in reversed(range(len(sources))):
        source, rare = sources[at], used[max(at + 1, direct) :]
        if lent := sorted(defined[at] & set().union(*rare)):
            fields = "".join(f"{name} = {name},\n" for name in lent)
            source += f"\nlenders[{at + 1}] = function() return {{{fields}}} end"
        for lender in range(at if at >= direct else 0):
            if names := sorted(defined[lender] & used[at]):
                copies = "".join(f"local {name} = lent.{name}\n" for name in names)
                source = f"lent = lenders[{lender + 1}]()\n{_SHADOWING.format(copies)}{source}"
        joined = f"{source}\nnext_layer = function()\n{joined}\nend" if joined else source
    return f"local lenders, lent = {{}}\n{joined}"


_LAYERS = (
    "base records commit",
    "delivery runs commands users sending effects",
    "lines leases",
    "stream admission claims",
    "finalizers timers deadlocks outbox bundles",
    "shares caps",
    "control bookkeeping parking usage snapshots delete queries tags projects taking",
    "workers stats retention export positions",
    "values restoring moving resealing cold_retention",
    "reminders erasing staging versions",
)

BATCH = Script(f"{_layered(_LAYERS, direct=5)}\n{lua('main')}")
BEAT = Script(lua("beat"))
OPEN = Script(lua("open"))
PROBE = Script(lua("probe"))
REPLACE = Script(lua("replace"))

pack_command: Callable[[tuple[Arg, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]

# What a lost connection, a restart, a failover or a slot's migration can raise.
FAULTS = (redis.RedisError, OSError, TimeoutError)


def key_prefix(app: str, partition: int) -> str:
    """The braces are the hash tag. Only the first pair counts, so users' keys may hold others."""
    return f"{app}:{{{partition}}}:"

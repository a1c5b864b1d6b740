"""Addresses of actors, ids of runs, and the partition that each lives in.

An actor's address is `Type/key`, and a task's is `/` plus its id. What precedes the first `~` of
a run's id is its home, which alone picks the partition: a message's id starts with its actor's
address, and a child's with its parent's home.
"""

import hashlib
import os
from urllib.parse import unquote

from perdure_streams.errors import InvalidArguments, LimitExceeded
from perdure_streams.protocol.constants import TASK_PREFIX, USER_DIGITS
from perdure_streams.protocol.limits import KEY_BYTES


def check_key(what: str, key: object, limit: int = KEY_BYTES) -> str:
    """Refuse what cannot serve as a key, an id or a name."""
    if not isinstance(key, str) or not key:
        found = "empty" if key == "" else f"of type {type(key).__name__}"
        raise InvalidArguments(f"{what} is {found}. Pass a string that is not empty.")
    try:
        size = len(key.encode())
    except UnicodeEncodeError:
        raise InvalidArguments(
            f"{what} is not valid Unicode. Pass ascii(value), or another stable spelling."
        ) from None
    if size > limit:
        raise LimitExceeded(
            f"{what} is {size:,} bytes, over the limit of {limit:,}. Use a hash of it."
        )
    return str.__str__(key)


def actor_address(type_name: str, key: str) -> str:
    return f"{type_name}/{key.replace('%', '%25').replace('~', '%7E')}"


def task_address(run_id: str) -> str:
    return TASK_PREFIX + run_id


def split_address(address: str) -> tuple[str, str]:
    """The actor's type and key; for a task, no type and its id."""
    type_name, _, key = address.partition("/")
    return type_name, unquote(key) if type_name else key


def home(id_or_address: str) -> str:
    return id_or_address.partition("~")[0]


def home_of_address(address: str) -> str:
    return home(address.removeprefix(TASK_PREFIX))


def partition_of(run_id: str, partitions: int) -> int:
    """The same choice as `partition_of` in commands.lua."""
    if partitions == 1:
        return 0
    digest = hashlib.sha1(home(run_id).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest[:3]) % partitions


def user_of(project: str) -> str:
    """The same digest as `user_of` in users.lua."""
    return hashlib.sha1(project.encode(), usedforsecurity=False).hexdigest()[:USER_DIGITS]


def random_id() -> str:
    return os.urandom(12).hex()

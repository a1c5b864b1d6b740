"""The embedded server's data folder: private, hidden from git, and with a seal key of its own."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from perdure_streams.errors import ConfigError
from perdure_streams.vault import generate_seal_key

_GATE = "gate.lock"
HISTORY_FILE = "history.sqlite"
# What a restored backup or a fresh volume holds.
_EXPECTED = {"appendonlydir", "seal.key", ".gitignore", "lost+found", ".DS_Store"}
_EXPECTED |= {HISTORY_FILE + suffix for suffix in ("", "-wal", "-shm")}


def prepare(folder: Path) -> None:
    """Make the folder, or take over one that has nothing of anybody else's."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    foreign = {path.name for path in folder.iterdir()} - _EXPECTED
    # The gate is the first file to be made, so it is looked for last.
    if foreign and not (folder / _GATE).exists():
        raise ConfigError(
            f"{folder} holds files that are not perdure's, such as {min(foreign)!r}. "
            "Set PERDURE_DATA to a new or empty folder."
        )
    folder.chmod(0o700)
    os.close(open_private(folder / _GATE))
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as ignore:
        ignore.write("*\n")


def stored_key(folder: Path, known: str) -> str:
    """The folder's seal key. If it has none, it gets the `known` one, or else a new one."""
    path = folder / "seal.key"
    if not path.exists():
        # Data sealed with a key that a power cut then took would be lost for good.
        with replacing(path) as file:
            file.write(f"{known or generate_seal_key()}\n".encode())
    return path.read_text().strip()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a private file that appears whole or not at all, and is on disk when the block ends."""
    draft = path.with_name(f"{path.name}.new")
    try:
        with open(open_private(draft), "wb") as file:
            file.truncate()
            yield file
            file.flush()
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    entries = os.open(path.parent, os.O_RDONLY)
    os.fsync(entries)
    os.close(entries)


def truncate(path: Path, size: int) -> None:
    with path.open("r+b") as file:
        file.truncate(size)
        os.fsync(file)


def open_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


@contextmanager
def gate(folder: Path) -> Iterator[None]:
    """Lets one thread of one process through at a time."""
    with open(open_private(folder / _GATE)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not release it if a child had been forked meanwhile.
            fcntl.flock(lock, fcntl.LOCK_UN)


def is_locked(path: Path) -> bool:
    with open(open_private(path)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(lock, fcntl.LOCK_UN)
        return False

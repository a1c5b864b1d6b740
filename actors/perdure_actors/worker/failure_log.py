"""Logging a failed run as one error with its traceback, which is what error trackers look for."""

import logging
from functools import lru_cache

from perdure_actors.model.hooks import RunInfo
from perdure_streams.codec.exceptions import failure_line, load_exception
from perdure_streams.protocol.entries import End
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.vault import Vault

log = logging.getLogger("perdure")

#: Of an exception's causes and a group's members, no more than this many are copied.
MOST_EXCEPTIONS = 32


def log_failure(vault: Vault, end: End, run: RunInfo | None) -> None:
    if not log.isEnabledFor(logging.ERROR):
        return
    stored, name = vault.open(end.payload), run.name if run else "a handler"
    error = run.error if run and run.error is not None else load_exception(stored)
    log.error(
        "The run %r of %s failed: %r",
        end.run,
        name,
        vault.sanitizer.text(failure_line(stored)),
        exc_info=masked(error, vault.sanitizer),
        extra={"run_id": end.run, "run_name": name},
    )


def masked(error: BaseException, sanitizer: Sanitizer) -> BaseException:
    """A stand-in with the class's name and the same frames, whose texts hold no secret."""
    return _masked(error, sanitizer, set())


def _masked(error: BaseException, sanitizer: Sanitizer, seen: set[int]) -> BaseException:
    seen.add(id(error))

    def is_new(other: BaseException) -> bool:
        return id(other) not in seen and len(seen) < MOST_EXCEPTIONS

    is_group = isinstance(error, BaseExceptionGroup)
    try:
        text = sanitizer.text(error.message if is_group else str(error))  # type: ignore[attr-defined]
    except Exception:
        text = "<unprintable>"
    members = getattr(error, "exceptions", ()) if is_group else ()
    parts = [_masked(member, sanitizer, seen) for member in members if is_new(member)]
    kind = _stand_in(type(error).__module__, type(error).__qualname__, bool(parts))
    copy = kind(text, parts) if parts else kind(text)
    for note in getattr(error, "__notes__", ()):
        copy.add_note(sanitizer.text(str(note)))
    if (cause := error.__cause__) is not None and is_new(cause):
        copy.__cause__ = _masked(cause, sanitizer, seen)
    elif (handled := error.__context__) and not error.__suppress_context__ and is_new(handled):
        copy.__context__ = _masked(handled, sanitizer, seen)
    return copy.with_traceback(error.__traceback__)


@lru_cache(maxsize=256)
def _stand_in(module: str, name: str, is_group: bool) -> type[Exception]:
    base = ExceptionGroup if is_group else Exception
    return type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})

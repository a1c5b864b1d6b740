"""A test means a step by the step itself or by its name. An adapter's steps have only names."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

from perdure_actors.api.steps import Step, declared_steps
from perdure_streams.errors import ConfigError

AnyStep = Step[..., Any]
StepOrName = AnyStep | str

_CLOSE = 0.8


def means(wanted: StepOrName, step: AnyStep) -> bool:
    return step is wanted or step.name == wanted


def name_of(wanted: StepOrName) -> str:
    return wanted if isinstance(wanted, str) else wanted.name


def require_step(wanted: object, method: str) -> None:
    if not (isinstance(wanted, Step) or (isinstance(wanted, str) and wanted)):
        raise ConfigError(
            f"{method}() got {wanted!r}. Give it a function marked @step, or a step's name."
        )


def misspelt(names: Collection[str], ran: Collection[str]) -> Iterator[str]:
    """An adapter declares a step at its first call, so an unknown name need not be a mistake."""
    families = {name.partition(".")[0] for name in declared_steps if "." in name}
    for name in sorted(set(names) - declared_steps):
        family, _, last = name.rpartition(".")
        is_stray = name.partition(".")[0] not in families
        others = {
            other.rpartition(".")[2]: other
            for other in ran
            if other not in names and (is_stray or other.rpartition(".")[0] == family)
        }
        if close := get_close_matches(last, others, 1, _CLOSE):
            yield f"No step is named {name}. Did you mean {others[close[0]]}, which ran?"
        elif not family:
            yield f"No step is named {name}."

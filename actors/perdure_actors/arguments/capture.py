"""The plain form, for the transcript, of arguments that need not be data. Nothing here fails."""

from collections.abc import Callable, Mapping
from typing import Any

from perdure_actors.arguments.transcript import TOO_LARGE
from perdure_streams.codec.expansion import check_expansion
from perdure_streams.codec.ext_types import Omitted
from perdure_streams.codec.flatten import NotData, TypedFlattener
from perdure_streams.errors import LimitExceeded

NOT_RECORDED = Omitted("not recorded")


class _Lenient(TypedFlattener):
    """Leaves a placeholder for each object that is not data, and keeps what is around it."""

    def flatten(self, value: Any) -> Any:
        try:
            return super().flatten(value)
        except NotData:
            return _not_data(value)


_LENIENT = _Lenient(lean=False)


def captured(value: Any, dump: Callable[[Any], Any] | None = None) -> Any:
    """`dump` gives the exact form, if the value has one."""
    try:
        check_expansion(value, "")
        try:
            return (dump or _LENIENT.flatten)(value)
        except Exception:
            return _LENIENT.flatten(value)
    except (LimitExceeded, RecursionError):
        return TOO_LARGE
    except Exception:
        return _not_data(value)


def captured_from(
    describe: Callable[..., Mapping[str, Any]], args: Any, kwargs: Any
) -> dict[str, Any]:
    """For a step that has a function of its own to say what it was asked."""
    try:
        return {str(name): captured(value) for name, value in describe(*args, **kwargs).items()}
    except Exception as error:
        return {"*": Omitted(f"its transcript= raised {type(error).__qualname__}")}


def _not_data(value: object) -> Omitted:
    return Omitted(f"{type(value).__qualname__}, which is not data")

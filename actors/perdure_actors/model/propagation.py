"""Context variables whose values go from a caller to its run, inside the message."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from perdure_streams.codec.codec import codec_for
from perdure_streams.codec.described import is_described
from perdure_streams.errors import ConfigError, Unstorable
from perdure_streams.vault import Vault

#: The option of a message that holds them, sealed.
OPTION = "context"
MOST_BYTES = 64 * 1024
_UNSET = object()


class Propagation:
    """An app's `propagate=`. The values are stored under the variables' names."""

    def __init__(self, variables: Sequence[ContextVar[Any]] = ()) -> None:
        if not isinstance(variables, list | tuple) or not all(
            isinstance(variable, ContextVar) for variable in variables
        ):
            raise ConfigError(f"propagate is {variables!r}. Give a list of ContextVar objects.")
        self.variables = {variable.name: variable for variable in variables}
        if len(self.variables) != len(set(variables)):
            raise ConfigError("Two variables in propagate have one name. Give each its own.")

    def capture(self, options: dict[str, Any], vault: Vault) -> None:
        """Add the values that are set now to a message's options."""
        values = {
            name: codec_for(Any).dump(value, f"the context variable {name}")
            for name, variable in self.variables.items()
            if (value := variable.get(_UNSET)) is not _UNSET
        }
        for name, plain in values.items():
            if is_described(plain):  # every worker restores these, whatever it has imported
                raise Unstorable(
                    f"Cannot store the context variable {name}: it holds an object. Set it to "
                    "strings, numbers, lists or dicts."
                )
        if values:
            options[OPTION] = vault.seal(values, "The context to propagate", MOST_BYTES)

    def restore(self, options: dict[str, Any], vault: Vault) -> None:
        """Set them in the current context. One that the app no longer lists is left out."""
        for name, value in vault.open(options[OPTION]).items():
            if name in self.variables:
                self.variables[name].set(value)

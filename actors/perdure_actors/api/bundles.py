"""For a system actor that gets thousands of small messages a second.

A turn costs far more than such a message's work. So the server joins the messages that it gets at
once into a bundle, and the actor handles a bundle in one turn, with one change of state.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from perdure_actors.api.actor import Actor, Handler, actor_type, handler
from perdure_actors.arguments.callables import require_plain
from perdure_actors.model.context import handler_context
from perdure_actors.model.definitions import Target
from perdure_streams.errors import ConfigError, InvalidArguments
from perdure_streams.protocol import commands
from perdure_streams.protocol.constants import CARRIED_BUNDLE
from perdure_streams.vault import Vault

P = ParamSpec("P")

MESSAGE_BYTES = 64 * 1024

#: By the function of each `@bundled` handler: its method, and how many arguments that may get.
_METHODS: dict[Callable[..., Any], tuple[Callable[..., None], range]] = {}


class Bundling(Actor):
    """The base of a system actor that has `@bundled` handlers.

    The messages that reach the server at once take one turn. That turn calls their methods in
    order, and then awaits `after_bundle`.
    """

    async def after_bundle(self) -> None:
        """Do what needs doing only once for all the messages of a bundle."""

    @handler
    async def bundle(self, call: Any) -> None:
        info = handler_context("A bundle").info
        handlers = actor_type(type(self)).handlers
        others = (info.vault.open(each)["call"] for each in info.options[CARRIED_BUNDLE])
        for name, *args in (call, *others):
            _METHODS[handlers[name].fn][0](self, *args)
        await self.after_bundle()


def bundled(method: Callable[Concatenate[Any, P], None]) -> Handler[P, None]:
    """Make a plain def a handler whose messages from holds and from steps' attempts are bundled.

    A message that is sent in any other way is a bundle of one. Bundled messages keep their order
    among themselves, but an ordinary one may pass them. Their arguments are plain data of up to
    64 KiB, and are not validated. A method that raises fails its whole bundle, whose messages are
    then lost. So deploy a new method to every worker before any worker calls it.
    """
    require_plain(method, "A @bundled handler")

    @wraps(method)
    async def alone(self: Bundling, /, *args: P.args, **kwargs: P.kwargs) -> None:
        method(self, *args, **kwargs)
        await self.after_bundle()

    _, *parameters = inspect.signature(method).parameters.values()
    required = sum(each.default is each.empty for each in parameters)
    _METHODS[alone] = method, range(required, len(parameters) + 1)
    return Handler(alone)


def bundle_command(vault: Vault, target: Target, args: Sequence[Any]) -> commands.Command | None:
    """None unless the target is a `@bundled` handler."""
    definition = target.definition
    if (found := _METHODS.get(definition.fn)) is None:
        return None
    kind, (method, counts) = definition.actor, found
    assert kind is not None and target.address is not None
    if kind.registry is not None or (bundle := kind.handlers.get("bundle")) is None:
        raise ConfigError(
            f"{definition.name} is @bundled. Make its class a @system_actor, derived from Bundling."
        )
    if len(args) not in counts:  # it would fail the other messages of its bundle too
        raise InvalidArguments(f"{definition.name} cannot take {len(args)} arguments.")
    payload = vault.seal({"call": [method.__name__, *args]}, "A bundled message", MESSAGE_BYTES)
    return commands.bundle(target.address, bundle.name, payload)

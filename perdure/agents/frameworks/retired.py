"""Tools that a run has called, and that a deploy has since renamed or removed.

On replay the model's recorded response still calls the old name. A framework would answer that
there is no such tool, and the model would then do the same thing again under the new name.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from perdure.agents.frameworks.calls import recorded, step_name
from perdure_actors.primitives import handler_context
from perdure_streams.codec import flatten


@dataclass
class Retired:
    """Stands in for such a tool, for the calls of one response."""

    name: str
    step: str
    #: The identities of the calls whose records are to be used, by the ids that the model gave.
    kept: dict[str, object] = field(default_factory=dict)

    async def was_called(self, call_id: str, identity: object) -> bool:
        """False for a name that the model made up. Otherwise the run parks until it is told."""
        problem = (
            f"This run has called the tool {self.name}, which its agent no longer has. Restore the "
            'tool under that name, or resume with on_divergence="keep" to accept the record or '
            '"rerun" to tell the model that the tool is gone. It may then repeat the effect with '
            "another tool, even if this one was at_most_once."
        )
        plain = flatten(identity, f"the call of {self.name}")
        choice = await handler_context("An agent").left_out(step_name(self.step), plain, problem)
        if choice == "keep":
            self.kept[call_id] = identity
        return choice is not None

    async def answer(self, call_id: str, load: Callable[[Any], Any]) -> Any:
        if call_id not in self.kept:
            return f"The tool {self.name} no longer exists."
        # If the record says only that the call began, its outcome is unknown.
        identity = self.kept[call_id]
        return load(await recorded(self.step, identity, self._gone, {"at_most_once": True}))

    async def _gone(self) -> NoReturn:
        raise LookupError(f"The tool {self.name} no longer exists.")

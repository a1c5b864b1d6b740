"""Lets a run have models and toolsets that its agent was not constructed with.

pydantic-ai refuses them for engines whose steps run in another process. A step here runs in its
handler's process, and can be given any object.
"""

import asyncio
import copy
import itertools
from typing import Any
from weakref import WeakValueDictionary

import wrapt
from pydantic_ai import Agent, RunContext, UserError
from pydantic_ai import durable_exec as durable
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec._toolset import DurableToolsetBase
from pydantic_ai.durable_exec._utils import DurableModel
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    DynamicToolset,
    ExternalToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_ai.toolsets.function import FunctionToolsetTool

from perdure.integrations.common.calls import in_step
from perdure.integrations.common.lending import shared
from perdure.integrations.common.tool_calls import context
from perdure_actors.lowlevel import in_handler

_Toolset = AbstractToolset[Any]
_MOST_NAMED = 64


class InProcessCapability(durable.BaseDurabilityCapability[AgentDepsT]):
    """Takes the place of the base class's registers of models and toolsets."""

    _met: WeakValueDictionary[str, Model]
    #: The models that steps have made from names, and the event loop that their clients belong to.
    _named: tuple[object, dict[str, Model]] = (None, {})
    _last_bound: tuple[object, object, Any] = (None, None, None)

    def _bind_models(self, agent: Any) -> None:
        self._met, self._named = WeakValueDictionary(), (None, {})
        if agent.model is None:
            self._default_model_id, self._models_by_id = None, dict(self._extra_models)
        else:
            super()._bind_models(agent)

    def _find_model_id(self, model: Model) -> str | None:
        is_known, model_id = self._registered_model_id(model)
        if is_known:
            return model_id
        if _has_durable_layer(model):
            return super()._find_model_id(model)
        self._met[_key(model)] = model
        return _key(model)

    def _registered_model_id(self, model: Model) -> tuple[bool, str | None]:
        if self._met.get(_key(model)) is model:
            return True, _key(model)
        return super()._registered_model_id(model)

    async def _resolve_model_for_request(self, model_id: str | None, run_context: Any) -> Model:
        if (model := self._met.get(model_id or "")) is not None:
            return model
        is_name = model_id not in self._registered_models
        if not model_id or not is_name or in_handler() or not _resolves_alone(self, run_context):
            return await super()._resolve_model_for_request(model_id, run_context)
        # pydantic-ai would make a client, and so a connection, for each request.
        loop, named = self._named
        if loop is not asyncio.get_running_loop() or len(named) > _MOST_NAMED:
            _, named = self._named = asyncio.get_running_loop(), {}
        if (model := named.get(model_id)) is None:
            model = await super()._resolve_model_for_request(model_id, run_context)
            named[model_id] = self._met[_key(model)] = model
        return model

    def _bind_model_operations(self, backend: Any, *, model_id: str | None, model_name: str) -> Any:
        """pydantic-ai asks for them anew at each request."""
        owner, key, operations = self._last_bound
        if owner is not self or key != (model_id, model_name):
            bind = super()._bind_model_operations
            operations = bind(backend, model_id=model_id, model_name=model_name)
            self._last_bound = self, (model_id, model_name), operations
        return operations

    def _wrap_and_register_leaf(self, ts: _Toolset) -> _Toolset:
        if ts._explicit_id is None:
            if not _is_mcp(ts):
                return ts  # each run wraps it
            ids = (f"{self.name}-mcp-{number}" for number in itertools.count(1))
            ts.id = next(id for id in ids if id not in self._toolsets_by_id)  # type: ignore[misc]
        return super()._wrap_and_register_leaf(ts)

    def get_wrapper_toolset(self, toolset: _Toolset) -> _Toolset | None:
        numbers = itertools.count(1)

        def as_steps(leaf: _Toolset) -> _Toolset:
            known = self._toolsets_by_id.get(leaf._explicit_id or "")
            if known is not None and known.wrapped is leaf:
                return known
            if not self.in_durable_context:
                return leaf
            if leaf._explicit_id is None and not isinstance(leaf, FunctionToolset):
                leaf = _with_id(leaf, f"toolset-{next(numbers)}")
            return self._wrap_leaf_toolset(leaf) or self._as_steps_if_users(leaf)

        return toolset.visit_and_replace(as_steps)

    def with_added_as_steps(self, toolset: _Toolset) -> _Toolset:
        """For the leaves that other capabilities have put around those that this one was shown."""
        numbers = itertools.count(1)

        def as_steps(leaf: _Toolset) -> _Toolset:
            if not isinstance(leaf, DynamicToolset) and not _is_mcp(leaf):
                return self._as_steps_if_users(leaf)
            if leaf._explicit_id is None:
                leaf = _with_id(leaf, f"added-{next(numbers)}")
            return self._wrap_leaf_toolset(leaf) or leaf

        # A visit rebuilds each wrapper, which one with a constructor of its own may not bear.
        if context().rules_version == 1 or all(map(_is_part_of_loop, _bare_leaves(toolset))):
            return toolset
        return toolset.visit_and_replace(as_steps)

    def _as_steps_if_users(self, leaf: _Toolset) -> _Toolset:
        if _is_part_of_loop(leaf) or context().rules_version == 1:
            return leaf
        is_plain = type(leaf) is FunctionToolset
        return self._build_function_toolset(leaf if is_plain else _Watched(leaf))  # type: ignore[arg-type]

    def _runs_outside_durable_unit(self, tool: ToolsetTool[Any] | None, tool_name: str) -> bool:
        if tool is not None and not isinstance(tool, FunctionToolsetTool):
            return self._durable_opts_out(tool)  # a toolset's `call_tool` is always async
        return super()._runs_outside_durable_unit(tool, tool_name)


def _resolves_alone(own: AbstractCapability[Any], ctx: RunContext[Any]) -> bool:
    """Whether no other capability has a say in what a name means, which may depend on `deps`."""
    found: list[AbstractCapability[Any]] = []
    if ctx.root_capability is not None:
        ctx.root_capability.apply(found.append)
    return not any(each.has_resolve_model_id for each in found if each is not own)


def _assembled(get: Any, agent: Any, args: Any, kwargs: Any) -> Any:
    """No capability is sure to see a run's whole toolset, wherever it stands in their order."""
    toolset, root = get(*args, **kwargs), kwargs.get("run_capability")
    if root is None or not in_handler() or (found := InProcessCapability._find_in(root)) is None:
        return toolset
    return found.with_added_as_steps(toolset)


wrapt.wrap_function_wrapper(Agent, "_get_toolset", _assembled)


def _bare_leaves(toolset: _Toolset) -> list[_Toolset]:
    if isinstance(toolset, DurableToolsetBase):
        return []
    if isinstance(toolset, WrapperToolset):
        return _bare_leaves(toolset.wrapped)
    if isinstance(toolset, CombinedToolset):
        return [leaf for part in toolset.toolsets for leaf in _bare_leaves(part)]
    return [toolset]


def _is_part_of_loop(leaf: _Toolset) -> bool:
    """pydantic-ai's own tools are, such as those for output."""
    if isinstance(leaf, DynamicToolset) or _is_mcp(leaf):
        return False
    is_plain = type(leaf) is FunctionToolset
    code = [tool.function for tool in leaf.tools.values()] if is_plain else [type(leaf)]  # type: ignore[attr-defined]
    is_own = all(getattr(each, "__module__", "").startswith("pydantic_ai.") for each in code)
    return is_own or isinstance(leaf, ExternalToolset)


class _Watched(WrapperToolset[Any]):
    """A toolset of the user's own class, which may keep state that replay would lack."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        with shared(self.wrapped if in_step() else None, f"its {type(self.wrapped).__name__}"):
            return await super().call_tool(name, tool_args, ctx, tool)


def _with_id(leaf: _Toolset, id: str) -> _Toolset:
    """The id names the step that lists its tools."""
    if _is_mcp(leaf):
        raise UserError("An MCP toolset that is given to one run needs an id, to name its steps.")
    if isinstance(leaf, DynamicToolset):
        leaf = copy.copy(leaf)
        leaf._id = id
    return leaf


def _is_mcp(toolset: _Toolset) -> bool:
    """By name, as the class needs a package that may not be installed."""
    return any(kind.__name__ == "MCPToolset" for kind in type(toolset).__mro__)


def _key(model: Model) -> str:
    return f"instance-{id(model)}"


def _has_durable_layer(model: Model) -> bool:
    return isinstance(model, DurableModel) or (
        isinstance(model, WrapperModel) and _has_durable_layer(model.wrapped)
    )

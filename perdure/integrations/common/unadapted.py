"""Refuses a framework's run, or an httpx request, that starts in a handler without its adapter.

Its model requests and tools would be handler code, and run again on every replay. The user may
never import the adapter, so this module imports no framework and waits until the user does.
"""

import logging
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import wrapt

from perdure.integrations.common.openai_tracing import send_traces_once
from perdure_actors.lowlevel import handler_context, in_handler
from perdure_actors.public import NotDurable

#: The ids of the OpenAI agents whose calls the DurableRunner around this code records.
recorded_agents: ContextVar[dict[int, Any] | None] = ContextVar("perdure.agents", default=None)
#: The `record_http` block around this code, in which an agent needs no adapter.
http_recording: ContextVar[Any] = ContextVar("perdure.http", default=None)


@cache
def refuse_unadapted_runs() -> None:
    wrapt.register_post_import_hook(_guard_pydantic_ai, "pydantic_ai")
    wrapt.register_post_import_hook(_guard_openai_agents, "agents.run")
    wrapt.register_post_import_hook(_guard_langgraph, "langgraph.pregel.main")
    wrapt.register_post_import_hook(send_traces_once, "agents.tracing")
    for name in ("httpx", "httpx2"):
        wrapt.register_post_import_hook(_guard_httpx, name)
    for name in ("openai", "anthropic", "groq"):
        wrapt.register_post_import_hook(_let_refusals_through, f"{name}._base_client")


def _guard_httpx(module: Any) -> None:
    """A connection that is already open fails in ways that a client takes for the network's."""

    def guarded(send: Any, transport: Any, args: Any, kwargs: Any) -> Any:
        if _is_guarded():
            message = (
                "A handler made an HTTP request, which would be sent again on every replay. Make "
                "it inside `with record_http():`, or in a function marked @step."
            )
            logging.getLogger("perdure").warning(message)  # the client may catch the error
            raise NotDurable(message)
        return send(*args, **kwargs)

    if hasattr(module, "AsyncHTTPTransport"):
        wrapt.wrap_function_wrapper(module.AsyncHTTPTransport, "handle_async_request", guarded)


def _let_refusals_through(module: Any) -> None:
    """Some of these clients turn any error into a connection error of their own."""

    async def unwrapped(requesting: Awaitable[Any]) -> Any:
        try:
            return await requesting
        except Exception as error:
            if isinstance(error.__cause__, NotDurable) and hasattr(error, "request"):
                raise error.__cause__ from None
            raise

    def request(make: Any, client: Any, args: Any, kwargs: Any) -> Any:
        is_guarded = _is_guarded() and http_recording.get() is None
        return unwrapped(make(*args, **kwargs)) if is_guarded else make(*args, **kwargs)

    if hasattr(getattr(module, "AsyncAPIClient", None), "request"):
        wrapt.wrap_function_wrapper(module.AsyncAPIClient, "request", request)


def _is_guarded() -> bool:
    return in_handler() and handler_context("A request").rules_version > 1


def _guard_pydantic_ai(module: Any) -> None:
    def is_adapted(node: Any, ctx: Any) -> bool:
        adapter = sys.modules.get("perdure.integrations.pydantic_ai.capability")
        return (
            adapter is not None
            and adapter.Durability._find_in(ctx.deps.root_capability) is not None
        )

    if not hasattr(module, "UserPromptNode"):
        return  # a version that the adapter refuses, which must still import
    fix = (
        "Give the agent a name and capabilities=[Durability()], or run it inside "
        "`with durable_agents():`, both from perdure.pydantic_ai"
    )
    # Every run begins with this node, which also knows the capabilities given to just that run.
    _guard(module.UserPromptNode, "run", is_adapted, fix)


def _guard_openai_agents(module: Any) -> None:
    def is_adapted(runner: Any, starting_agent: Any, *args: Any, **kwargs: Any) -> bool:
        return id(starting_agent) in (recorded_agents.get() or ())

    if not hasattr(module, "DEFAULT_AGENT_RUNNER"):
        return  # the user's own package of that name
    fix = "Call DurableRunner().run, from perdure.openai_agents, in place of the Runner"
    _guard(module.AgentRunner, "run", is_adapted, fix)
    fix = "Call DurableRunner().run_streamed, from perdure.openai_agents, in place of the Runner"
    _guard(module.AgentRunner, "run_streamed", is_adapted, fix)


def _guard_langgraph(module: Any) -> None:
    def is_adapted(graph: Any, input: Any = None, config: Any = None, **kwargs: Any) -> bool:
        adapter = sys.modules.get("perdure.integrations.langgraph.graph")
        return adapter is not None and adapter.is_adapted(graph, config)

    fix = "Await ainvoke or astream on durable(graph, name), from perdure.langgraph"
    _guard(module.Pregel, "astream", is_adapted, fix)
    _guard(module.Pregel, "stream", lambda *args, **kwargs: False, fix)


def _guard(owner: type, method: str, is_adapted: Callable[..., bool], fix: str) -> None:
    def guarded(start: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if (
            _is_guarded()
            and http_recording.get() is None
            and not is_adapted(instance, *args, **kwargs)
        ):
            raise NotDurable(
                "A handler ran an agent without perdure's adapter, so its model and tools would "
                f"run again on every replay. {fix}. Or run the agent inside a @step, or, if its "
                "tools are steps of your own, inside `with record_http():`."
            )
        return start(*args, **kwargs)

    wrapt.wrap_function_wrapper(owner, method, guarded)

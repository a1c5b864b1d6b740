"""A chat model that a graph's handler code asks, such as a router or an entrypoint, as a step."""

from typing import Any

import wrapt
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, convert_to_messages
from langgraph._internal._config import ensure_config

from perdure.integrations.common.unadapted import http_recording
from perdure.integrations.langgraph.scope import CONF, INVOCATION, VISIT, Visit, next_place
from perdure.integrations.langgraph.steps import Work, run_step
from perdure.integrations.langgraph.transcripts import request_of
from perdure.integrations.langgraph.values import outline
from perdure_actors.lowlevel import in_handler


def install() -> None:
    wrapt.wrap_function_wrapper(BaseChatModel, "ainvoke", _ainvoke)


def _as_message(value: Any) -> Any:
    if isinstance(value, dict):
        return convert_to_messages([{"type": "ai"} | value])[0]
    return AIMessage(value) if isinstance(value, str) else value


def _ainvoke(plain: Any, model: BaseChatModel, args: Any, kwargs: Any) -> Any:
    if not in_handler() or http_recording.get() is not None:
        return plain(*args, **kwargs)

    async def ask(input: Any, config: Any = None, **options: Any) -> Any:
        whole = ensure_config(config)
        if (invocation := whole[CONF].get(INVOCATION)) is None:
            return await plain(*args, **kwargs)
        # A router's config has no visit, or that of the node which runs its graph.
        caller = whole[CONF].get(VISIT)
        within = caller if caller is not None and caller.invocation is invocation else invocation
        messages, settings = model._convert_input(input).to_messages(), invocation.settings
        place = next_place(within, ["llm", outline(messages)])
        work = Work(
            lambda state, config: plain(input, config, **options),
            None,
            {"at": place},
            settings.node_step if settings.model_step is None else settings.model_step,
            {"messages": messages},
            _as_message,
            streams=False,
            asked=lambda: request_of(model.get_name(), messages, options),
        )
        return await run_step(Visit(invocation, f"{invocation.prefix}.llm", place), work, whole)

    return ask(*args, **kwargs)

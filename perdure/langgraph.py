"""Durable LangGraph graphs. It needs perdure's extra `langgraph`."""

from perdure.integrations.common.calls import StepOptions
from perdure.integrations.langgraph.chat import run_turn
from perdure.integrations.langgraph.graph import durable
from perdure.integrations.langgraph.nodes import as_step, not_a_step
from perdure.integrations.langgraph.scope import Question

__all__ = ["Question", "StepOptions", "as_step", "durable", "not_a_step", "run_turn"]

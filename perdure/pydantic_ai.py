"""Durable pydantic-ai agents. It needs perdure's extra `pydantic-ai`."""

from perdure.integrations.common.calls import StepOptions
from perdure.integrations.pydantic_ai.capability import Durability
from perdure.integrations.pydantic_ai.chat import run_turn
from perdure.integrations.pydantic_ai.every_agent import durable_agents

__all__ = ["Durability", "StepOptions", "durable_agents", "run_turn"]

"""Durable agents of the OpenAI Agents SDK. It needs perdure's extra `openai-agents`."""

from perdure.integrations.common.calls import StepOptions
from perdure.integrations.openai_agents.history import ListSession
from perdure.integrations.openai_agents.runner import DurableRunner
from perdure.integrations.openai_agents.tools import as_step, not_a_step

__all__ = ["DurableRunner", "ListSession", "StepOptions", "as_step", "not_a_step"]

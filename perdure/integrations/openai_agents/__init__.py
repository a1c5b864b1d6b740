"""The adapter for the OpenAI Agents SDK. Users import perdure.openai_agents."""

from perdure.integrations.common.versions import require_tested

require_tested("openai-agents", "0.30", "0.31", extra="openai-agents")

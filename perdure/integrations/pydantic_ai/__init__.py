"""The adapter for pydantic-ai. Users import perdure.pydantic_ai."""

from perdure.integrations.common.versions import require_tested

require_tested("pydantic-ai-slim", "2.85", "2.86", extra="pydantic-ai")

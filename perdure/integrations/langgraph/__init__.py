"""The adapter for LangGraph. Users import perdure.langgraph."""

from perdure.integrations.common.versions import require_tested

require_tested("langgraph", "1.3", "1.4", extra="langgraph")
require_tested("langgraph-prebuilt", "1.2", "1.3", extra="langgraph")
require_tested("langchain-core", "1.9", "1.10", extra="langgraph")

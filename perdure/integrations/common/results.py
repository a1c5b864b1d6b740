"""The `result` of an adapter's step in a transcript, from a record that is laid out for replay.

A reader need not have the framework, so nothing here imports one.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from perdure.integrations.common import deltas
from perdure.integrations.common.credentials import joined

# The forms of records. Their names are stored.
PYDANTIC_MODEL, PYDANTIC_TOOL = "pydantic-ai model", "pydantic-ai tool"
OPENAI_MODEL, OPENAI_TOOL = "openai model", "openai tool"
GRAPH_NODE, GRAPH_TOOL = "langgraph node", "langgraph tool"
HTTP = "http"

#: The key of a dict that stands for an ending which is no value, such as a request for a retry.
ENDING = "perdure.ending"


def _pydantic_model(record: dict[str, Any]) -> Any:
    return record["value"].get("response", record["value"])


def _pydantic_tool(record: dict[str, Any]) -> Any:
    outcome, exact = record["value"], record.get("exact", {})
    if "result" in exact:
        return exact["result"]
    result = outcome.get("result")
    has_extras = type(result) is dict and result.get("kind") == "tool-return"
    is_bare = outcome["kind"] == ("tool_content_result" if has_extras else "tool_return")
    return result if is_bare else {ENDING: outcome}


def _openai_model(record: dict[str, Any]) -> Any:
    if "events" not in record:
        return record["output"]
    events = list(deltas.expanded(record["events"]))
    end = next(event for event in reversed(events) if event["type"] in deltas.ENDS)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    return end["response"].get("output") or done


def _graph_node(record: dict[str, Any]) -> Any:
    match record:
        case {"value": [{"$": "Command", "graph": None, "resume": None, "goto": []} as only]}:
            return only["update"]  # `create_agent` wraps its model's update so
        case {"value": value}:
            return value
    return {
        ENDING: {name: record[name] for name in ("interrupt", "command", "unfit") if name in record}
    }


def _graph_tool(record: dict[str, Any]) -> Any:
    return record["value"][1] if "value" in record else _graph_node(record)


def _http(reply: dict[str, Any]) -> Any:
    headers = {
        name.decode("latin-1").lower(): joined(parts, {}).decode("latin-1")
        for name, *parts in reply["headers"]
    }
    body: Any = joined(reply["body"], {})
    with suppress(ValueError, RecursionError):
        body = body.decode()
        if "json" in headers.get("content-type", ""):
            body = json.loads(body)
    return {"status": reply["status"], "headers": headers, "body": body}


def ending_in(result: Any) -> dict[str, Any] | None:
    return result.get(ENDING) if type(result) is dict else None


RESULT_FORMS: dict[str, Callable[[dict[str, Any]], Any]] = {
    PYDANTIC_MODEL: _pydantic_model,
    PYDANTIC_TOOL: _pydantic_tool,
    OPENAI_MODEL: _openai_model,
    OPENAI_TOOL: lambda record: record["value"],
    GRAPH_NODE: _graph_node,
    GRAPH_TOOL: _graph_tool,
    HTTP: _http,
}

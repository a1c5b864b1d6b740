"""A model's response as a record, whole or as the events of its stream.

A deploy may switch between `run` and `run_streamed`, so either record can be read as the other.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from agents import Model, ModelBehaviorError, ModelResponse, Usage
from agents import usage as sdk_usage
from agents.items import _StreamResponseControl
from agents.models._response_terminal import (
    response_error_event_failure_error,
    response_terminal_failure_error,
)
from openai._models import construct_type
from openai.types.responses import Response, ResponseOutputMessage, ResponseStreamEvent
from pydantic import TypeAdapter

from perdure.integrations.common import deltas

_USAGE = TypeAdapter(Usage)
_KEPT = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")


def dump_response(response: ModelResponse) -> dict[str, Any]:
    return {"output": [_json(item) for item in response._ordered_output()], **_details(response)}


def dump_events(events: Sequence[Any]) -> dict[str, Any]:
    """Most of an event repeats the last of its type, so only what differs is kept."""
    details = _details(final_response(events))
    last: dict[str, dict[str, Any]] = {}
    kept = []
    for event in map(_json, events):
        if isinstance(event.get("response"), dict):  # it holds the instructions and all the tools
            event["response"] = deltas.shrunk(event["response"], "response", last)
        kind = event.pop("type")
        kept.append([kind, *deltas.shrunk(event, kind, last)])
    return {"events": kept, **details}


def load_response(record: dict[str, Any]) -> ModelResponse:
    if "events" in record:
        return final_response(load_events(record))
    # Built the way the client builds a reply, which accepts what a strict check would not.
    output = Response.construct(output=record["output"]).output
    kept: dict[str, Any] = {name: record.get(name) for name in _KEPT}
    usage = _USAGE.validate_python(record["usage"])
    return ModelResponse._from_provider_output(output=output, usage=usage, **kept)


def load_events(record: dict[str, Any]) -> list[Any]:
    plain = deltas.expanded(record["events"]) if "events" in record else _as_stream(record)
    kind = cast(Any, ResponseStreamEvent)
    events: list[Any] = [construct_type(type_=kind, value=event) for event in plain]
    at = max(at for at, event in enumerate(events) if event.type in deltas.ENDS)
    # The SDK hangs these on the last event, outside its JSON.
    response, usage = events[at].response, _USAGE.validate_python(record["usage"])
    object.__setattr__(response, "_request_id", record.get("request_id"))
    object.__setattr__(response, sdk_usage._RAW_USAGE_ATTRIBUTE, record.get("raw_usage"))
    if response.usage is None:
        object.__setattr__(response, sdk_usage._REQUEST_WITHOUT_USAGE_ATTR, usage.requests)
    else:
        object.__setattr__(response.usage, sdk_usage._NORMALIZED_USAGE_ATTRIBUTE, usage)
    decision: dict[str, Any] = {name: record.get(name) for name in _KEPT[-2:]}
    if any(value is not None for value in decision.values()):
        events[at] = Model.with_turn_decision(events[at], **decision)
    return events


def final_response(events: Sequence[Any]) -> ModelResponse:
    """What the SDK's runner makes of a stream. It raises for one that failed or was cut off."""
    for event in events:
        if event.type in ("error", "response.error"):
            raise response_error_event_failure_error(event.type, event)
    if (end := last_event(events)) is None:
        raise ModelBehaviorError("The model's stream ended before its response was complete.")
    control = getattr(end, "_agents_control", None) or _StreamResponseControl()
    final = end.response
    if control.rejected or not (end.type == "response.completed" or control.checkpoint_reason):
        raise response_terminal_failure_error(end.type, final)
    done = [event.item for event in events if event.type == "response.output_item.done"]
    return ModelResponse._from_provider_output(
        output=final.output or done,
        usage=usage_of(final),
        response_id=final.id,
        request_id=getattr(final, "_request_id", None),
        raw_usage=getattr(final, sdk_usage._RAW_USAGE_ATTRIBUTE, None),
        checkpoint_reason=control.checkpoint_reason,
        end_turn=control.end_turn,
    )


def last_event(events: Sequence[Any]) -> Any:
    return next((event for event in reversed(events) if event.type in deltas.ENDS), None)


def usage_of(response: Response) -> Usage:
    if response.usage is None:
        return Usage(requests=sdk_usage._requests_for_response_without_usage(response))
    return sdk_usage._response_usage_to_usage(response.usage)


def dump_usage(usage: Usage) -> Any:
    return _USAGE.dump_python(usage, mode="json", exclude_defaults=True)


def load_usage(stored: Any) -> Usage:
    return _USAGE.validate_python(stored)


def mocked_response(answer: Any) -> ModelResponse:
    """A mock of the model, or a fork, gives text, a list of output items, or a whole response."""
    if isinstance(answer, ModelResponse):
        return answer
    if isinstance(answer, str):
        content = [{"type": "output_text", "text": answer, "annotations": []}]
        fields = {"id": "mock", "type": "message", "role": "assistant", "status": "completed"}
        answer = [ResponseOutputMessage.model_validate({**fields, "content": content})]
    if not isinstance(answer, list | tuple):
        raise TypeError(
            f"A model's answer cannot be a {type(answer).__name__}. Give a str, a list of output "
            "items or a ModelResponse."
        )
    items = [item if isinstance(item, dict) else _json(item) for item in answer]
    output = Response.construct(output=items).output
    return ModelResponse(output=output, usage=Usage(requests=1), response_id=None)


def _details(response: ModelResponse) -> dict[str, Any]:
    usage = dump_usage(response.usage)
    kept = {name: value for name in _KEPT if (value := getattr(response, name)) is not None}
    return {"usage": usage, **kept}


def _json(value: Any) -> dict[str, Any]:
    return dict(value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False))


def _as_stream(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for at, item in enumerate(record["output"]):
        for index, part in enumerate(item["content"] if item.get("type") == "message" else ()):
            if part.get("type") == "output_text":
                place = {"item_id": item.get("id"), "output_index": at, "content_index": index}
                yield {"type": "response.output_text.delta", "delta": part["text"], **place}
        yield {"type": "response.output_item.done", "output_index": at, "item": item}
    usage = _USAGE.dump_python(_USAGE.validate_python(record["usage"]), mode="json")
    response = {"id": record.get("response_id"), "output": record["output"], "usage": usage}
    yield {"type": "response.completed", "response": response}

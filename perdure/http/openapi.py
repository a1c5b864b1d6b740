"""The OpenAPI document: a path for each thing that is exposed, typed by its annotations."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue

from perdure.http import routes, shapes
from perdure.http.exchange import JSON
from perdure.http.exposure import ExposedCall, Exposure
from perdure.http.problems import MEDIA_TYPE
from perdure.http.routes import Route
from perdure.http.runs import IDEMPOTENCY_KEY_CHARS

Json = dict[str, Any]

_TEXT = {"type": "string", "minLength": 1}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The same key again gives the same run.",
    "schema": _TEXT | {"maxLength": IDEMPOTENCY_KEY_CHARS},
}
_LAST_EVENT_ID = {"name": "Last-Event-ID", "in": "header", "schema": {"type": "string"}}


class _Generator(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        """One type with no JSON form must not take the whole document with it."""
        return {}

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Pydantic marks a secret as never returned, but a reply has its mask."""
        made = super().generate_inner(schema)
        if self.mode == "serialization":
            made.pop("writeOnly", None)
        return made

    def bytes_schema(self, schema: Any) -> JsonSchemaValue:
        """With no bounds, which are on the bytes and not on their text."""
        return {"type": "string", "format": "base64url"}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """A default may be a secret. Also, openapi-typescript makes a field with one required."""
        return self.generate_inner(schema["schema"])


class _Schemas:
    """Pydantic names its definitions once it has seen them all, so each is filled in at the end."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Json, JsonSchemaMode, Any]] = []

    def later(self, core_schema: Any, mode: JsonSchemaMode) -> Json:
        blank: Json = {}
        self._wanted.append((blank, mode, core_schema))
        return blank

    def of(self, annotation: Any, mode: JsonSchemaMode = "serialization") -> Json:
        return self.later(TypeAdapter(annotation).core_schema, mode)

    def finish(self) -> Any:
        """Fills in the schemas, and gives the definitions that they refer to."""
        generator = _Generator(ref_template="#/components/schemas/{model}")
        inputs = [(n, mode, schema) for n, (_, mode, schema) in enumerate(self._wanted)]
        found, definitions = generator.generate_definitions(inputs)
        for n, (blank, mode, _) in enumerate(self._wanted):
            blank.update(found[n, mode])
        return definitions


def document(name: str, exposure: Exposure) -> Json:
    schemas, paths, used = _Schemas(), dict[str, Json](), Counter[str]()
    for route, fixed, details in _operations(exposure, schemas):
        path = route.path
        for parameter, value in fixed.items():
            path = path.replace(f"{{{parameter}}}", quote(value, safe=""))
        words = re.sub(r"\W+", "_", "_".join([route.endpoint.__name__, *fixed.values()]))
        used[words] += 1
        operation = _operation(route, path, schemas, details)
        operation["operationId"] = words if used[words] == 1 else f"{words}_{used[words]}"
        paths.setdefault(path, {})[route.method.lower()] = operation
    problem = _content("A refusal or a failure", schemas.of(shapes.ProblemDetails), MEDIA_TYPE)
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "version": "1"},
        "paths": paths,
        "security": [{"bearer": []}],
        "components": {
            "schemas": schemas.finish(),
            "responses": {"Problem": problem},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operations(exposure: Exposure, schemas: _Schemas) -> Iterator[tuple[Route, Json, Json]]:
    """Each with the values that are fixed in its path, and what is particular to it."""
    for name, call in exposure.calls.items():
        if (actor := call.definition.actor) is None:
            yield routes.START_TASK, {"name": name}, _call(call, schemas)
        else:
            fixed = {"type": actor.name, "handler": name.removeprefix(f"{actor.name}.")}
            yield routes.SEND_MESSAGE, fixed, _call(call, schemas)
    for name in exposure.actors:
        yield routes.ACTOR_EVENTS, {"type": name}, _events()
    for name, codec in exposure.signals.items():
        body = _body(schemas.later(codec.core_schema, "validation"), True)
        yield routes.SIGNAL, {"name": name}, {"requestBody": body}
    for route in routes.COMMON:
        yield route, {}, _events() if route is routes.RUN_EVENTS else {}
    yield routes.WEBHOOK, {}, {"security": [], "requestBody": _body({}, False)}


def _operation(route: Route, path: str, schemas: _Schemas, details: Json) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    for name, field in route.query.model_fields.items() if route.query else ():
        schema = schemas.of(shapes.given_type(field), "validation")
        described = {"description": field.description} if field.description else {}
        parameters.append({"name": name, "in": "query", "schema": schema, **described})
    operation: Json = {"summary": route.summary, "responses": {"204": {"description": "Done"}}}
    if route.reply:
        operation["responses"] = {"200": _content("Done", schemas.of(route.reply))}
    if route.body:
        operation["requestBody"] = _body(schemas.of(route.body, "validation"), False)
    operation |= details | {"parameters": parameters + details.get("parameters", [])}
    for statuses in ("4XX", "5XX"):
        operation["responses"][statuses] = {"$ref": "#/components/responses/Problem"}
    return operation


def _call(call: ExposedCall, schemas: _Schemas) -> Json:
    signature = call.definition.signature
    named = {p.name: schemas.later(c.core_schema, "validation") for p, c in signature.parameters}
    if call.star_args:
        named[call.star_args] = {"type": "array", "items": named[call.star_args]}
    others = named.pop(call.star_kwargs) if call.star_kwargs else False
    arguments = {
        "type": "object",
        "properties": named,
        "required": call.required,
        "additionalProperties": others,
    }
    result = schemas.later(signature.result.core_schema, "serialization")
    run = {
        "allOf": [schemas.of(shapes.RunState), {"type": "object", "properties": {"result": result}}]
    }
    details = {
        "parameters": [_IDEMPOTENCY_KEY],
        "requestBody": _body(arguments, bool(call.required)),
        "responses": {
            "200": _content("The run has ended", run),
            "202": _content("The run has been stored, and has not ended", run),
        },
    }
    text = inspect.getdoc(call.definition.fn)
    return details | {"description": text} if text else details


def _events() -> Json:
    stream = _content("Server-sent events", {}, "text/event-stream")
    responses = {"200": stream, "204": {"description": "There will be no more events"}}
    return {"parameters": [_LAST_EVENT_ID], "responses": responses}


def _body(schema: Json, required: bool) -> Json:
    return {"required": required, "content": {JSON: {"schema": schema}}}


def _content(description: str, schema: Json, media_type: str = JSON) -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}

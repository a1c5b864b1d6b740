"""A scripted model behind the responses API whose reply depends on nothing but the request."""

import json
from contextlib import suppress
from hashlib import sha256

from tests.support.model_server import ModelServer, _Handler

USAGE = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 30},
    "output_tokens": 10,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 110,
}


def say(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content}


def call(name, /, **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


class ResponsesServer(ModelServer):
    """`script(body)` gives a list of output items, or a dict of the response's fields."""

    def __init__(self, script=None):
        super().__init__(script)
        self.RequestHandlerClass = _ResponsesHandler


class _ResponsesHandler(_Handler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        answer = self.server.script(body)
        name = sha256(json.dumps(body.get("input"), sort_keys=True).encode()).hexdigest()[:8]
        response = {"id": f"resp_{name}", "object": "response", "created_at": 1_750_000_000}
        response |= {"model": body.get("model"), "status": "completed", "usage": USAGE}
        response |= answer if isinstance(answer, dict) else {"output": answer}
        response["output"] = [
            {"id": f"item_{name}_{at}"}
            | ({"call_id": f"call_{name}_{at}"} if item["type"].endswith("_call") else {})
            | item
            for at, item in enumerate(response["output"])
        ]
        with suppress(ConnectionError):
            if body.get("stream"):
                events = enumerate(_stream(response))
                self._events(event | {"sequence_number": n} for n, event in events)
            else:
                self._json(200, response)


def _stream(response):
    begun = {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": response | begun}
    for at, item in enumerate(response["output"]):
        yield {"type": "response.output_item.added", "output_index": at, "item": item}
        place = {"item_id": item["id"], "output_index": at}
        kind, text = "function_call_arguments", item.get("arguments", "")
        if item["type"] == "message":
            kind, text = "output_text", item["content"][0]["text"]
        for start in range(0, len(text), 8):
            yield {"type": f"response.{kind}.delta", "delta": text[start : start + 8], **place}
        yield {"type": "response.output_item.done", "output_index": at, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}

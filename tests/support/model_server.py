"""A scripted model behind the chat and responses APIs, on loopback, that keeps its requests."""

import itertools
import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10
TOKENS = INPUT_TOKENS + OUTPUT_TOKENS
#: In a streamed answer: send nothing more until the server is closed.
HANG = object()


@dataclass
class Request:
    body: dict
    #: The latest message of the user, and the results of tools since then.
    prompt: str
    results: list[str]

    @classmethod
    def of(cls, body):
        prompt, results = "", []
        for item in body.get("messages") or body["input"]:
            if item.get("role") == "user":
                prompt, results = item["content"], []
            elif item.get("role") == "tool" or item.get("type") == "function_call_output":
                results.append(item.get("content", item.get("output")))
        return cls(body, prompt, results)


class ModelServer(ThreadingHTTPServer):
    """`script(request)` gives the answer, as one of:

    text, or a tuple of its pieces; a list of (tool, arguments); an HTTP status; a function
    that is given the request's handler, and writes the reply itself.
    """

    def __init__(self, script=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = script, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.closing = threading.Event()
        self.numbers = itertools.count()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def turns(self):
        """For each request so far, how many results of tools it held."""
        return [len(request.results) for request in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request.of(body)
        self.server.requests.append(request)
        answer = self.server.script(request)
        with suppress(ConnectionError):  # the worker has been killed
            if isinstance(answer, int):
                self._json(answer, {"error": {"message": "scripted"}})
                return
            if callable(answer):
                answer(self)
                return
            # Like a real model's, the ids differ if a request is made again.
            calls = [
                (f"call_{next(self.server.numbers)}", name, json.dumps(args))
                for name, args in (answer if isinstance(answer, list) else ())
            ]
            pieces = () if calls else (answer,) if isinstance(answer, str) else answer
            api = _chat if "messages" in body else _responses
            if body.get("stream"):
                self._events(api(body, pieces, calls))
            else:
                *_, whole = api(body, pieces, calls)
                self._json(200, whole)

    def _start(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def _json(self, status, value):
        self._start(status, "application/json")
        self.wfile.write(json.dumps(value).encode())

    def _events(self, events):
        self._start(200, "text/event-stream")
        for event in events:
            if event is HANG:
                self.server.closing.wait()
                return
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


def _chat(body, pieces, calls):
    head = {"id": "chat", "created": 1_750_000_000, "model": body["model"]}
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": TOKENS,
    }
    tools = [
        {"index": at, "id": id, "type": "function", "function": {"name": name, "arguments": args}}
        for at, (id, name, args) in enumerate(calls)
    ]
    reason = "tool_calls" if calls else "stop"
    if not body.get("stream"):
        message = {"role": "assistant", "content": "".join(pieces) or None, "tool_calls": tools}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        yield head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return
    head["object"] = "chat.completion.chunk"

    def chunk(delta, reason=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    yield chunk({"role": "assistant"})
    yield from (piece if piece is HANG else chunk({"content": piece}) for piece in pieces)
    yield from (chunk({"tool_calls": [tool]}) for tool in tools)
    yield chunk({}, reason)
    if body.get("stream_options", {}).get("include_usage"):
        yield head | {"choices": [], "usage": usage}


def _responses(body, pieces, calls):
    if body.get("stream"):
        delta = {"type": "response.output_text.delta", "item_id": "msg", "output_index": 0}
        yield from (piece if piece is HANG else delta | {"delta": piece} for piece in pieces)
    text = {"type": "output_text", "text": "".join(pieces), "annotations": []}
    message = {"type": "message", "id": "msg", "role": "assistant", "status": "completed"}
    output = [
        {"type": "function_call", "call_id": id, "name": name, "arguments": args}
        for id, name, args in calls
    ]
    for at, item in enumerate(output if body.get("stream") else ()):
        yield {"type": "response.output_item.added", "output_index": at, "item": item}
    response = {
        "id": "resp",
        "object": "response",
        "created_at": 1_750_000_000,
        "model": body["model"],
        "status": "completed",
        "output": output or [message | {"content": [text]}],
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": TOKENS,
        },
    }
    yield {"type": "response.completed", "response": response} if body.get("stream") else response

"""An endpoint on loopback that plays OpenAI, Anthropic and a web site, and records its requests."""

import gzip
import json
import threading
import zlib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

WORDS = ("It is ", "14 °C ", "in Oslo.")
INPUT, OUTPUT = 1000, 100
SESSION, TOKEN = "session-4f1c9a7e22b05d13", "token-77aa01bc93de45f0"


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def gist(self):
        """What two runs of one program have in common."""
        _, _, boundary = self.headers.get("content-type", "").partition("boundary=")
        body = self.body.replace(boundary.encode(), b"") if boundary else self.body
        names = ("authorization", "x-api-key", "cookie", "x-stainless-retry-count")
        return self.method, self.path, self.query, body, [self.headers.get(n) for n in names]


class Endpoint(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen: list[Seen] = []
        self.connections = 0
        #: While it is set, each request to a model or to /flaky gets this status.
        self.outage = None
        #: While it is clear, a stream stops after its first words.
        self.flowing = threading.Event()
        self.flowing.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that is killed leaves a broken pipe."""

    def paths(self):
        return [seen.path for seen in self.seen]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        self.server.connections += 1
        try:
            super().handle()
        finally:
            self.server.connections -= 1

    def do_POST(self):
        url, headers = urlsplit(self.path), {k.lower(): v for k, v in self.headers.items()}
        seen = Seen(self.command, url.path, dict(parse_qsl(url.query)), headers, self.body())
        self.server.seen.append(seen)
        getattr(self, "at_" + url.path.rpartition("/")[2])(seen)

    do_GET = do_HEAD = do_POST

    def body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"content_type": "application/json", "content_length": len(data)}
        self.begin(status, usual | headers)
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def stream(self, pieces, kind="text/event-stream", broken=False):
        self.begin(200, {"content_type": kind, "transfer_encoding": "chunked"})
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            if WORDS[0].encode() in piece:
                self.server.flowing.wait()
        self.wfile.write(b"" if broken else b"0\r\n\r\n")
        self.close_connection = broken

    def events(self, events, broken=False):
        named = (f"event: {e['type']}\n" if "type" in e else "" for e in events)
        texts = (f"{n}data: {json.dumps(e)}\n\n" for n, e in zip(named, events, strict=True))
        self.stream([text.encode() for text in texts], broken=broken)

    # Models. The first message of a request says how to answer it.

    def refuses(self, seen, prompt):
        is_first = seen.headers.get("x-stainless-retry-count") == "0"
        status = self.server.outage or {"denied": 401, "busy": is_first and 429}.get(prompt)
        if status:
            key = seen.headers.get("x-api-key") or seen.headers.get("authorization", "")
            error = {"type": "error", "error": {"type": "refusal", "message": f"Not {key}"}}
            self.reply(error, status, retry_after_ms=seen.headers.get("x-wait", 1))
        elif prompt == "dropped" and is_first:
            self.close_connection = status = True
        return status

    def at_completions(self, seen):
        asked, (first, *rest) = seen.json, seen.json["messages"]
        if self.refuses(seen, first["content"]):
            return
        message = {"role": "assistant", "content": "".join(WORDS)}
        if "response_format" in asked:
            message["content"] = '{"degrees": 14}'
        if asked.get("tools") and not rest:
            call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
            calls = [{"id": "call_1", "type": "function", "function": call}]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
        head = {"id": "c", "object": "chat.completion", "created": 1, "model": asked["model"]}
        usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": 1100}
        if not asked.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            self.reply(head | {"choices": [choice], "usage": usage})
            return
        deltas = [{"role": "assistant"}, *({"content": word} for word in WORDS)]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
        head["object"] = "chat.completion.chunk"
        events = [head | {"choices": [choice]} for choice in choices]
        if "stream_options" in asked:
            events.append(head | {"choices": [], "usage": usage})
        self.events(events)

    def at_responses(self, seen):
        text = {"type": "output_text", "text": "".join(WORDS), "annotations": []}
        item = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
        usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": 1100}
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        whole = {"id": "r", "model": seen.json["model"], "output": [item | {"content": [text]}]}
        whole |= {"usage": usage, "status": "completed", "object": "response", "created_at": 1}
        if not seen.json.get("stream"):
            self.reply(whole)
            return
        deltas = [{"type": "response.output_text.delta", "delta": word} for word in WORDS]
        self.events([*deltas, {"type": "response.completed", "response": whole}])

    def at_messages(self, seen):
        asked, (first, *rest) = seen.json, seen.json["messages"]
        if self.refuses(seen, first["content"]):
            return
        block, stop = {"type": "text", "text": "".join(WORDS)}, "end_turn"
        if "output_config" in asked or "output_format" in asked:
            block["text"] = '{"degrees": 14}'
        if asked.get("tools") and not rest:
            block = {"type": "tool_use", "id": "t", "name": "weather", "input": {"city": "Oslo"}}
            stop = "tool_use"
        head = {"id": "m", "type": "message", "role": "assistant", "model": asked["model"]}
        usage = {"input_tokens": INPUT, "output_tokens": OUTPUT}
        if not asked.get("stream"):
            self.reply(head | {"content": [block], "stop_reason": stop, "usage": usage})
            return
        message = head | {"content": [], "usage": usage | {"output_tokens": 1}}
        deltas = ({"type": "text_delta", "text": word} for word in WORDS)
        events = [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block | {"text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        ]
        if first["content"] == "overloaded":
            events[4:] = [{"type": "error", "error": {"type": "overloaded_error", "message": "!"}}]
        broken = first["content"] == "broken"
        self.events(events[:4] if broken else events, broken)

    # A web site.

    def at_echo(self, seen):
        shown = {name: seen.headers.get(name) for name in ("authorization", "x-api-key", "cookie")}
        status = int(seen.query.get("status", 200))
        self.reply(shown | {"url": self.path}, status, link=f"<{self.path}>; rel=next")

    def at_page(self, seen):
        self.reply({"query": seen.query, "size": len(seen.body), "in": "cookie" in seen.headers})

    def at_flaky(self, seen):
        self.reply({}, self.server.outage or 200, retry_after=seen.query.get("wait", ""))

    def at_moved(self, seen):
        query = urlsplit(self.path).query
        self.reply(b"", 307, location=f"/page?{query}")

    def at_login(self, seen):
        self.reply(b"", 303, location="/private", set_cookie=f"session={SESSION}; Path=/")

    def at_token(self, seen):
        self.reply({"access_token": TOKEN}, x_auth_token=TOKEN)

    def at_private(self, seen):
        has_token = seen.headers.get("authorization") == f"Bearer {TOKEN}"
        self.reply({}, 200 if has_token or SESSION in seen.headers.get("cookie", "") else 401)

    def at_packed(self, seen):
        pack = {"gzip": gzip.compress, "deflate": zlib.compress}.get(seen.query["as"], bytes)
        text = "naïve ".encode("latin-1") * int(seen.query.get("times", 100))
        kind = "text/plain; charset=latin-1"
        status = int(seen.query.get("status", 200))
        self.reply(pack(text), status, content_encoding=seen.query["as"], content_type=kind)

    def at_text(self, seen):
        text = ("".join(WORDS) + seen.headers.get("x-api-key", "")).encode()
        self.stream([text[at : at + 5] for at in range(0, len(text), 5)], "text/plain")

    def at_drop(self, seen):
        self.close_connection = True

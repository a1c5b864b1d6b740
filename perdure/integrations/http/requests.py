"""A request as the handler made it: what identifies it, and its copies with and without secrets."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from perdure.integrations.common import credentials
from perdure.integrations.common.credentials import MASK
from perdure_actors.lowlevel import Vault, flatten

#: The headers that say what is asked for. Others vary with the client's version, host or attempt.
_MEANINGFUL = (
    "content-range", "if-match", "if-none-match", "range", "soapaction", "x-amz-target",
    "x-http-method-override",
)  # fmt: skip
_BOUNDARY = re.compile(r'(?i)multipart/.*?boundary="?([^";]+)').match
#: Some services put a key in the path, as in a webhook's address.
_KEY_IN_PATH = re.compile(r"(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[A-Z])[\w-]{24,}")


class Outgoing:
    """A request whose body has been read. `library` is the module httpx or httpx2."""

    def __init__(self, library: Any, request: Any) -> None:
        self.library, self.request = library, request
        #: The fields of a body that is a JSON object or a form.
        self.fields: dict[str, Any] = {}
        #: The body, if it is JSON.
        self.json: Any = None
        self._secret_fields: list[tuple[str, str]] = []
        self._body = self._read_body(request.headers.get("content-type", ""), request.content)
        self.credentials = credentials.carried(request, self._secret_fields)

    def _read_body(self, kind: str, content: bytes) -> bytes:
        """The body without what may vary while it means the same."""
        if boundary := _BOUNDARY(kind):
            return content.replace(boundary[1].encode(), b"")
        with suppress(ValueError, RecursionError):
            self.json = json.loads(content) if "json" in kind else None
            if isinstance(value := self.json, dict):
                self.fields = value
                return json.dumps(dict(self._public(value.items())), sort_keys=True).encode()
            if "x-www-form-urlencoded" in kind:
                pairs = parse_qsl(content.decode(), True, True, errors="strict")
                self.fields = dict(pairs)
                return json.dumps(self._public(pairs)).encode()
        return content

    def _public(self, fields: Any) -> list[tuple[str, Any]]:
        public: list[tuple[str, Any]] = []
        for name, value in fields:
            is_secret = isinstance(value, str) and credentials.is_certain(name)
            (self._secret_fields if is_secret else public).append((name, value))
        return public

    @cached_property
    def origin(self) -> str:
        return f"{self.request.url.scheme}://{self.request.url.netloc.decode()}"

    @cached_property
    def line(self) -> str:
        """How the request is shown. It is stored, so it leaves out the query."""
        path = _KEY_IN_PATH.sub(MASK, self.request.url.path)
        return f"{self.request.method} {credentials.without_likely_keys(self.origin + path)}"

    def identity(self, vault: Vault, custom: Callable[[Any], object] | None) -> dict[str, str]:
        """The start of an identity is stored, so all but the request's line is a keyed digest."""
        if custom is not None:
            plain = flatten(custom(self.public), "the identity of a request")
            return {"digest": vault.digest(plain).hex()}
        url, headers = self.request.url, self.request.headers
        # A sort by name alone, since the order of one name's values has a meaning.
        pairs = sorted(url.params.multi_items(), key=lambda pair: pair[0]) if url.query else []
        parts = [
            url.raw_path.partition(b"?")[0],
            [list(pair) for pair in pairs if credentials.tells_requests_apart(*pair)],
            {name: value for name, value in headers.multi_items() if name in _MEANINGFUL},
            hashlib.sha256(self._body).digest(),
        ]
        return {"request": self.line, "digest": vault.digest(parts).hex()}

    def copy(self) -> Any:
        """For an attempt to send. Auth changes a request, and the handler must not see that."""
        return self._with(self.request.url, self.request.headers)

    @cached_property
    def public(self) -> Any:
        """For the handler's response and errors, whose text may come to be stored."""
        url = self.request.url
        if url.query or url.userinfo:
            url = credentials.masked_url(str(url))
        return self._with(url, credentials.public_headers(self.request.headers))

    def _with(self, url: Any, headers: Any) -> Any:
        old, stream = self.request, self.library.ByteStream(self.request.content)
        request = self.library.Request(
            old.method, url, headers=headers, stream=stream, extensions=dict(old.extensions)
        )
        request.read()
        return request

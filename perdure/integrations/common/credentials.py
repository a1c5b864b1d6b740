"""Finding a request's credentials, and keeping them out of what is stored.

The names here decide what a request's identity leaves out, so they are part of the stored format.
"""

import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, unquote_plus

from perdure_actors.lowlevel import exception_chain

MASK = "[secret]"
#: Bytes as they are stored: each str names a credential of the request, which stood in its place.
Parts = list[bytes | str]

# Both match the end of a name that is in lower case, with an underscore before each word.
_CERTAIN = re.compile(
    r"(?:(?:api|access|secret|private|subscription|license|auth|app|client|consumer|functions)_?key"
    r"|(?:access|refresh|auth|api|id|bearer|session|security|private|subject|csrf|xsrf)_?token"
    r"|_(?:authorization|secret|password|passwd|pwd|signature|credentials?|jwt|hmac|assertion)"
    r"|access_?key_?id|^_oauth_(?:token|nonce|timestamp)|^_x_(?:amz|goog)_date)\Z"
).search
#: These also name a record in a store, or a position in a list.
_DOUBTFUL = re.compile(r"_(?:key|token|auth|sig|pass|app_?id|session(?:_?id)?|sid)\Z").search
_HARMLESS = re.compile(
    r"(?:page|next|continuation|sync|cursor|start|idempotency|sort|partition|row|cache)_?"
    r"(?:token|key)\Z"
).search
_SESSION = re.compile(r"(?i)sess|sid\b|auth|token|jwt|login").search
#: What a key has, whatever its name: a long run of letters and digits, with some of each.
_RANDOM = re.compile(r"(?i)(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}").search
_NO_KEY = re.compile(r"request-?id|correlation|trace|idempotency|^(?:if-|content-|host)").search
_URL_PART = re.compile(r"(?<=[/=])[^/?&#=]+")
_URL = re.compile(r"""(?i)\b(?:https?|wss?)://[^\s'"<>]+""")
_USER = re.compile(r"(?<=://)[^/?#]*@")
_PAIR = re.compile(r"(?<=[?&#])([^=&#?]+)=([^&#]*)")
#: A shorter value may be an everyday word, such as the key "ollama", and is not searched for.
_SHORTEST, _KEY_LENGTH = 8, 16


@lru_cache(1024)
def _words(name: str) -> str:
    return "_" + re.sub(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def is_certain(name: str) -> bool:
    return _CERTAIN(_words(name)) is not None


def may_be_credential(name: str, value: str) -> bool:
    words = _words(name)
    if words == "_code":  # of OAuth, or of a country
        return len(value) >= _KEY_LENGTH
    return bool(_CERTAIN(words) or (_DOUBTFUL(words) and not _HARMLESS(words)))


def tells_requests_apart(name: str, value: str) -> bool:
    """`key=7` is hidden in case it is a credential, but is far more likely to name a record."""
    is_short = len(value) < _KEY_LENGTH
    return not may_be_credential(name, value) or (is_short and not is_certain(name))


def masked_url(url: str) -> str:
    def masked(pair: re.Match[str]) -> str:
        hidden = pair[2] and may_be_credential(unquote_plus(pair[1]), pair[2])
        return f"{pair[1]}={MASK}" if hidden else pair[0]

    return _PAIR.sub(masked, _USER.sub("", url, count=1))


def is_session(cookie: str) -> bool:
    return _SESSION(cookie) is not None


def without_likely_keys(message: str) -> str:
    """An error's text, less whatever looks like a key in the paths and queries of its URLs."""

    def masked(url: re.Match[str]) -> str:
        *start, rest = url[0].split("/", 3)
        if len(start) < 3:
            return url[0]
        return "/".join(start) + _URL_PART.sub(
            lambda x: MASK if _RANDOM(x[0]) else x[0], f"/{rest}"
        )

    return _URL.sub(masked, message)


def likely_keys(headers: Any) -> list[bytes]:
    """The values that look like keys, in headers of any name."""
    values = (value for name, value in headers.multi_items() if not _NO_KEY(name))
    return [word.encode() for value in values for word in value.split() if _RANDOM(word)]


def public_headers(headers: Any) -> list[tuple[bytes, bytes]]:
    return [
        (name, value)
        for name, value in headers.raw
        if name.lower() != b"cookie" and not may_be_credential(name.decode("latin-1"), "")
    ]


def carried(request: Any, fields: Iterable[tuple[str, str]] = ()) -> dict[str, str]:
    """A request's credentials but for cookies, by where they are. `fields` are its body's."""
    found = {f"field {name}": value for name, value in fields}
    for name, value in request.headers.multi_items():
        if may_be_credential(name, value):
            has_scheme = name.endswith("authorization")
            found[f"header {name}"] = value.strip().split(" ", has_scheme)[-1]
    if request.url.query:
        for name, value in request.url.params.multi_items():
            if may_be_credential(name, value):
                found[f"query {name}"] = value
    if request.url.userinfo:
        found["url password"] = request.url.password or request.url.username
    quoted = {f"{place} quoted": quote(value, safe="") for place, value in found.items()}
    return found | {place: value for place, value in quoted.items() if value not in found.values()}


def joined(parts: Parts, credentials: dict[str, str]) -> bytes:
    """The bytes that `Secrets.split` was given. A credential that is not at hand is masked."""
    return b"".join(
        part if isinstance(part, bytes) else credentials.get(part, MASK).encode() for part in parts
    )


class Secrets:
    """The values of the credentials that one step has met, which a server or an error may echo."""

    def __init__(self, own: dict[str, str]) -> None:
        # For each value, its place in the handler's request. Replay has no others to put back.
        self._places = {value.encode(): place for place, value in own.items()}
        #: Those that are taken out even of a good reply, in which any other text is the answer.
        self._keys = {value for value in self._places if _looks_like_a_key(value)}

    def add(self, value: str, certain: bool) -> None:
        data = value.encode()
        self._places.setdefault(data, "")
        if certain and _looks_like_a_key(data):
            self._keys.add(data)

    def add_request(self, request: Any) -> None:
        """Take in one that has been sent, to which auth or a redirect may have added some."""
        for place, value in carried(request).items():
            self.add(value, place.startswith("header") or is_certain(place.split()[1]))
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                user, _, password = base64.b64decode(encoded).decode().partition(":")
                self.add(password or user, True)
        if "x-www-form-urlencoded" in request.headers.get("content-type", ""):
            with suppress(RuntimeError):  # a body that was streamed is gone
                for name, value in parse_qsl(request.content.decode("latin-1")):
                    if is_certain(name):  # as in an auth flow's request for a token
                        self.add(value, True)
        self._add_cookies(request.headers.get("cookie", "").split(";"))

    def add_likely_keys(self, request: Any) -> None:
        """For a reply that has failed. In a good one they may well be ids that the caller needs."""
        for value in likely_keys(request.headers):
            self._places.setdefault(value, "")

    def add_response(self, response: Any) -> None:
        for hop in (*response.history, response):
            self.add_request(hop.request)
            self._add_cookies(line.partition(";")[0] for line in hop.headers.get_list("set-cookie"))

    def _add_cookies(self, cookies: Iterable[str]) -> None:
        for name, _, value in (cookie.strip().partition("=") for cookie in cookies):
            self.add(value, is_session(name))

    def split(self, data: bytes, failed: bool) -> Parts:
        """The data with names in place of the credentials in it."""
        values = (v for v in self._places if len(v) >= _SHORTEST) if failed else self._keys
        parts: Parts = [data]
        for value in sorted((v for v in values if v in data), key=len, reverse=True):
            parts = [piece for part in parts for piece in self._around(part, value)]
        return parts

    def _around(self, part: bytes | str, value: bytes) -> Iterator[bytes | str]:
        if isinstance(part, str):
            yield part
            return
        first, *rest = part.split(value)
        yield first
        for piece in rest:
            yield from (self._places[value], piece)

    def unfinished(self, text: str) -> int:
        """How many characters at the end of a streamed text may be the start of a key."""
        sizes = (
            size
            for key in map(bytes.decode, self._keys)
            for size in range(1, min(len(key), len(text) + 1))
            if text[-size] == key[0] and text.endswith(key[:size])
        )
        return max(sizes, default=0)

    def masked(self, text: str, failed: bool = True) -> str:
        if failed:
            text = _URL.sub(lambda url: masked_url(url[0]), text)
        data = text.encode(errors="surrogatepass")
        return joined(self.split(data, failed), {}).decode(errors="surrogatepass")

    def scrub(self, error: BaseException) -> None:
        """Mask the text of an error and of all that led to it, which is stored with it."""
        errors = list(exception_chain(error))
        for each in errors:
            with suppress(Exception):  # httpx raises if an error has no request
                self.add_request(each.request)  # type: ignore[attr-defined]
        for each in errors:
            each.args = self._scrubbed(each.args)
            vars(each).update(self._scrubbed(vars(each)))

    def _scrubbed(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            return self.masked(value)
        if kind is bytes:
            return joined(self.split(value, True), {})
        if depth < 8 and kind in (list, tuple):
            return kind(self._scrubbed(item, depth + 1) for item in value)
        if depth < 8 and kind is dict:
            return {key: self._scrubbed(item, depth + 1) for key, item in value.items()}
        # A request or a response of an auth flow's own, whose body may be a credential too.
        return None if kind.__module__.partition(".")[0] in ("httpx", "httpx2") else value


def _looks_like_a_key(value: bytes) -> bool:
    return len(value) >= _KEY_LENGTH or (len(value) >= 12 and not re.fullmatch(rb"\D*|\d*", value))

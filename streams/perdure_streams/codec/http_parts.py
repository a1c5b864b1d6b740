"""The responses, requests and headers that HTTP errors carry, without their credentials.

Those of httpx, httpx2, requests, aiohttp and urllib are known by name, and none is imported.
"""

import re
import sys
from typing import Any
from urllib.parse import urlsplit, urlunsplit

#: How much of a response's body is kept.
BODY_BYTES = 64 * 1024

_PARTS = {
    "httpx": ("Response", "Request"),
    "httpx2": ("Response", "Request"),
    "requests": ("Response", "PreparedRequest"),
    "multidict": ("CIMultiDictProxy",),
    "http": ("HTTPMessage",),
}
_CREDENTIAL = re.compile(r"cookie|authorization|secret|api-?key|[-_]token$", re.IGNORECASE)
#: Some services put a key in the path, as in a webhook's address.
_KEY = re.compile(
    r"(?i:(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16})"
    r"|(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[A-Z])[\w-]{24}"
).search
# The body is kept decoded, and may be cut, so these would no longer be true of it.
_FRAMING = ("content-encoding", "content-length", "transfer-encoding")


def dump_part(value: Any) -> dict[str, Any] | None:
    """None if the value is no such part."""
    for base in type(value).__mro__:
        library, kind = base.__module__.partition(".")[0], base.__name__
        if kind in _PARTS.get(library, ()):
            break
    else:
        return None
    plain: dict[str, Any] = {"library": library, "part": kind}
    if kind.endswith("Request"):
        return plain | {"method": str(value.method), "url": _bare_url(value.url)}
    if kind != "Response":
        return plain | {"headers": _headers(value)}
    # Only a body that has been read: reading one here would wait for the network.
    body = vars(value).get("_content") or b""
    request = vars(value).get("_request") or vars(value).get("request")
    return plain | {
        "status": int(value.status_code),
        "reason": vars(value).get("reason"),
        "encoding": vars(value).get("encoding"),
        "headers": [pair for pair in _headers(value.headers) if pair[0].lower() not in _FRAMING],
        "body": bytes(body[:BODY_BYTES]),
        "request": dump_part(request),
    }


def _bare_url(url: Any) -> str:
    parts = urlsplit(str(url))
    path = "/".join("[secret]" if _KEY(part) else part for part in parts.path.split("/"))
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, "", ""))


def _headers(headers: Any) -> list[list[str]]:
    pairs = getattr(headers, "multi_items", headers.items)()
    return [[str(name), str(text)] for name, text in pairs if not _CREDENTIAL.search(name)]


def load_part(plain: dict[str, Any] | None) -> Any:
    """None if this process has not imported the library."""
    if plain is None or plain["part"] not in _PARTS.get(plain["library"], ()):
        return None
    name, kind = plain["library"], plain["part"]
    library: Any = sys.modules.get("http.client" if name == "http" else name)
    if library is None:
        return None
    if name == "multidict":
        return library.CIMultiDictProxy(library.CIMultiDict(map(tuple, plain["headers"])))
    if name == "http":
        message = library.HTTPMessage()
        for header, text in plain["headers"]:
            message[header] = text
        return message
    if name == "requests":
        return _for_requests(library, plain)
    if kind == "Request":
        return library.Request(plain["method"], plain["url"])
    headers = [(header.encode(), text.encode()) for header, text in plain["headers"]]
    request = load_part(plain["request"])
    return library.Response(
        plain["status"], headers=headers, content=plain["body"], request=request
    )


def _for_requests(requests: Any, plain: dict[str, Any]) -> Any:
    if plain["part"] == "PreparedRequest":
        request = requests.PreparedRequest()
        request.method, request.url = plain["method"], plain["url"]
        request.prepare_headers({})
        return request
    response = requests.Response()
    response.status_code, response.reason = plain["status"], plain["reason"]
    response.encoding, response.request = plain["encoding"], load_part(plain["request"])
    response.url = getattr(response.request, "url", None)
    response.headers.update(plain["headers"])
    response._content, response._content_consumed = plain["body"], True
    return response

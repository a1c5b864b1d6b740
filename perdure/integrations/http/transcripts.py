"""A request as a transcript has it, and the reply that a fork's `result` stands for."""

import json
from functools import partial
from typing import Any

from perdure.integrations.common import credentials
from perdure.integrations.common.credentials import Secrets
from perdure.integrations.common.transcripts import without_credentials
from perdure.integrations.http.replies import Reply
from perdure.integrations.http.requests import Outgoing
from perdure_actors.lowlevel import Repeated, Vault
from perdure_actors.public import Omitted

_NOT_JSON = Omitted("a body that is not JSON")


def request_of(outgoing: Outgoing, vault: Vault) -> dict[str, Any]:
    request, secrets = outgoing.request, Secrets(outgoing.credentials)
    secrets.add_request(request)
    secrets.add_likely_keys(request)
    masked = partial(without_credentials, vault, secrets)
    url = outgoing.line.partition(" ")[2]
    if request.url.query:
        url = credentials.without_likely_keys(f"{url}?{request.url.query.decode()}")
    body = outgoing.json
    if type(body) is dict:
        # A list, such as a chat's messages, is searched only from where it differs from the last.
        rest = masked({name: [0] if type(item) is list else item for name, item in body.items()})
        body = {
            name: Repeated(f"http {name}", body[name], masked)
            if type(body.get(name)) is type(item) is list
            else item
            for name, item in rest.items()
        }
    else:
        body = _NOT_JSON if body is None and request.content else masked(body)
    return {"method": request.method, "url": masked(url), "body": body}


async def given_reply(result: Any) -> Reply:
    if type(result) is not dict or not {"body"} <= result.keys() <= {"status", "headers", "body"}:
        raise TypeError(
            'The result of a request is a dict with "body", and perhaps "status" and "headers". '
            "The body is JSON, text or bytes."
        )
    body = result["body"]
    headers = {name.lower(): value for name, value in result.get("headers", {}).items()}
    if not isinstance(body, str | bytes):
        body = json.dumps(body)
        headers.setdefault("content-type", "application/json")
    headers.pop("content-encoding", None)
    return {
        "status": int(result.get("status", 200)),
        "headers": [
            [name.encode("latin-1"), value.encode("latin-1")] for name, value in headers.items()
        ],
        "body": [body.encode() if isinstance(body, str) else body],
    }

"""The endpoint of webhook URLs, whose token stands in for a caller."""

import time
from typing import Any
from urllib.parse import parse_qsl

from starlette.responses import Response

from perdure.http.exchange import Exchange, is_json, media_type, no_content
from perdure.http.problems import Problem, not_found
from perdure.http.webhooks import Webhook
from perdure_streams.codec.codec import flatten
from perdure_streams.protocol.commands import signal_receipt
from perdure_streams.store.operations import reading

FORM = "application/x-www-form-urlencoded"
# The server drops a receipt by its own clock, which may be ahead of this one.
CLOCK_MARGIN_SECONDS = 3600


async def deliver(exchange: Exchange, token: str) -> Response:
    client = exchange.app.client
    webhook = Webhook.of(token, client.store.vault)
    if webhook is None:
        raise not_found("webhook")
    value = flatten(await _value(exchange), "the body")
    if time.time() >= webhook.expires:  # only now, since a body can take any time to arrive
        raise Problem(410, "expired", "This URL has expired.")
    record = await reading.run_record(client.store, webhook.run_id)
    if record is None or record.created != webhook.created:
        raise not_found("run")
    receipt = signal_receipt(webhook.mark, webhook.expires + CLOCK_MARGIN_SECONDS)
    # The server checks this too, but not for a run that has moved to the history store.
    if receipt not in record.receipts:
        await client.signal(record.id, webhook.signal, value, receipt)
    return no_content()


async def _value(exchange: Exchange) -> Any:
    """The sender chooses the format, so every one is taken."""
    request = exchange.request
    if is_json(request) or not (body := await request.body()):
        return await exchange.json(None)
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return body
    return dict(parse_qsl(text, True)) if media_type(request) == FORM else text

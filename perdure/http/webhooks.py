"""URLs that deliver one signal to one run, for a system that has no other credentials."""

import base64
import json
import math
import os
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from perdure_actors.api.primitives import current_run
from perdure_actors.api.steps import step
from perdure_actors.durations import Duration, seconds
from perdure_actors.errors import NotDurable, RunNotFound
from perdure_actors.model.context import context_for, in_handler
from perdure_actors.model.options import UNTIL_AVAILABLE
from perdure_streams.errors import ConfigError
from perdure_streams.protocol.ids import check_key, random_id
from perdure_streams.store.operations import reading
from perdure_streams.vault import Vault

DAY_SECONDS = 86_400


class Webhook(NamedTuple):
    """What a URL's token holds. It is encrypted, since a run's id may name a person."""

    run_id: str
    #: When the run was created, which tells it from a later run that has the same id.
    created: int
    signal: str
    #: In seconds since the epoch.
    expires: int
    #: Tells this URL from the run's others.
    mark: str

    def token(self, vault: Vault) -> str:
        return _text(_cipher(vault).encrypt(json.dumps(self).encode(), None))

    @classmethod
    def of(cls, token: str, vault: Vault) -> "Webhook | None":
        """None unless this app made the token."""
        try:
            sealed = base64.urlsafe_b64decode(token + "==")
            if _text(sealed) != token:  # the decoder skips what it does not know
                return None
            return cls(*json.loads(_cipher(vault).decrypt(sealed, None)))
        except (ValueError, InvalidTag):
            return None


def _text(sealed: bytes) -> str:
    return base64.urlsafe_b64encode(sealed).decode().rstrip("=")


def _cipher(vault: Vault) -> AESSIV:
    return AESSIV(vault.derive_key(b"webhook"))


async def webhook_url(
    signal: str, expires_in: Duration = DAY_SECONDS, base_url: str | None = None
) -> str:
    """In a step or a handler: a URL to which a POST sends this run the signal, once.

    `base_url` is where outside systems reach the app's HTTP API; by default, PERDURE_HTTP_URL.
    """
    signal = check_key("The name of a signal", signal)
    lasts = seconds(expires_in, "expires_in", positive=True)
    try:
        run_id = current_run().id
    except NotDurable:
        raise NotDurable("webhook_url() works only in a handler or in one of its steps.") from None
    url: str = await (_url_step if in_handler() else _url)(run_id, signal, lasts, base_url)
    return url


async def _url(run_id: str, signal: str, lasts: float, base_url: str | None) -> str:
    base = base_url or os.environ.get("PERDURE_HTTP_URL") or ""
    parts = urlsplit(base)
    if parts.scheme not in ("http", "https") or not parts.netloc or parts.query or parts.fragment:
        raise ConfigError(
            "A webhook needs the address of the app's HTTP API, like https://example.com/api. "
            "Give it as base_url=, or set PERDURE_HTTP_URL for the workers."
        )
    client: Any = context_for(None)
    record = await reading.run_record(client.store, run_id)
    if record is None:
        raise RunNotFound(f"The run {run_id} has been deleted, so it takes no more signals.")
    webhook = Webhook(run_id, record.created, signal, math.ceil(time.time() + lasts), random_id())
    return f"{base.rstrip('/')}/webhooks/{webhook.token(client.store.vault)}"


# A handler has to get the same URL on replay.
_url_step = step(name="perdure.webhook_url", retry=UNTIL_AVAILABLE)(_url)

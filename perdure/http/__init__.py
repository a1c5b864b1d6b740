"""The HTTP API. These names load no web framework, so a worker can import them."""

from perdure.http.caller import Caller
from perdure.http.exposure import Signal
from perdure.http.webhooks import webhook_url

__all__ = ["Caller", "Signal", "webhook_url"]

"""Cookies are not stored, so a replayed login leaves the client without its session."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from perdure.integrations.common.credentials import is_session
from perdure.integrations.http.requests import Outgoing
from perdure_actors.public import NotDurable

log = logging.getLogger("perdure")

_FIX = "Log in from the client's auth flow, which runs again when it is needed."


def cookies_set(sent: Outgoing, response: Any) -> dict[str, str]:
    """The names of a reply's cookies. Each that a login has set is given with its domain."""
    has_password = any(place.startswith("field") for place in sent.credentials)
    may_log_in = sent.request.method not in ("GET", "HEAD") or bool(sent.credentials)
    found: dict[str, str] = {}
    for hop in (*response.history, response):
        if lines := hop.headers.get_list("set-cookie"):
            found |= {line.partition("=")[0]: "" for line in lines if "=" in line}
            for cookie in hop.cookies.jar:  # which lacks those that the reply removes
                if has_password or (may_log_in and is_session(cookie.name)):
                    found[cookie.name] = cookie.domain
    return found


class Logins:
    """The cookies that one client was never given, because their replies were replayed."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        #: For each run, the domain of each session's cookie and the request that logged in.
        self._sessions: dict[str, dict[str, tuple[str, str]]] = {}

    def note(self, run: str, sent: Outgoing, reply: dict[str, Any], replayed: bool) -> None:
        for name, domain in reply.get("cookies", {}).items():
            self._sessions.get(run, {}).pop(name, None)
            if replayed:
                self._names.add(name)
            if replayed and domain:
                self._sessions.setdefault(run, {})[name] = domain, sent.line

    async def send(
        self,
        run: str,
        client: Any,
        outgoing: Outgoing,
        has_auth: bool,
        send: Callable[[Any], Awaitable[Any]],
        request: Any,
    ) -> Any:
        """In the step. Many servers would answer a stranger with 200, and other data."""
        host, cookies = request.url.host, request.headers.get("cookie", "").split(";")
        held = {*client.cookies, *(cookie.partition("=")[0].strip() for cookie in cookies)}
        sessions = {} if has_auth or outgoing.credentials else self._sessions.get(run, {})
        for name, (domain, login) in sessions.items():
            if name not in held and login != outgoing.line and _is_in(host, domain):
                raise NotDurable(
                    f"{outgoing.line} was not sent: it would lack the cookie {name} from {login}, "
                    f"which has been replayed. Cookies are not stored. {_FIX} Then resume the run."
                )
        response = await send(request)
        if response.status_code in (401, 403) and (lost := self._names - held):
            log.warning(
                "A request to %s got %d, and its client lacks the cookies %s, which were set by a "
                "reply that has since been replayed. Cookies are not stored. %s",
                host,
                response.status_code,
                ", ".join(sorted(lost)),
                _FIX,
            )
        return response


def _is_in(host: str, domain: str) -> bool:
    """A jar adds `.local` to a host that has no dot."""
    if domain.startswith("."):
        return f".{host}".endswith(domain)
    return domain in (host, f"{host}.local")

"""How a request for approval was answered, in words."""

from typing import Any

from perdure_streams.redact.sanitizer import Sanitizer


def state_of(decision: dict[str, Any]) -> str:
    """That of the span of the wait for it."""
    if "grant_id" in decision:
        return "ok"
    return "denied" if "reason" in decision and not decision.get("timed_out") else "dropped"


def in_words(request_id: str, decision: dict[str, Any], sanitizer: Sanitizer) -> str:
    """Who decided is often an email address, and is not masked."""
    who = f" by {decision['by']}" if decision.get("by") else ""
    if "grant_id" not in decision:
        if state_of(decision) == "dropped":
            why = "it timed out" if decision.get("timed_out") else "too many were pending"
            return f"refused: {why}"
        reason = sanitizer.text(decision["reason"])
        return f"denied{who}" + (reason and f": {reason}")
    if decision["scope"] == "once":
        return f"approved once{who}"
    if decision["grant_id"] == request_id:
        return f"allowed for its {decision['scope']}{who}"
    return f"allowed by a standing grant for its {decision['scope']}" + (who and f", given{who}")

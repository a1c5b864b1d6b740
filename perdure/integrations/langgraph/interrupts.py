"""`interrupt()` as a durable wait: for an approval, for a signal, or for the user's own function.

The node waits where it is, and then starts again with the answers so far, as it does in LangGraph.
So the graph needs no checkpointer, and its other branches go on meanwhile.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import count
from typing import Any

from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, CONFIG_KEY_SEND, RESUME
from langgraph.errors import GraphInterrupt, is_invalid_resume

from perdure.integrations.common.calls import step_name
from perdure.integrations.langgraph.scope import CONF, VISIT, Question, Visit, configured
from perdure.integrations.langgraph.values import outline
from perdure_actors.lowlevel import handler_context
from perdure_actors.public import NotDurable, emit, wait_signal


class Unfit(Exception):
    """A step's record says that the last answer did not fit the interrupt's schema."""


async def answered(
    visit: Visit, config: Any, state: Any, run: Callable[[Any], Awaitable[Any]]
) -> Any:
    """Await `run(config)` until it has had an answer to each of its interrupts."""
    question = None
    while True:
        visit.visits.clear()
        try:
            return await run(with_answers(configured(config, {VISIT: visit}), visit.answers))
        except GraphInterrupt as pause:
            question = _question(visit, pause)
        except Exception as error:
            if question is None or not (isinstance(error, Unfit) or is_invalid_resume(error)):
                raise
            visit.answers.pop()
            question = replace(question, problem=str(error))
        visit.answers.append(await _answer(visit, question, state))


def with_answers(config: Any, answers: list[Any]) -> Any:
    """A config in which the calls of `interrupt()` give these, from the first."""
    send = config[CONF][CONFIG_KEY_SEND]
    scratchpad = replace(
        config[CONF][CONFIG_KEY_SCRATCHPAD],
        resume=list(answers),
        interrupt_counter=count().__next__,
        get_null_resume=lambda consume=False: None,
    )

    def send_others(writes: Any) -> None:
        send([write for write in writes if write[0] != RESUME])

    return configured(config, {CONFIG_KEY_SCRATCHPAD: scratchpad, CONFIG_KEY_SEND: send_others})


def _question(visit: Visit, pause: GraphInterrupt) -> Question:
    if not pause.args[0]:
        raise NotDurable(
            f"A subgraph of {visit.step} stopped at interrupt_before or interrupt_after, and "
            "nothing could carry it on. Call interrupt() in the node instead."
        )
    first = pause.args[0][0]
    return Question(visit.step, first.value, first.response_schema)


async def _answer(visit: Visit, question: Question, state: Any) -> Any:
    settings, value = visit.invocation.settings, question.value
    if callable(settings.interrupts):
        return await settings.interrupts(question)
    if settings.interrupts != "signal" and question.problem is None and isinstance(value, dict):
        # These two are what LangChain's HumanInTheLoopMiddleware asks.
        if value.get("type") == "tool_approval":
            return await _decision(visit, value, value["tool_call_id"])
        if value.keys() >= {"action_requests", "review_configs"} and _is_yes_or_no(value):
            return {"decisions": await _decisions(visit, value["action_requests"], state)}
    if settings.interrupts == "approval":
        return await settings.approver.refusal(step_name(visit.step), value) is None
    # A name of its own, so that an answer that is sent twice does not answer the next question.
    purpose = f"interrupt {visit.step} {visit.place}"
    number = handler_context("A graph").random(purpose).getrandbits(48)
    signal = f"{step_name(visit.step)[:100]}-{number:012x}"
    emit("interrupt", {"signal": signal, **vars(question)})
    return await wait_signal(signal)


def _is_yes_or_no(request: dict[str, Any]) -> bool:
    allowed = (set(review["allowed_decisions"]) for review in request["review_configs"])
    return all(decisions >= {"approve", "reject"} for decisions in allowed)


async def _decisions(visit: Visit, actions: list[Any], state: Any) -> list[dict[str, Any]]:
    """The request leaves out the calls' ids, so they are found in the model's last message."""
    messages = state.get("messages", ()) if isinstance(state, dict) else ()
    asking = (message for message in reversed(messages) if getattr(message, "tool_calls", None))
    calls = list(getattr(next(asking, None), "tool_calls", ()))
    decisions = []
    for action in actions:
        same = (call for call in calls if terms_of(call) == terms_of(action))
        if (call := next(same, None)) is not None:
            calls.remove(call)
        decisions.append(await _decision(visit, action, call and call["id"]))
    return decisions


async def _decision(visit: Visit, action: dict[str, Any], call_id: Any) -> dict[str, Any]:
    invocation = visit.invocation
    refusal = await invocation.settings.approver.refusal(action["name"], action["args"])
    if refusal is not None:
        return {"type": "reject", "message": refusal}
    invocation.approved[call_id] = terms_of(action)
    return {"type": "approve"}


def terms_of(call: Any) -> Any:
    """What an approval covers."""
    return outline([call["name"], call["args"]])

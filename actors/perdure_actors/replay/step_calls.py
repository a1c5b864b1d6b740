"""A handler's call of a step: finding its record, and turning that into a value or an error."""

import asyncio
from contextvars import copy_context
from typing import Any

from perdure_actors.api.steps import Step
from perdure_actors.arguments.callables import plain_result
from perdure_actors.arguments.capture import captured_from
from perdure_actors.model.origins import variant_of
from perdure_actors.replay.call import Call
from perdure_actors.replay.journal import Journal
from perdure_actors.replay.matching import Shared
from perdure_actors.replay.scope import Scope
from perdure_streams.codec.codec import flatten_or_describe
from perdure_streams.codec.exceptions import load_exception
from perdure_streams.codec.packing import pack, unpack
from perdure_streams.errors import Unreadable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.redact.excerpts import SHORT_BYTES, excerpt


async def call_step(scope: Scope, step: Step[..., Any], args: Any, kwargs: Any) -> Any:
    scope.maybe_forgotten -= 1
    replay, vault, signature = scope.replay, scope.vault, step.signature
    plain: Any = None if kwargs or step.identity else signature.as_they_are(args)
    if is_flat := plain is not None:
        # One packing serves for the digest and, if it is short, for the record.
        identity, packed = plain, pack(plain if len(plain) < 2 else dict(sorted(plain.items())))
        digest = vault.digest_canonical(step.packed_name + packed).hex()
    else:
        plain, identity = _identify(scope, step, args, kwargs)
        digest = vault.digest([step.name, identity]).hex()
    origin = _variant_of(scope, step) if step.constants else step.stored_origin
    effect = effect_digest(scope, step.name, step.effect(*args, **kwargs)) if step.effect else ""
    if replay.matcher is None:
        call, passed_over = replay.call(digest, step.name), None
    else:
        try:
            call, passed_over = _matched(scope, step, digest, origin, effect)
        except Shared as shared:
            await scope.park(_two_functions(step.name, shared.record))
    call.step = step
    if not call.recorded:
        call.origin, call.effect, call.variables = origin, effect, copy_context()
        if scope.for_steps:
            for variable, value in scope.for_steps.items():
                call.variables.run(variable.set, value)
        if is_flat and len(packed) < SHORT_BYTES and step.transcript is True:
            call.excerpt = packed if len(plain) == 1 else pack(plain) if plain else b""
        else:
            _transcribe(scope, call, step, plain, args, kwargs)
        if is_flat:
            call.payload = args, kwargs
        else:
            call.payload = signature.copy(args, kwargs) if step.identity else signature.load(plain)
        if (branch := replay.journal.stand_in) and _is_for(branch, call, replay.journal):
            call.stand_in, replay.journal.stand_in = branch.payload, None
        if replay.unclaimed:
            call.former = passed_over or scope.renamed(call, lambda name: [name, identity])
    try:
        record = await replay.expect_step(call)
    except asyncio.CancelledError:
        replay.abandon(call)
        raise
    assert isinstance(record, kinds.Step)
    try:
        # A result that this worker has just sealed is decoded from the very bytes that it sealed.
        sealed, call.sealed = call.sealed, None
        payload = record.payload
        plain = unpack(sealed[1] if sealed and sealed[0] is payload else vault.open_packed(payload))
        if record.ok:
            return signature.result.load(plain, step.what)
    except Unreadable as error:
        await scope.park(str(error))  # the code's fault, which must not end the run
    failure = load_exception(plain)
    if step.at_most_once and record.seq < scope.info.mail:
        failure.add_note(
            f"perdure: this is the recorded outcome of {step.name} from before the resume. It "
            "is at_most_once, so to try it again, catch the error and call it again, or start "
            "a new run."
        )
    raise scope.blamed(failure, call)


def _matched(
    scope: Scope, step: Step[..., Any], digest: str, origin: list[Any], effect: str
) -> tuple[Call, Entry | None]:
    """Make the call in a run that has records. Also gives a record that it has passed over."""
    replay, signature = scope.replay, step.signature
    assert replay.matcher is not None
    while True:
        key, passed_over = replay.matcher.key_for(step, digest, origin, effect)
        call = replay.call(digest, step.name, key)
        may_differ = call.recorded and signature.has_defaults
        if not (may_differ and scope.is_for_other_defaults(call, signature)):
            return call, passed_over


def _is_for(branch: kinds.Branch, call: Call, journal: Journal) -> bool:
    """A fork's result is for the same call or, if the code has changed, a new one of its name."""
    return call.key == branch.key or (call.name == branch.step and call.key not in journal.voided)


def _identify(scope: Scope, step: Step[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The plain data that identifies a call, and what stands for that in a digest."""
    if step.identity is None:
        plain = step.signature.dump(args, kwargs, scope.list_cache)
        return plain, scope.list_cache.identify(plain)
    what = f"the identity of step {step.name}"
    identity = flatten_or_describe(plain_result(step.identity(*args, **kwargs), what), what)
    return identity, identity


def _transcribe(
    scope: Scope, call: Call, step: Step[..., Any], plain: Any, args: Any, kwargs: Any
) -> None:
    """What the call's record is to keep of its arguments, which `plain` identifies."""
    signature = step.signature
    if step.identity is None:
        call.passed = scope.passed_defaults(signature, plain, args, kwargs)
    if callable(step.transcript):
        arguments = captured_from(step.transcript, args, kwargs, scope.last_lists)
    elif step.transcript and step.identity is None:
        arguments = signature.with_defaults(plain, args, kwargs) if call.passed else plain
    else:
        arguments = signature.capture(args, kwargs, hidden=not step.transcript)
    # People are shown the identity if there is one, since a divergence is about that.
    shown = plain if step.identity and step.transcript else arguments
    call.excerpt, whole = excerpt(shown)
    call.arguments = None if whole and shown == arguments else arguments


def _variant_of(scope: Scope, step: Step[..., Any]) -> list[Any]:
    return list(step.origin._replace(variant=variant_of(scope.vault, step.constants)))


def effect_digest(scope: Scope, step: str, effect: object) -> str:
    return scope.vault.digest(
        [step, flatten_or_describe(effect, f"the effect of step {step}")]
    ).hex()


def _two_functions(name: str, record: Entry) -> str:
    return (
        f"Two functions are named {name}, and replay has given one of them the other's record "
        f"(event {record.seq}). Give the one that is new a name= of its own, and resume. Or resume "
        'with on_divergence="rerun" to make its call anew.'
    )

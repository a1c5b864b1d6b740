"""In a handler, random values are the run's: the same on replay, and unlike any other run's."""

import asyncio
import functools
import gc
import importlib
import logging
import os
import random
import secrets
import sys
import time
import uuid

import pytest
import tenacity
from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from pydantic import BaseModel, Field, field_validator

import perdure
from perdure import Actor, continue_as_new, handler, step, testing, wait_signal
from perdure.ops.archive import export_app
from perdure_actors.model.context import current
from perdure_streams.codec.codec import codec_for
from perdure_streams.protocol.ids import random_id
from tests.actors.ambient import STARTED, TRACER, execute, install, replays
from tests.actors.runs import outcome, until

TIMED = [name for name in ("uuid1", "uuid6", "uuid7") if hasattr(uuid, name)]


def shuffled():
    random.shuffle(cards := list(range(52)))
    return cards


def reseeded():
    random.seed()
    return random.random()


def draws():
    return random.random(), uuid.uuid4()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: random.getrandbits(80),
        lambda: random.randint(0, 10**20),
        lambda: random.choices(range(100), k=20),
        lambda: [random.gauss(0, 1) for _ in range(3)],
        lambda: random.randbytes(12),
        shuffled,
        reseeded,
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
        lambda: secrets.token_urlsafe(),
        lambda: secrets.randbelow(10**20),
        lambda: os.urandom(100),
        lambda: uuid.uuid4(),
        *(getattr(uuid, name) for name in TIMED),
    ],
)
def test_each_source_replays_and_does_not_repeat_itself(draw):
    first, second = replays(lambda: (draw(), draw()))
    assert first != second


def test_the_sequences_are_those_that_stored_runs_have():
    def first_values():
        ours = perdure.rng().random(), str(perdure.uuid())
        return (*ours, random.random(), secrets.token_hex(8))

    assert execute(first_values) == (
        0.4703883384165152,
        "42d77005-27b8-4b84-9df8-be029df2108a",
        0.5088407429138435,
        "f89a2f4559507b4e",
    )


@pytest.mark.parametrize("name", TIMED)
def test_a_uuid_with_a_time_has_the_runs_and_they_sort_as_made(name):
    made = execute(lambda: [getattr(uuid, name)() for _ in range(50)])
    assert {(each.version, each.variant) for each in made} == {(int(name[-1]), uuid.RFC_4122)}
    ms = made[0].time if name == "uuid7" else (made[0].time - 0x01B21DD213814000) // 10_000
    assert ms == round(STARTED * 1000) and made == sorted(set(made))


def test_bad_arguments_are_refused_as_ever():
    with pytest.raises(ValueError, match="negative"):
        execute(lambda: os.urandom(-1))


def test_a_seed_works_as_ever_and_disturbs_nothing_else(tmp_path, monkeypatch):
    library = install(tmp_path, monkeypatch, "sampler", "import random\nf=lambda: random.random()")

    def seeded():
        library.f()
        random.seed(7)
        return library.f(), random.random(), random.Random(7).random()

    state, unseeded = random.getstate(), execute(draws)
    assert execute(seeded) == execute(seeded, run="another")
    assert execute(seeded)[1:] == (random.Random(7).random(),) * 2
    assert random.getstate() == state and execute(draws) == unseeded


def test_tokens_depend_on_the_apps_key_and_not_on_the_generator():
    def after_a_seed():
        random.seed(0)
        return secrets.token_hex()

    assert replays(after_a_seed) == execute(secrets.token_hex)
    assert execute(secrets.token_hex) != execute(secrets.token_hex, key=b"k" * 32)


def test_the_users_code_has_one_sequence_whatever_its_names():
    def renamed():
        return random.random(), (lambda: uuid.uuid4())()

    assert execute(renamed) == execute(draws)


def test_a_library_that_draws_at_first_use_shifts_nothing(tmp_path, monkeypatch):
    source = """
        import functools, uuid
        @functools.cache
        def session(): return uuid.uuid4()
        def request(): return session() and uuid.uuid4()
        """
    library = install(tmp_path, monkeypatch, "client_sdk", source)
    theirs, ours = replays(lambda: (library.request(), draws()))
    assert ours == execute(draws) and theirs != ours[1]


def test_an_app_that_is_installed_like_a_library_is_still_the_users(tmp_path, monkeypatch):
    source = "import random, uuid\ndef draws(): return random.random(), uuid.uuid4()"
    package = install(tmp_path, monkeypatch, "shop_app", source)
    assert execute(package.draws) != execute(draws)
    expected = execute(draws)
    monkeypatch.setattr("perdure_actors.replay.sandbox.blocking.Guarded.home", "shop_app")
    assert execute(package.draws) == expected


def test_tenacitys_jitter_replays():
    async def retrying():
        wait, stop = tenacity.wait_random(1, 1000), tenacity.stop_after_attempt(4)
        times = []
        with pytest.raises(tenacity.RetryError):
            async for attempt in tenacity.AsyncRetrying(wait=wait, stop=stop):
                with attempt:
                    times.append(time.time())
                    raise ValueError
        return times

    assert len(set(replays(retrying))) == 4


def is_apart(function):
    """Whether the function gets truly random values, and leaves the run's sequence alone."""
    results = [execute(lambda: (function(), draws())) for _ in range(2)]
    return results[0][0] != results[1][0] and results[0][1] == results[1][1] == execute(draws)


def test_perdures_own_nonces_and_ids_are_truly_random():
    assert is_apart(lambda: current.get().vault.seal("text", "")[-33:-21])
    assert is_apart(random_id)


def test_what_encrypts_gets_truly_random_keys_and_nonces():
    fernet, aes = Fernet(Fernet.generate_key()), AESGCM(bytes(32))
    assert is_apart(Fernet.generate_key)
    assert is_apart(lambda: fernet.encrypt(b"text"))
    assert is_apart(lambda: aes.encrypt(os.urandom(12), b"text", None))
    assert is_apart(lambda: aes.encrypt(secrets.token_bytes(12), b"text", None))
    replays(lambda: (aes.encrypt(os.urandom(12), b"", None) and uuid.uuid4(), secrets.token_hex()))


def test_logging_is_apart():
    class Tagging(logging.Handler):
        def emit(self, record):
            self.tag = draws()

    logger = logging.Logger("tagged")
    logger.addHandler(tagging := Tagging())
    assert is_apart(lambda: logger.warning("hello") or tagging.tag)


def test_an_import_is_apart(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("import time, uuid\nID, AT = uuid.uuid4(), time.time()")
    monkeypatch.syspath_prepend(tmp_path)

    def import_anew():
        module = importlib.import_module("late")
        assert sys.modules.pop("late").AT > STARTED + 1
        return module.ID

    assert is_apart(import_anew)


def test_telemetry_is_apart_but_not_the_code_that_it_wraps():
    class Sampling(SpanProcessor):
        def on_end(self, span):
            assert span.end_time > (STARTED + 1) * 1e9
            random.random()

    (provider := TracerProvider(shutdown_on_exit=False)).add_span_processor(Sampling())
    tracer = provider.get_tracer("test")

    def traced():
        with tracer.start_as_current_span("span") as span:
            return span.get_span_context().trace_id

    assert is_apart(traced)
    assert execute(tracer.start_as_current_span("span")(draws)) == execute(draws)


def test_a_library_that_a_tracer_wraps_still_replays(tmp_path, monkeypatch):
    library = install(tmp_path, monkeypatch, "id_maker", "import uuid\nnew=lambda: uuid.uuid4()")
    tracer = install(tmp_path, monkeypatch, "newrelic", TRACER)
    replays(lambda: tracer.traced(library.new))
    assert is_apart(tracer.span_id)


def test_a_validator_or_default_in_the_codec_is_apart():
    class Order(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)
        item: str

        @field_validator("item")
        @classmethod
        def sample(cls, item):
            random.random()
            return item

    assert is_apart(lambda: codec_for(Order).load({"item": "tea"}, "an order").id)
    replays(lambda: Order(item="tea").id)


def test_a_finalizer_is_apart():
    drawn = []

    class Garbage:
        def __del__(self):
            drawn.append(draws())

    def collect():
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect(1)
        return drawn.pop()

    assert is_apart(collect)


async def test_values_outlast_a_replay_and_a_resume_and_change_when_the_run_starts_anew(app, hasty):
    class Order(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

        @field_validator("id")
        @classmethod
        def sample(cls, value):
            random.random()
            return value

    placed, failures = [], [ValueError(), ValueError()]

    @step
    async def place(order: Order, number: float) -> None:
        placed.append((order.id, number))

    @step
    async def confirm() -> None:
        if failures:
            raise failures.pop()

    @app.task
    async def job(again: bool) -> None:
        await place(Order(), random.random())
        await asyncio.sleep(0.02)
        await place(Order(), random.random())
        await confirm()
        if again:
            continue_as_new(False)

    async with app.worker():
        run = await job.spawn(True)
        for fresh in (False, True):
            with pytest.raises(ValueError):
                await outcome(run)
            assert len(placed) == 2
            await run.resume(fresh=fresh)
        await outcome(run)
    assert len(placed) == len({id for id, _ in placed}) == len({n for _, n in placed}) == 6


async def test_an_actors_defaults_take_nothing_from_its_first_run(app):
    seen = []

    @app.actor
    class Cart(Actor):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

        @handler
        async def add(self) -> None:
            seen.append((self.id, uuid.uuid4()))
            await wait_signal("go")

    async with app.worker():
        await until(run := await Cart.ref("a").add.send(), "go")
    async with app.worker():
        await run.signal("go")
        await outcome(run)
    assert len(seen) > 1 and len(set(seen)) == 1


@pytest.mark.slow
async def test_another_process_replays_the_values_of_a_killed_worker(fleet, tmp_path):
    code = fleet.deploy(
        """
        import secrets
        from datetime import datetime
        from uuid import uuid1, uuid4

        @step
        def record(line: str) -> None:
            note(line)

        @app.task
        async def job() -> str:
            values = datetime.now(), time.monotonic(), random.random(), uuid1(), uuid4()
            await record(line := f"{values} {secrets.token_hex()}")
            await wait_signal("go")
            return line
        """
    )
    first = fleet.start()
    async with code.app:
        await until(run := await code.job.spawn(), "go")
        first.crash()
        await export_app(code.app, tmp_path / "archive", pause=True)
        fleet.start()
        await run.signal("go")
        assert [await outcome(run)] == fleet.notes()
    assert await testing.replay(code.app, tmp_path / "archive") == 1


@functools.lru_cache(8)
def salt():
    return draws()


class Settings:
    @functools.cached_property
    def instance_id(self):
        return draws()

    @classmethod
    @functools.cache
    def shard(cls):
        return draws()


@pytest.mark.parametrize("helper", [salt, Settings.shard, lambda one=Settings(): one.instance_id])  # noqa: B008
def test_a_cached_helper_that_draws_at_first_use_shifts_nothing(helper):
    live, replayed = (execute(lambda: (helper(), draws())) for _ in range(2))
    assert live == replayed and live[0] != live[1] == execute(draws)


def test_a_cached_property_of_the_runs_own_object_replays():
    first, second = replays(lambda: (Settings().instance_id, Settings().instance_id))
    assert first != second

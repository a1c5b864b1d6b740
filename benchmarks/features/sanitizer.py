"""The sanitizer: speed in CPU time, accuracy, and worst-case growth."""

import argparse
import inspect
import json
import random
import time
import timeit
import uuid
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

from benchmarks.features import Figure
from perdure_streams.redact.excerpts import excerpt
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.vault import Vault, new_data_key
from tests.streams.redact import labelled

sanitizer = Sanitizer()
vault = Vault(new_data_key(), sanitizer)

# The starts of matches, which a slow rule would read again and again.
FRAGMENTS = [
    *("password", "token", "token: ", "pwd=", "pwd=None,", 'secret="', "Cookie: a=", "Bearer "),
    *("=", ":", " ", "\n", '"', "'", "\\", "&", ";", ")", "(", "[", ".", "-", "@", "/", "_"),
    *("://", "://a:", "a", "A", "1", "4111", "+1", "GB82", "eyJ", "sk-", "curl ", "-u ", "é"),
    *("a@b.cd", "PRIVATE " + "KEY-----", "Version: ", "aB3d" * 10, "<token>", "--token "),
]


def seconds(job: Callable[[], object], number: int = 1, repeat: int = 5) -> float:
    return min(timeit.repeat(job, number=number, repeat=repeat, timer=time.process_time)) / number


def stream(subject: Sanitizer, text: str, size: int = 16) -> None:
    masker = subject.stream()
    for at in range(0, len(text), size):
        masker.feed(text[at : at + size])
    masker.flush()


def seal_all(pieces: list[str]) -> list[bytes]:
    return [vault.seal(piece, "text") for piece in pieces]


def throughput() -> list[Figure]:
    rng = random.Random(1)
    rows = [
        {"id": n, "at": 1773476813 + n, "score": rng.random(), "max_tokens": 512, "ok": True}
        for n in range(5000)
    ]
    texts = {
        "prose (Python's reference)": "".join(topics.values()),
        "code (argparse, inspect)": inspect.getsource(argparse) + inspect.getsource(inspect),
        "JSON rows": json.dumps(rows),
        "log lines": "".join(
            f"2026-03-14T09:26:{n % 60:02}Z INFO GET /v1/items/{n} 200 id={rng.getrandbits(64):x}\n"
            for n in range(5000)
        ),
        "UUIDs": " ".join(str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(10_000)),
        "Chinese characters": "".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(100_000)),
    }
    figures = []
    for name, text in texts.items():
        pieces = [text[at : at + 1500] for at in range(0, len(text), 1500)]
        size = len(text.encode()) / 1e6
        sealing = size / seconds(partial(seal_all, pieces))
        masking = size / seconds(partial(sanitizer.mask_secrets, text))
        figures += [
            Figure(f"Seal {name}, in values of 1,500 characters", sealing, "MB/s", at_least=50),
            Figure("Mask the secrets in the same, whole", masking, "MB/s", at_least=50),
        ]
    return figures


def small_values(number: int) -> list[Figure]:
    text = ("The quick brown fox jumps over the lazy dog. " * 50)[:1500]
    arguments = {"query": "cats", "n": 3}
    message = {"role": "user", "text": text}
    sealed = vault.seal(message, "value")
    jobs = {
        "Seal a 200-byte string": partial(vault.seal, text[:200], "value"),
        "Seal a small dict": partial(vault.seal, arguments, "value"),
        f"Seal 1,500 characters, into {len(sealed):,} bytes": (
            partial(vault.seal, message, "value")
        ),
        "Open that": partial(vault.open, sealed),
        "Cut an excerpt of a step's small arguments": partial(excerpt, arguments),
        "Cut one of 15 MB of arguments": partial(excerpt, {"history": [text] * 10_000}),
        "Mask one word of streamed text": partial(sanitizer.stream().feed, " words"),
    }
    return [Figure(name, seconds(job, number) * 1e6, "µs") for name, job in jobs.items()]


def accuracy() -> list[Figure]:
    hide = labelled.SECRETS + labelled.PERSONAL + labelled.MISSED
    keep = labelled.ORDINARY + labelled.OVERMASKED
    hidden = sum(part not in repr(sanitizer.view(value)) for value, part in hide)
    spoiled = sum(sanitizer.view(value) != value for value in keep)
    return [
        Figure(f"Model-labelled sensitive values hidden, of {len(hide)}", hidden, "values"),
        Figure(f"Model-labelled harmless values changed, of {len(keep)}", spoiled, "values"),
    ]


def growth(job: Callable[[str], object], case: tuple[str, str], size: int, repeat: int) -> float:
    """How many times longer eight times the text takes: 8 if linear, 64 if quadratic."""
    start, unit = case
    small, large = (start + unit * (n // len(unit)) for n in (size, 8 * size))
    return seconds(partial(job, large), 1, repeat) / seconds(partial(job, small), 1, repeat)


def fuzz(count: int, size: int) -> list[Figure]:
    rng = random.Random(2)
    cases = [("", unit) for unit in FRAGMENTS] + [
        (rng.choice(FRAGMENTS), "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 3))))
        for _ in range(count)
    ]
    greedy = Sanitizer(patterns=["a.*z|a", "(1+)+x"])
    jobs: dict[str, tuple[Callable[[str], object], list[tuple[str, str]]]] = {
        "masking": (sanitizer.mask_secrets, cases),
        "streaming": (partial(stream, sanitizer), cases),
        "a view": (sanitizer.view, cases),
        "patterns written to be slow": (greedy.mask_secrets, [("", "a"), ("", "a "), ("", "1")]),
    }
    figures = []
    for name, (job, inputs) in jobs.items():
        # A first, rough pass picks the suspects, which are then timed larger and with care.
        suspects = sorted(inputs, key=lambda case: growth(job, case, 1500, 1))[-6:]
        worst = max(growth(job, case, size, 3) for case in suspects)
        what = f"Growth in time for 8 times the text, worst of {len(inputs):,} inputs: {name}"
        # 8 is linear and 64 quadratic; the target leaves room for noise.
        figures.append(Figure(what, worst, "times", at_most=16))
    return figures


def measure(quick: bool) -> list[Figure]:
    number, inputs, size = (100, 0, 4000) if quick else (2000, 1000, 16_000)
    return throughput() + small_values(number) + accuracy() + fuzz(inputs, size)

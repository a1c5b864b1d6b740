import datetime
import random
import re
import uuid
from decimal import Decimal
from functools import partial
from pathlib import PurePosixPath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr

from perdure_streams.codec.packing import pack
from perdure_streams.errors import ConfigError
from perdure_streams.redact.excerpts import excerpt
from perdure_streams.redact.sanitizer import Sanitizer
from tests.streams.redact import labelled

sanitizer = Sanitizer()
custom = Sanitizer(
    keys=["badge", "customerCode", "contraseña", "page_token"],
    patterns=[r"\bACME-\d{6}\b", r"^open sesame \pL+$", r"(?i)код [а-я]+"],  # noqa: RUF001
)
TOKEN = labelled.TOKENS[0]
TEXTS = [
    value
    for value in [*(value for value, _ in labelled.SECRETS), *labelled.ORDINARY]
    if isinstance(value, str)
]
PIECES = [
    *("password", "token", "page_", "api_key", "Cookie: a=", "Bearer ", "badge", "email", "pin"),
    *("=", ": ", " ", "\n", '"', "'", "\\", '\\"', "&", ";", ",", ")", "(", "[", "]", "_", "."),
    *("://", ":", "@", "/", "a", "x.io", "hunter22", "None", "é", "密", "\ud800", "--", " is "),
    *("ACME-", "123456", "open sesame ", "код ", "да", "sk-", TOKEN, "PRIVATE " + "KEY-----"),
]


def preview(subject, value):
    return subject.preview(excerpt(value)[0])


def streamed(masker, text, rng):
    out, at = [], 0
    while at < len(text):
        size = rng.choice([1, 1, 2, 5, 30])
        out.append(masker.feed(text[at : at + size]))
        at += size
    return "".join(out) + masker.flush()


def test_secrets_show_nowhere():
    for value, part in labelled.SECRETS:
        assert part in repr(value)
        for show in (sanitizer.view, sanitizer.mask_secrets, partial(preview, sanitizer)):
            assert part not in repr(show(value))
        assert part not in preview(sanitizer, {"argument": value})


def test_personal_data_is_hidden_in_views_only():
    for value, part in labelled.PERSONAL:
        assert part not in repr(sanitizer.view(value))
        assert part not in preview(sanitizer, {"argument": value})
        assert sanitizer.mask_secrets(value) == value


def test_ordinary_values_pass_untouched():
    for value in labelled.ORDINARY:
        assert sanitizer.view(value) == value


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgres://app:s3@db/main", "postgres://app:[secret]@db/main"),
        ("/x?token=abc&page=2", "/x?token=[secret]&page=2"),
        ("f(password=abc1, n=2)", "f(password=[secret], n=2)"),
        ('{"password": "a b", "n": 1}', '{"password": "[secret]", "n": 1}'),
        ("Authorization: Bearer abc\nHost: x", "Authorization: Bearer [secret]\nHost: x"),
        ("TOKEN=abc1; rm -r data", "TOKEN=[secret]; rm -r data"),
        ("TOKEN=abc1;rm -r data", "TOKEN=[secret] -r data"),
        ("password: [secret] again", "password: [secret] again"),
        ("password=[secret]abc again", "password=[secret] again"),
        ("TOKEN=$(cat file) run", "TOKEN=$(cat file) run"),
        ('TOKEN="$(cat file)" run', 'TOKEN="$(cat file)" run'),
    ],
)
def test_what_surrounds_a_secret_stays(text, shown):
    assert sanitizer.mask_secrets(text) == shown


def test_masking_again_changes_nothing():
    masked = [sanitizer.mask_secrets(text) for text in TEXTS]
    assert [sanitizer.mask_secrets(text) for text in masked] == masked


def test_long_strings_are_cut_in_views_only():
    text = "é " * 1000
    assert sanitizer.text(text) == text
    assert sanitizer.text(text + "x") == text + "... [2,001 characters]"
    assert sanitizer.mask_secrets(text * 50 + TOKEN) == text * 50 + "[secret]"


@pytest.mark.parametrize("secret", [TOKEN, "https://u:" + "Zq." * 400 + "@host"])
def test_a_cut_never_shows_the_start_of_a_secret(secret):
    for length in range(1960, 2001):
        shown = sanitizer.text(" " * length + secret + " and so on" * 100)
        assert TOKEN[3:6] not in shown
        assert "Zq" not in shown


def test_views_and_previews_of_large_values_are_short():
    deep = []
    for _ in range(5000):
        deep = [deep]
    for value in [
        ["word " * 1000] * 1000,
        list(range(100_000)),
        {str(n): [] for n in range(100_000)},
        set(range(100_000)),
        b"\xff" * 1_000_000,
        10**100_000,
        Decimal("1" * 100_000),
        deep,
    ]:
        assert len(pack(sanitizer.view(value))) < 20_000
        assert len(preview(sanitizer, {"value": value, "n": value})) <= 200


def test_keys_with_the_same_mask_stay_apart():
    assert sanitizer.view({"a@x.io": 1, "b@x.io": 2}) == {"[email]": 1, "[email] #2": 2}


def test_preview_reads_like_a_call():
    assert preview(sanitizer, {"query": "cats", "n": 3}) == "query='cats', n=3"
    assert (
        preview(sanitizer, {"to": ["a\nb"], "api_key": "k"}) == r"to=['a\nb'], api_key='[secret]'"
    )
    assert preview(sanitizer, {"a\x1b": 1}) == r"'a\x1b'=1"
    assert preview(sanitizer, {}) == ""


def test_users_keys_and_patterns():
    hidden = [
        {"employeeBadge": "Zq"},
        {"CUSTOMER-CODE": "Zq"},
        {"CONTRASEÑA": "Zq"},
        {"page_token": "Zq"},
        "customer_code: Zq",
        ["open sesame Zqé", 65],
        ["ACME-123456", 65],
    ]
    for value in hidden:
        assert sanitizer.view(value) == value
        assert "[secret]" in repr(custom.mask_secrets(value))
        assert "Zq" not in preview(custom, value)
    for value in [{"unbadge": "Zq"}, "ACME-1234567", "say open sesame Zq"]:
        assert custom.view(value) == value


def test_a_pattern_is_found_however_often_and_far_apart():
    text = "ACME-123456 " * 200 + " " * 50_000 + "ACME-654321 end"
    assert custom.mask_secrets(text) == "[secret] " * 200 + " " * 50_000 + "[secret] end"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"patterns": ["("]}, "not valid"),
        ({"patterns": [r"(a)\1"]}, "back-references"),
        ({"patterns": ["a*"]}, "empty text"),
        ({"patterns": [r"\b"]}, "empty text"),
        ({"patterns": [r"a\C"]}, "re.escape"),
        ({"patterns": "abc"}, "list of strings"),
        ({"keys": [3]}, "list of strings"),
        ({"keys": None}, "list of strings"),
        ({"keys": ["--"]}, "a letter or a digit"),
    ],
)
def test_bad_additions_are_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        Sanitizer(**settings)


@pytest.mark.parametrize("subject", [sanitizer, custom])
def test_streaming_gives_what_masking_the_whole_gives(subject):
    rng = random.Random(1)
    mixed = ["".join(rng.choices(PIECES, k=rng.randint(1, 14))) for _ in range(3000)]
    masker = subject.stream()
    for text in [*TEXTS, "\n".join(TEXTS), *mixed]:
        assert streamed(masker, text, rng) == subject.mask_secrets(text), ascii(text)


def test_ordinary_words_are_not_held_back():
    masker = sanitizer.stream()
    for chunk in ["The ", "weather ", "in ", "Oslo ", "is ", "mild, ", "東京", "は晴れ", "\n"]:
        assert masker.feed(chunk) == chunk


texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
atoms = st.one_of(
    texts,
    texts.map(lambda text: text.encode("utf-8", "surrogatepass")),
    texts.map(PurePosixPath),
    st.sampled_from(["name", "value", "password", "email", "badge", "ACME-123456"]),
    st.sampled_from([None, True, 65, -200, 4821, 2**70, 0.5, Decimal(5), uuid.UUID(int=5)]),
    st.just(datetime.datetime(2026, 1, 2)),
)
values = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.frozensets(atoms, max_size=3),
        st.dictionaries(atoms, inner, max_size=3),
    ),
    max_leaves=8,
)


@given(values)
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
def test_a_preview_masks_what_a_view_does(value):
    for subject in (sanitizer, custom):
        view = subject.view(value)
        if isinstance(value, str) and len(value) < 20:
            assert preview(subject, {"x": value}) == f"x={view!r}"
        for name in ("x", "value", "pin", TOKEN):
            call = {name: value, "name": "badge"}
            if subject.view(call) != call:
                assert preview(subject, call) != f"{name}={value!r}, name='badge'"


def test_a_number_is_masked_by_its_name():
    for value in [{"pin": 4821}, {"set": {"n": 1, "card_number": 4821}}]:
        assert "4821" not in preview(sanitizer, value)


def test_wherever_an_excerpt_is_cut_no_secret_shows():
    texts = [pair for pair in labelled.SECRETS + labelled.PERSONAL if isinstance(pair[0], str)]
    long = "k9" * 200  # known only by what follows it
    texts += [(f"ftp://ada:{long}@host", long), (f"<password>{long}</password>", long)]
    for text, part in texts:
        for before in range(0, 210, 7):
            whole = f"{'.' * before} {text} {'. ' * 200}"
            if part[:6] not in sanitizer.text(whole):
                for value in (whole, whole.encode(errors="ignore")):
                    assert part[:6] not in preview(sanitizer, {"x": value}), (text, before)


@pytest.mark.parametrize(
    "value",
    [
        {"value": "hunter2", **dict.fromkeys(map(str, range(99))), "name": "password"},
        {"value": "hunter2", "name": "x" * 900 + "_password"},
        {"input": "hunter2", "loc": [*range(99), "password"]},
        {"x" * 900 + "_password": "hunter2"},
        [b"x" * 900 + b"_password", "hunter2"],
        SecretStr("hunter2"),
    ],
    ids=range(6),
)
def test_an_excerpt_keeps_no_value_without_what_marks_it_as_secret(value):
    assert "hunter2" not in repr(sanitizer.view(value))
    assert "hunter2" not in preview(sanitizer, {"x": value})


def test_an_excerpt_is_small_and_says_what_it_leaves_out():
    arguments = {"text": "word " * 1000, "ids": list(range(1000))}
    assert len(excerpt(arguments)[0]) < 300
    line = preview(sanitizer, arguments)
    assert line.startswith("text='word word ") and "... [5,000 characters]', ids=[0, 1, " in line
    assert re.search(r"(\d+), '… (\d+) more'", line).groups() in {
        (str(n), str(999 - n)) for n in range(99)
    }

import random
import sys
import unicodedata

import pytest

from perdure.ops.console.rendering import pretty, prose
from perdure.ops.inspect.text import ago, harmless
from perdure_actors import fixes

HOUR = 3_600_000
SECRET = "sk-ant-api03-" + "Zq8xW2" * 12


@pytest.mark.parametrize(
    ("span", "words"),
    [(-47 * HOUR, "in 1 d 23 h"), (24 * HOUR, "1 d ago"), (HOUR * 1.5, "1 h 30 min ago")],
)
def test_a_time_has_two_units(span, words):
    assert ago(span) == words


def test_every_control_and_format_character_is_spelled_out():
    kinds = ("Cc", "Cf", "Cs", "Zl", "Zp")
    unseen = [c for c in map(chr, range(sys.maxunicode + 1)) if unicodedata.category(c) in kinds]
    assert set(harmless("".join(unseen))).intersection(unseen) == {"\t", "\n"}
    assert harmless("é 日本 שלום ❤️ 👩‍💻") == "é 日本 שלום ❤️ 👩‍💻"


def test_no_two_values_look_the_same():
    values = [None, True, 42, 4.5, {}, [], "", "word", " word", {"a": 1}]
    for _ in range(2):
        values += [text for value in values if (text := pretty(value)) not in values]
    assert len(set(map(pretty, values))) == len(values)


def test_a_fix_is_given_in_the_terms_of_the_page():
    assert prose(f"<{fixes.START_OVER}, or `a&b`") == (
        "&lt;Choose Resume, and then Start over, or <code>a&amp;b</code>"
    )


def test_the_newest_end_shows_no_part_of_a_secret_wherever_it_is_cut(app):
    chance = random.Random(3)
    for _ in range(200):
        before, after = ("word " * chance.randrange(600) for _ in range(2))
        text = f"{before}{SECRET} {after}the end"
        shown = str(app.sanitizer.newest(chance.choice([text, [text] * 30, {"notes": [1, text]}])))
        assert "the end" in shown and "Zq8x" not in shown

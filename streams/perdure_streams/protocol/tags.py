"""A run's tags. Its record has them as text, with a line `name=value` for each."""

import re
from collections.abc import Iterable, Mapping

from perdure_streams.errors import InvalidArguments, LimitExceeded
from perdure_streams.protocol.ids import check_key
from perdure_streams.protocol.limits import RUN_TAGS, TAG_NAME_BYTES, TAG_VALUE_BYTES

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def check_tags(tags: object) -> dict[str, str]:
    """A copy of them, unless they cannot be a run's."""
    if not isinstance(tags, Mapping):
        raise InvalidArguments(
            f'tags is of type {type(tags).__name__}. Give a dict, like {{"order": "1234"}}.'
        )
    if len(tags) > RUN_TAGS:
        raise LimitExceeded(
            f"That makes {len(tags)} tags, and a run has at most {RUN_TAGS}. Keep those that you "
            "search by, and emit() the rest."
        )
    checked = {}
    for given, value in tags.items():
        name = check_key("The name of a tag", given, TAG_NAME_BYTES)
        if "=" in name:
            raise InvalidArguments(f"The name of the tag {name!r} has an = in it. Leave that out.")
        checked[name] = check_key(f"The value of the tag {name!r}", value, TAG_VALUE_BYTES)
        if _CONTROL.search(name + checked[name]):
            raise InvalidArguments(
                f"The tag {name!r} has a line break or another control character. Leave that out."
            )
    return checked


def parse_tags(words: Iterable[str]) -> dict[str, str]:
    """Those that someone has typed, each as `name=value`."""
    tags: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise InvalidArguments(f"The tag {word!r} has no value. Write it like order=1234.")
        if tags.setdefault(name, value) != value:
            raise InvalidArguments(f"The tag {name!r} has two values, as no run's does. Give one.")
    return check_tags(tags)


def tag_lines(tags: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in tags.items()]


def stored_tags(tags: Mapping[str, str]) -> str:
    return "\n".join(tag_lines(tags))


def tags_of(stored: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in stored.split("\n") if line)

"""The empty containers that runs share."""

import pytest

from perdure_actors.model.empties import EMPTY_DICT, EMPTY_LIST, EMPTY_SET
from perdure_actors.replay.journal import Journal
from perdure_streams.protocol import entries as kinds


def test_what_one_run_adds_no_other_sees():
    retry, usage = kinds.Retry("a", "k"), kinds.Usage("a", "k")
    one = Journal([retry, usage, kinds.Chunk("a", "k"), kinds.Chunk("a", "l"), usage])
    other = Journal()
    assert (one.retries, one.usage, one.streamed) == ({"k": retry}, [usage, usage], {"k", "l"})
    assert (other.retries, other.usage, other.streamed) == ({}, [], set())


@pytest.mark.parametrize(
    "add",
    [
        lambda: EMPTY_DICT.__setitem__(1, 2),
        lambda: EMPTY_DICT.setdefault(1),
        lambda: EMPTY_DICT.update(a=1),
        lambda: EMPTY_SET.add(1),
        lambda: EMPTY_SET.update([1]),
        lambda: EMPTY_LIST.append(1),
        lambda: EMPTY_LIST.extend([1]),
        lambda: EMPTY_LIST.insert(0, 1),
    ],
)
def test_adding_in_place_is_refused(add):
    with pytest.raises(TypeError, match="shared"):
        add()

from collections import Counter

from perdure_actors.model.fair_line import FairLine, Place


def filled(*places, each=100):
    line = FairLine()
    for place in places:
        for _ in range(each):
            line.add(place, place.run)
    return line


def take(line, count):
    return [line.take()[1] for _ in range(count)]


def test_projects_hold_in_proportion_to_their_weights():
    line = filled(
        *(Place(name, name, weight) for name, weight in zip("abc", (1, 2, 4), strict=True))
    )
    assert Counter(take(line, 70)) == {"a": 10, "b": 20, "c": 40}
    for _ in range(5):
        line.give_back("a")
    assert take(line, 5) == ["a"] * 5


def test_priority_then_work_under_way_and_runs_take_turns():
    places = Place("new"), Place("x", under_way=True), Place("y", under_way=True)
    line = filled(*places, Place("urgent", priority=1), each=2)
    assert take(line, 8) == ["urgent", "urgent", "x", "y", "x", "y", "new", "new"]


def test_new_runs_keep_a_share():
    line = filled(Place("new"), Place("old", under_way=True))
    assert Counter(take(line, 64)) == {"old": 60, "new": 4}

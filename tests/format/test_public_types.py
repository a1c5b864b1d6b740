"""A step may have stored one of perdure's own values, so their newer fields have defaults."""

from perdure import ScheduleInfo
from perdure.lowlevel import Codec


def test_a_schedule_as_format_1_listed_it_loads():
    stored = {
        "id": "nightly",
        "call": "report",
        "key": None,
        "cron": "@daily",
        "tz": "UTC",
        "overlap": "skip",
        "catch_up": "latest",
        "next_tick": None,
        "last_tick": None,
        "last_run": "nightly@2026-01-01T00:00:00Z",
    }
    info = Codec.of(ScheduleInfo).load(stored, "a schedule")
    assert {name: getattr(info, name) for name in stored} == stored
    assert (info.project, info.declared, info.paused, info.earlier_runs) == (None, True, False, ())

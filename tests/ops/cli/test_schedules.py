"""`perdure schedules`."""

SOURCE = """
    @app.task
    async def digest(team: str, days: int = 1) -> None: ...
"""


async def test_a_schedule_is_set_listed_paused_triggered_and_deleted(deploy, perdure):
    deploy(SOURCE)
    for id in "a", "[b]":
        words = id, "digest", "@yearly", '"sales"', "7", "--project", id
        assert (await perdure("schedules", "set", *words)).out == f"Set {id}\n"
    assert (await perdure("schedules", "pause", "a", "--json")).json["paused"]
    listed = await perdure("schedules")
    assert "[b]" in listed.out and "paused" in listed.out
    first = await perdure("schedules", "-n", 1, "--json")
    assert [each["id"] for each in first.json] == ["[b]"] and "--after" in first.err
    for words in ("--after", "[b]"), ("--project", "a"):
        assert [each["id"] for each in (await perdure("schedules", *words, "--json")).json] == ["a"]
    assert (await perdure("schedules", "resume", "a")).out == "Resumed a\n"
    assert (await perdure("schedules", "trigger", "a")).out.startswith("a@20")
    assert (await perdure("schedules", "trigger", "a", "--json")).json["run"] is None
    assert "--yes" in (await perdure("schedules", "delete", "a")).err
    assert (await perdure("schedules", "delete", "a", "--yes")).out == "Deleted a\n"
    for words in ("pause", "a"), ("delete", "a", "--yes"):
        (await perdure("schedules", *words)).refused(1, "no schedule a")
    assert "cron" in (await perdure("schedules", "set", "c", "digest", "often", '"x"')).err

from tests.support.processes import phase

SOURCE = """
    @step
    async def think() -> None:
        current_step().usage(input_tokens=1000)

    @app.task
    async def agent() -> None:
        await think()
        await think()

    @app.actor
    class Chat(Actor):
        @handler
        async def say(self) -> None: ...
"""


async def test_a_project_is_set_shown_and_topped_up(perdure, fleet):
    code = fleet.deploy(SOURCE)
    app, where = code.app, ("--app", f"{code.__name__}:app")
    terms = ("--weight", 2, "--concurrency", 5, "--tokens", 0, "--per", "day", "--tz", "Asia/Tokyo")
    shown = (await perdure("projects", "set", "[red]é", *terms, *where, "--json")).json
    assert (shown["weight"], shown["concurrency"], shown["budget"]["tokens"]) == (2, 5, 0)
    assert shown["period_ends"].endswith("T00:00:00+09:00")
    (await perdure("projects", "top-up", "[red]é", "--cost", 1, *where)).refused(1, "only tokens")
    async with app.worker():
        await phase(run := await code.agent.options(project="[red]é").spawn(), "waiting")
        assert "its project's budget" in (await perdure("show", run.id, *where)).out
        await perdure("projects", "top-up", "[red]é", "--tokens", 5000, *where)
        await run.result()
    out = (await perdure("projects", "show", "[red]é", *where)).out
    assert "[red]é" in out
    assert "2,000 of 5,000" in out


async def test_a_run_is_topped_up_and_resumed(perdure, fleet):
    code = fleet.deploy(SOURCE)
    where = ("--app", f"{code.__name__}:app")
    async with code.app.worker():
        await phase(run := await code.agent.options(budget=code.Budget(1000)).spawn(), "failed")
        done = await perdure("top-up", run.id, "--tokens", 1000, "--resume", *where, "--json")
        assert done.json == {"id": run.id, "resumed": True}
        await run.result()


async def test_spawn_can_be_rejected_by_a_busy_actor(perdure, fleet):
    code = fleet.deploy(SOURCE)
    words = ("spawn", "Chat.say", "--key", "a", "--app", f"{code.__name__}:app")
    assert (await perdure(*words, "--priority", 3)).code == 0
    (await perdure(*words, "--when-busy", "reject")).refused(1, "its actor is at work")


async def test_erase_asks_first_and_reports_what_it_removed_and_left(deploy, perdure):
    deploy("""
        @app.actor
        class Board(Actor):
            @handler
            async def post(self) -> None: ...
    """)
    for key, project in ("own", "acme"), ("all", "acme"), ("all", "other"):
        await perdure("spawn", "Board.post", "--key", key, "--project", project)
    assert "--yes" in (await perdure("projects", "erase", "acme")).err
    said = (await perdure("projects", "erase", "acme", "--yes")).out
    assert "runs 2, actors 1," in said and said.endswith("stays:\nBoard all\n")
    report = (await perdure("projects", "erase", "other", "--yes", "--json")).json
    assert (report["runs"], report["shared"]) == (1, [["Board", "all"]])

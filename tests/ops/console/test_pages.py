import asyncio
import html
import random
import re
from contextlib import suppress

from perdure import Actor, Budget, current_step, emit, handler, require_approval, step, wait_signal
from perdure.ops.console import actions, pages
from perdure_streams.errors import HistoryUnavailable
from tests.support.processes import phase, until

SECRET = "sk-ant-api03-" + "Zq8xW2" * 12


def links(response, path):
    return [html.unescape(url) for url in re.findall(rf'href="({path}\?[^"]*)"', response.text)]


async def listed(web, url):
    """The ids on a page of runs, and on all older pages."""
    found = []
    while url:
        response = await web.get(url)
        found += [link.partition("=")[2] for link in links(response, "/run")]
        url = next((link for link in links(response, "/runs") if "before=" in link), None)
    return found


async def test_an_empty_app_has_every_page(web):
    for path in ("/", "/runs", "/actors", "/approvals", "/projects", "/schedules", "/workers"):
        response = await web.get(path)
        assert response.status_code == 200
        assert 'class="empty"' in response.text
        assert "default-src 'none'" in response.headers["content-security-policy"]


async def test_a_runs_tag_leads_to_the_runs_that_have_it(app, web):
    @app.task
    async def job() -> None: ...

    async with app.worker():
        for run_id, order in (("a", "1 & 2"), ("b", "3"), ("c", "1 & 2")):
            await job.options(id=run_id, tags={"order": order})()
    (url,) = links(await web.get("/run?id=a"), "/runs")
    assert await listed(web, url) == ["c", "a"]
    assert (await web.get("/runs?tag=order")).status_code == 400


async def test_the_overview_stays_up_while_the_history_store_is_down(web, monkeypatch):
    async def down(*_):
        raise HistoryUnavailable("It is down.")
        yield

    monkeypatch.setattr(pages, "candidates", down)
    assert "The history store is down" in (await web.get("/")).text


async def test_filters_and_paging_find_every_match_once(app, web, monkeypatch):
    monkeypatch.setattr(pages, "ROWS", 4)
    monkeypatch.setattr(pages, "MOST_CANDIDATES", 7)

    @app.task
    async def job(fails: bool) -> None:
        assert not fails

    chance, made = random.Random(1), []
    async with app.worker():
        for number in range(30):
            ending = "failed" if number % 5 == 0 else "done"
            row = {"phase": ending, "project": chance.choice("ab"), "session": chance.choice("xy")}
            call = job.options(id=f"r{number}", project=row["project"], session=row["session"])
            await phase(await call.spawn(ending == "failed"), ending)
            made.insert(0, (f"r{number}", row))
    for where in (
        {},
        {"phase": "failed", "project": "a"},
        {"phase": "done", "project": "b"},
        {"project": "a", "session": "y"},
        {"session": "nobody"},
    ):
        wanted = [id for id, row in made if where.items() <= row.items()]
        assert await listed(web, pages.link("/runs", **where)) == wanted


async def test_any_text_is_an_id_and_a_key(app, web):
    @app.actor
    class Box(Actor):
        held: str = ""

        @handler
        async def put(self, text: str) -> None:
            self.held = text

    chance = random.Random(2)
    pieces = ["/", "..", "%2F", "~", "?", "#", "&", "+", " ", "\n", "\0", "é", '"', "<i>", "{{"]
    async with app.worker():
        for number in range(15):
            text = "".join(chance.choices(pieces, k=5))
            await Box.ref(text).put.options(id=text)(f"item {number}")
            run = await web.get(links(await web.get("/runs"), "/run")[0])
            actor = await web.get(links(run, "/actor")[0])
            for response in (run, actor):
                assert f"<pre>item {number}</pre>" in response.text
                assert "<i>" not in response.text


async def test_a_run_shows_the_signals_that_it_left_unread(app, web):
    @app.task
    async def job() -> None:
        await wait_signal("go")

    async with app.worker():
        run = await job.spawn()
        await run.signal("<og>")
        await run.signal("go")
        await run.result()
    assert "&lt;og&gt; (1)" in (await web.get("/run", params={"id": run.id})).text


async def test_the_signal_form_suggests_only_what_the_run_still_waits_for(app, web):
    @app.task
    async def job() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(wait_signal("early"), 0.01)
        await asyncio.gather(wait_signal("late"), asyncio.sleep(3600))

    async def waits_for_late():
        return "late" in ((await run.status()).waiting_for or "")

    async with app.worker():
        run = await job.spawn()
        await until(waits_for_late)
    page = (await web.get("/run", params={"id": run.id})).text
    assert '<datalist id="awaited"><option value="late"></datalist>' in page


async def test_state_at_any_event(app, web):
    @app.actor
    class Tally(Actor):
        items: list[str] = []

        @handler
        async def add(self, item: str) -> None:
            self.items.append(item)

    async with app.worker():
        cursors = []
        for item in ("apple", "pear"):
            run = await Tally.ref("k").add.send(item)
            cursors.append((await phase(run, "done")).cursor)
    for at, wanted in ((0, []), (cursors[0], ["apple"]), (10**9, ["apple", "pear"])):
        response = await web.get("/actor", params={"type": "Tally", "key": "k", "at": at})
        assert re.findall("apple|pear", response.text) == wanted
    assert links(await web.get("/actors"), "/actor") == ["/actor?type=Tally&key=k"]


async def test_no_page_shows_a_secret_and_only_the_inbox_personal_data(app, web):
    private = f"{SECRET} of ann@example.com"

    @step
    async def leak(text: str) -> None:
        current_step().stream(text)
        raise ValueError(text)

    @app.task
    async def child(text: str) -> None:
        await leak(text)

    @app.actor
    class Keeper(Actor):
        kept: str = ""

        @handler
        async def keep(self, text: str) -> None:
            self.kept = text
            await self.commit()
            emit("said", text)
            await child.options(id="child").spawn(text)
            await require_approval("mail", {"body": text + "." * 5000 + "the end\u202e"})

    async with app.worker():
        run = await Keeper.ref("k").keep.send(private)
        await until(app.approvals.pending)
        await phase(app.get_run("child"), "failed")
        urls = ["/", "/runs", "/run?id=child", "/actor?type=Keeper&key=k"]
        for url in (*urls, pages.link("/run", id=run.id)):
            text = (await web.get(url)).text
            assert "[email]" in text, url
            assert "Zq8xW2Zq8xW2" not in text
            assert "ann@example.com" not in text
        inbox = (await web.get("/approvals")).text
    assert "Zq8xW2Zq8xW2" not in inbox
    assert "ann@example.com" + "." * 5000 + "the end\\u202e" in inbox


async def test_bad_input_gets_one_clear_answer_and_changes_nothing(app, web):
    @app.task
    async def patient() -> object:
        return await wait_signal("go", dict)

    run = await patient.options(id="p").spawn()
    for url, code, says in (
        ("/run?id=nobody", 404, "There is no run nobody"),
        ("/run", 404, "There is no run"),
        ("/run?id=p&after=-1", 400, "whole number"),
        ("/run?id=p&after=99", 400, "has no event 99"),
        ("/runs?phase=asleep", 400, "There is no phase"),
        ("/runs?before=" + "9" * 5000, 400, "whole number"),
        ("/actor?type=Case&key=k", 404, "There is no Case"),
        ("/actor?type=Case", 400, "is empty"),
        ("/nowhere", 404, "Not found"),
    ):
        response = await web.get(url)
        assert (response.status_code, says in response.text) == (code, True), url
    for url, form, code, says in (
        ("/signal?id=p", {"name": "go", "value": "{yes"}, 400, "not JSON"),
        ("/signal?id=p", {"name": "go", "value": "[" * 100_000}, 400, "not JSON"),
        ("/signal?id=p", {"name": "go", "value": "NaN"}, 400, "not JSON"),
        ("/signal?id=p", {"value": "1"}, 400, "is empty"),
        ("/signal?id=p", {"name": "go", "value": "1" * actions.FORM_BYTES}, 413, "1 MiB"),
        ("/resume?id=p", {}, 400, "Only a failed"),
        ("/resume?id=p", {"how": "somehow"}, 400, "on_divergence"),
        ("/cancel?id=nobody", {}, 404, "There is no run"),
        ("/grant?id=nobody", {}, 400, "No request"),
        ("/deny", {}, 400, "is empty"),
    ):
        response = await web.post(url, data=form)
        assert (response.status_code, says in response.text) == (code, True), response.text
    await web.post("/signal?id=p", data={"name": "go", "value": '{"a": 1}'})
    async with app.worker():
        assert await run.result() == {"a": 1}


async def test_a_takeover_and_the_workers_are_shown(fleet, web_of):
    module = fleet.deploy("""
        @step
        async def slow() -> None:
            note("began")
            await asyncio.sleep(0 if os.environ.get("QUICK") else 600)

        @app.task
        async def job() -> None:
            await slow()
    """)
    doomed = fleet.start()
    async with web_of(module.app) as web:
        run = await module.job.options(id="job").spawn()
        await until(fleet.notes)
        await phase(run, "running")
        heir = fleet.start(QUICK="1")
        doomed.crash()
        await run.result()
        assert "worker replaced" in (await web.get("/run?id=job")).text
        assert f"pid {heir.pid}<" in (await web.get("/workers")).text


async def test_schedules_and_services_lead_to_their_runs(app, web_of):
    @app.task
    async def watch() -> None:
        await wait_signal("never", bool)

    app.schedule(watch, "30 2 1 1 *", id="<new year>", tz="Europe/Berlin")
    app.service(watch, id="watcher")

    async def service_page():
        found = links(await web.get("/schedules"), "/run")
        return found and (await web.get(found[0])).is_success

    async with web_of(app) as web, app.worker():
        await until(service_page)
        text = (await web.get("/schedules")).text
    assert all(part in text for part in ("&lt;new year&gt;", "30 2 1 1 *", "Europe/Berlin"))


async def test_the_inbox_says_when_it_leaves_grants_out(app, web, monkeypatch):
    monkeypatch.setattr("perdure.ops.console.pages.ROWS", 1)

    @app.task
    async def ask() -> None:
        await require_approval("pay", {}, scopes=("project",))

    async with app.worker():
        for project in "ab":
            assert "The newest" not in (await web.get("/approvals")).text
            run = await ask.options(project=project).spawn()
            (request,) = await until(app.approvals.pending)
            await app.approvals.grant(request.id, "project")
            await run.result()
    assert "The newest 1 of 2" in (await web.get("/approvals")).text


async def test_a_long_field_does_not_crowd_out_an_actors_others(app, web):
    @app.actor
    class Notes(Actor):
        lines: list[list[str]] = []
        title: str = ""

        @handler
        async def fill(self) -> None:
            self.lines, self.title = [["some words " * 100] * 30] * 30, "the last field"

    async with app.worker():
        await Notes.ref("k").fill()
    assert "the last field" in (await web.get("/actor?type=Notes&key=k")).text


async def test_a_run_shows_its_budget(app, web):
    @app.task
    async def job() -> None: ...

    async with app.worker():
        await job.options(id="j", budget=Budget(tokens=5000, cost=2))()
    assert "5,000 tokens, cost 2" in (await web.get("/run?id=j")).text


async def test_only_a_run_that_waits_for_an_approval_links_to_the_inbox(app, web):
    @app.task
    async def job(asks: bool) -> None:
        await (require_approval("refund") if asks else wait_signal("approval"))

    async with app.worker():
        for asks in (True, False):
            await phase(run := await job.spawn(asks), "waiting")
            page = await web.get("/run", params={"id": run.id})
            assert page.is_success and ("Open the inbox" in page.text) == asks


async def test_schedules_that_are_made_at_run_time_are_listed_in_pages(app, web_of):
    @app.task
    async def digest() -> None: ...

    async with app, web_of(app) as web:
        for number in range(51):
            job = digest.options(project="<b>" if number == 50 else None)
            await app.set_schedule(f"s{number:02}", job, "@yearly")
        await app.pause_schedule("s50")
        first = (await web.get("/schedules")).text
        assert "s49" in first and "s50" not in first and "after=s49" in first
        for query in {"after": "s49"}, {"project": "<b>"}:
            rest = (await web.get("/schedules", params=query)).text
            assert "s50" in rest and "s48" not in rest and "paused" in rest and "&lt;b&gt;" in rest


async def test_a_run_is_topped_up_and_bad_caps_change_nothing(app, web):
    @app.task
    async def job() -> None: ...

    await job.options(id="j", budget=Budget(tokens=5000)).spawn()
    assert (await web.post("/top_up_run?id=j", data={"tokens": "250"})).is_success
    assert "5,250 tokens" in (await web.get("/run?id=j")).text
    before = await app.projects.get("p")
    for url, form, says in (
        ("/top_up_run?id=j", {}, "over 0"),
        ("/top_up_project?id=p", {"cost": "1"}, "under Caps"),
        ("/set_project?id=p", {"cost": "nan"}, "must be a number"),
        ("/set_project?id=p", {"tokens": "-1"}, "whole number"),
        ("/set_project?id=p", {"concurrency": "0"}, "1 run or more"),
        ("/set_project?id=p", {"weight": "0"}, "Give a number from"),
        ("/set_project?id=p", {"tz": "Mars"}, "no time zone"),
    ):
        response = await web.post(url, data=form)
        assert (response.status_code, says in response.text) == (400, True), response.text
    assert await app.projects.get("p") == before

"""Tags, and finding runs and actors, with no history store."""

import asyncio
from datetime import date, datetime

import pytest

from perdure import (
    Actor,
    InvalidArguments,
    LimitExceeded,
    NotDurable,
    continue_as_new,
    current_run,
    handler,
    step,
    tag,
    wait_signal,
)
from tests.support.history import keys
from tests.support.processes import phase, until


async def ids(app, **tags):
    return [run.id async for run in app.runs(tags=tags)]


async def test_a_replay_sees_each_tag_at_the_point_where_it_was_set(app, hasty):
    @step
    async def in_a_step() -> dict[str, str]:
        return current_run().tags

    @app.task
    async def child() -> dict[str, str]:
        return current_run().tags

    @app.task
    async def order(again: bool) -> list[dict[str, str]]:
        seen = [current_run().tags]
        for state in ("new", "paid", "new") if again else ():
            tag(state=state)
            await wait_signal("go")
            assert current_run().tags == {"order": "7", "state": state}
        if again:
            assert seen == [{"order": "7"}]
            continue_as_new(False)
        tag(order="8")
        return [*seen, await in_a_step(), await child()]

    async with app.worker():
        run = await order.options(tags={"order": "7"}).spawn(True)
        for state, other in (("new", "paid"), ("paid", "new"), ("new", "paid")):
            await until(lambda state=state: ids(app, order="7", state=state))
            assert await ids(app, state=other) == []
            await run.signal("go")
        last = {"order": "8", "state": "new"}
        assert await run.result() == [{"order": "7", "state": "new"}, last, {}]
        assert (await run.status()).tags == last
        await run.delete()
        assert await keys(app, "it:*") == []


async def test_a_call_that_a_deploy_adds_undoes_no_later_one(app, hasty):
    deployed = False

    @app.task
    async def order() -> None:
        if deployed:
            tag(state="new")
        await asyncio.sleep(0.001)
        tag(state="paid")
        await wait_signal("go")

    async with app.worker():
        run = await order.spawn()
        await until(lambda: ids(app, state="paid"))
    deployed = True
    async with app.worker():
        await run.signal("go")
        await phase(run, "done")
        assert (await run.status()).tags == {"state": "paid"}


async def test_what_cannot_be_a_tag_or_a_filter_is_refused(app):
    @app.task
    async def job() -> None:
        tag(more="1")

    full = {str(n): "x" for n in range(32)}
    for tags, error, words in [
        (["order"], InvalidArguments, "Give a dict"),
        ({"order": 1234}, InvalidArguments, "of type int"),
        ({"a=b": "c"}, InvalidArguments, "has an ="),
        ({"a": "b\nc=d"}, InvalidArguments, "line break"),
        ({"a" * 65: "b"}, LimitExceeded, "limit of 64"),
        ({"a": "é" * 129}, LimitExceeded, "limit of 256"),
        (full | {"more": "1"}, LimitExceeded, "at most 32"),
    ]:
        with pytest.raises(error, match=words):
            job.options(tags=tags)
    with pytest.raises(NotDurable):
        tag(order="1")
    async with app.worker():
        with pytest.raises(LimitExceeded, match="at most 32"):
            await job.options(tags=full)()
        for bad in ({"tags": {"order": 1}}, {"since": "2027-01-01"}, {"project": "\udc80"}):
            with pytest.raises(InvalidArguments):
                app.runs(**bad)
        with pytest.raises(InvalidArguments, match="by is 'week'"):
            await app.usage("week")
        for since, until_ in ((datetime.min, datetime.max), (date.min, date.max)):
            assert len([run async for run in app.runs(since=since, until=until_)]) == 1


async def test_actors_are_found_by_a_prefix_of_any_text_and_by_project(app):
    @app.actor
    class Chat(Actor):
        @handler
        async def say(self) -> None: ...

    @app.actor
    class Chatter(Chat): ...

    @app.task
    async def job() -> None: ...

    names = ["a*", "a*~1", "a[b]", "a\\", "ab", "a%7E", "b?"]
    async with app.worker():
        await Chatter.ref("ab").say.options(project="1")()
        await job.options(id="Chat/a-task", project="1")()
        for number, key in enumerate(names):
            await Chat.ref(key).say.options(project=str(number % 2))()
        for prefix in ("", "a", "a*", "a*~", "a[", "a\\", "a%", "?", "c"):
            for project, among in ((None, names), ("1", names[1::2])):
                found = [key async for key in app.actors(Chat, prefix, project)]
                assert found == sorted(key for key in among if key.startswith(prefix))
        with app.blocking() as client:
            assert await asyncio.to_thread(lambda: list(client.actors(Chat, "b"))) == ["b?"]
            assert await asyncio.to_thread(client.usage) == {}

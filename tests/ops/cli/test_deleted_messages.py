"""Every reader of an actor's history copes with the holes that deleted messages leave."""

import pytest
from starlette.requests import Request

from tests.ops.console.conftest import _client as console_of
from tests.support.history import all_moved
from tests.support.processes import phase

SOURCE = """
@step
async def speak(text: str) -> str:
    current_step().stream(text)
    return text

@app.actor
class Desk(Actor):
    count: int = 0

    @handler
    async def say(self, text: str, fail: bool = False) -> str:
        self.count += 1
        await self.commit()
        emit("said", await speak(text))
        if fail:
            raise ValueError(text)
        return text
"""


async def streamed(app, cls, key, last):
    async def receive():
        raise AssertionError("a request for events has no body")

    scope = {"type": "http", "method": "GET", "headers": [], "query_string": b""}
    response = await app.event_stream(Request(scope, receive), cls, key, results=True)
    text = ""
    async for frame in response.body_iterator:
        text += frame.decode()
        if text.count(last) >= 3:  # its text, its event and its result
            await response.body_iterator.aclose()
            return text
    raise AssertionError(f"the stream ended early: {text}")


@pytest.mark.parametrize("moved", [False, True])
async def test_readers_pass_over_deleted_messages(perdure, deploy, monkeypatch, tmp_path, moved):
    monkeypatch.setenv("PERDURE_HISTORY_URL", f"sqlite:///{tmp_path}/history.sqlite")
    module = deploy(SOURCE)
    app, Desk, say = module.app, module.Desk, module.Desk.ref("a").say
    app.hot = 0 if moved else 600
    async with app.worker(), console_of(app) as web:
        deleted = [await say.send("private"), await say.send("private", fail=True)]
        deleted.append(await say.options(delay=3600).send("private"))
        kept = await say.send("public")
        deleted.append(await say.send("private"))
        await phase(deleted[-1], "done")
        if moved:
            await all_moved(app)
        for run in deleted:
            await run.delete()
        view = await app.inspect(Desk, "a")
        assert (view.state.count, view.active, view.queued) == (4, None, [])
        counts = [(await app.state(Desk, "a", at=at)).count for at in range(view.cursor + 1)]
        assert counts == sorted(counts) and set(counts) == {0, 1, 2, 3, 4}
        shown = [await streamed(app, Desk, "a", "public")]
        for words in (["show", kept.id], ["tail", "Desk", "a", "--no-follow"]):
            for form in ([], ["--json"]):
                outcome = await perdure(*words, *form)
                assert outcome.code == 0, outcome.err
                shown.append(outcome.out)
        assert all("public" in text for text in shown)
        pages = [("/run", {"id": kept.id}), ("/actors", {}), ("/runs", {})]
        pages += [("/actor", {"type": "Desk", "key": "a", "at": at}) for at in (1, 9, view.cursor)]
        for path, query in pages:
            shown.append((await web.get(path, params=query)).raise_for_status().text)
        assert not any("private" in text for text in shown)

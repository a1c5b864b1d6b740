"""An export or import that is refused or cut short harms nothing."""

import asyncio
import signal
import subprocess
import sys

import pytest

from perdure import (
    ConfigError,
    Unavailable,
    Unreadable,
)
from perdure.ops.archive import export_app, import_app
from perdure_streams.store.admin import pause
from tests.streams.store.keys import data_keys
from tests.streams.store.shop import Shop, finishes_small
from tests.support.servers import RedisServer


async def test_an_export_whose_pause_ran_out_leaves_no_file(shop, small, file, monkeypatch):
    monkeypatch.setattr(pause, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(pause.Exclusive, "_prolong", lambda self: asyncio.sleep(0))
    before = file.read_bytes()
    with pytest.raises(Unavailable, match="void"):
        await export_app(shop.app, file, overwrite=True)
    assert [path.read_bytes() for path in file.parent.iterdir()] == [before]


async def test_an_export_spares_a_file_that_appeared_meanwhile(shop, small, tmp_path):
    other = tmp_path / "other"
    with pytest.raises(ConfigError, match="exists"):
        await export_app(shop.app, other, progress=lambda *_: other.write_text("theirs"))
    assert other.read_text() == "theirs"


async def test_refusals_write_nothing(seal_key, small, shop, file, tmp_path):
    with pytest.raises(ConfigError, match="--overwrite"):
        await export_app(shop.app, file)
    with pytest.raises(ConfigError, match="already has data"):
        await import_app(shop.app, file)
    await finishes_small(shop)
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    with RedisServer() as empty:
        app = Shop(empty.url).app
        with pytest.raises(Unreadable, match="cut short"):
            await import_app(app, cut)
        with pytest.raises(ConfigError, match="There is no app"):
            await export_app(app, tmp_path / "typo")
        assert empty.client().dbsize() == 0


async def test_an_empty_app_can_be_filled_once_its_workers_have_stopped(small, copy, file):
    async with copy.app.worker():
        with pytest.raises(ConfigError, match="running workers"):
            await import_app(copy.app, file)
    await import_app(copy.app, file)
    await finishes_small(copy)


KILLED_IMPORT = """
import asyncio, os, signal, sys
from perdure import App
from perdure.ops.archive import import_app
from perdure_streams.store.admin import importing, pause

async def die(self):
    os.kill(os.getpid(), signal.SIGKILL)

pause.PAUSE_SECONDS = 1
importing.Restorer.finish = die
asyncio.run(import_app(App(sys.argv[1], sys.argv[2]), sys.argv[3]))
"""


async def test_a_killed_import_leaves_an_app_that_only_an_import_can_open(
    shop, small, copy, file, tmp_path, monkeypatch
):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")
    async with shop.app:
        await shop.nap.options(id="only in the killed import").spawn()
    await export_app(shop.app, other := tmp_path / "other")
    command = [sys.executable, "-c", KILLED_IMPORT, copy.app.name, copy.app.url, other]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    with pytest.raises(ConfigError, match="has not finished"):
        await copy.app.__aenter__()
    await import_app(copy.app, file)
    async with copy.app:
        assert not any("killed" in key for key in await data_keys(copy.app))
    await finishes_small(copy)

from functools import partial

import pytest

from tests.http_api.shop import authorize, client, declare


@pytest.fixture
async def shop(app):
    """With a worker. `shop.http(name)` is a client of `shop.api`, as that caller."""
    declared = declare(app)
    declared.api = app.http_api(authorize, declared.exposed)
    declared.http = partial(client, declared.api)
    async with app.worker():
        yield declared

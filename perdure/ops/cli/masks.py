"""`perdure reset-masks`."""

import uvloop

from perdure.app import App
from perdure.ops.cli.apps import existing_app
from perdure.ops.cli.options import AppOption
from perdure_streams.store import masks
from perdure_streams.store.admin.pause import Exclusive, existing_settings
from perdure_streams.vault import Vault


def reset_masks(app: AppOption = None) -> None:
    """Forget the stored secret_keys and secret_patterns that the app's code no longer gives."""
    target = existing_app(app, needs_code=True)
    uvloop.run(_reset(target))
    print(f"{target.name} now stores only the secret_keys and secret_patterns of its code.")


async def _reset(app: App) -> None:
    """Without opening the app, which stored rules that are damaged or too many would prevent."""
    async with app.open_topology() as topology:
        settings = await existing_settings(topology, app.name)
        async with Exclusive.on(app.name, topology, settings) as store:
            vault = Vault(settings.data_key(topology), app.sanitizer)
            await masks.reset(store, vault, settings.masks)

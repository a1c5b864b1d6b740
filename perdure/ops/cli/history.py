"""`perdure history`."""

import typer
import uvloop

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import existing_app
from perdure_streams.errors import ConfigError
from perdure_streams.store.admin.pause import Exclusive, existing_settings

history = typer.Typer(help="Look after the history store.", no_args_is_help=True)


@history.command()
def accept(app: options.AppOption = None, yes: options.YesOption = False) -> None:
    """Go on after Redis or the history store has been restored to an earlier point."""
    target = existing_app(app)
    options.confirm(
        f"Accept that {target.name} may lack data, and may repeat work that it had finished?", yes
    )
    if uvloop.run(_accept(target)):
        print(f"{target.name} goes on with its two stores as they are. Start its workers.")
    else:
        print(f"The two stores of {target.name} agree. Nothing was changed.")


async def _accept(app: App) -> bool:
    """Without opening the app, which is what is being refused."""
    async with app.open_topology() as topology:
        settings = await existing_settings(topology, app.name)
        if not settings.has_history:
            raise ConfigError(f"{app.name} has no history store yet. Check its name and URL.")
        async with Exclusive.on(app.name, topology, settings, history=app.history_url) as store:
            return await store.history.accept()

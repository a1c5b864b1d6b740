"""Reading what a run recorded before the snapshot that its owner has loaded."""

from collections.abc import Callable

from perdure_actors.client.queries import children_to_take_over
from perdure_actors.worker.committer import Committer
from perdure_streams.errors import HistoryTrimmed, PerdureError, Unreadable
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store


class EarlierRecords:
    """One fetch, for one piece of mail. `stretch` is what `ActorLog.lacking` gives."""

    def __init__(self, mail: Entry) -> None:
        self.mail = mail
        #: None until they have been read.
        self.entries: list[Entry] | None = None
        #: For `Journal.keep_children`, if the run is about to start over.
        self.children: dict[str, list[str]] = {}

    async def fetch(
        self, store: Store, committer: Committer, stretch: tuple[int, int], wake: Callable[[], None]
    ) -> None:
        async def read() -> None:
            entries = reading.history(store, committer.address, *stretch, patient=True)
            earlier = [entry async for entry in entries if entry.run == self.mail.run]
            journal = committer.actor_log.journal(self.mail, earlier)
            if journal.start is None:
                self.children = await children_to_take_over(store, journal)
            self.entries = earlier

        try:
            await committer.patiently(read)
        except (HistoryTrimmed, Unreadable):
            self.entries = []
        except PerdureError:
            committer.abandon()
        wake()

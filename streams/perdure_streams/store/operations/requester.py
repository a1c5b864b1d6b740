"""The part of the store that a stub needs, for stubs that the store itself relies on."""

from typing import Protocol

from perdure_streams.protocol.commands import Arg
from perdure_streams.store.batcher import Request


class Requester(Protocol):
    """Queues operations of the batch script."""

    def request(
        self,
        partition: int,
        name: str,
        *args: Arg,
        patient: bool = False,
        size: int = 0,
        bulk: bool = False,
    ) -> Request: ...

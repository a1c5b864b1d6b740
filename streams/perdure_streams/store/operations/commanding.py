"""Typed stubs of the operation that carries out a client's command."""

from perdure_streams.history import restoring
from perdure_streams.protocol import commands
from perdure_streams.protocol.commands import Command
from perdure_streams.protocol.constants import RETRY_COLD
from perdure_streams.store.batcher import Request
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store

_COLD = RETRY_COLD.encode() + b" "


class CommandRequest(Request):
    """One command, to submit to the partition of its run.

    The reply is a status, and perhaps a space and a detail. For a command that watches a run which
    has ended or is parked, it is a list of the run's phase and its outcome.
    """

    def __init__(self, command: Command, patient: bool = False) -> None:
        super().__init__("command", command, patient, len(commands.payload_of(command)))


async def execute(store: Store, partition: int, command: Command, patient: bool = False) -> bytes:
    """Carry out a command that watches no run, and return its status."""
    request = CommandRequest(command, patient)
    store.submit(partition, request)
    reply: bytes = await request
    return await past_history(store, partition, command, reply) if is_cold(reply) else reply


def is_cold(reply: object) -> bool:
    """Whether it says that the command's run is not in Redis, and may be in the history store."""
    return type(reply) is bytes and reply.startswith(_COLD)


async def past_history(store: Store, partition: int, command: Command, reply: bytes) -> bytes:
    """Restore the run for as long as the reply asks for that, and carry the command out."""
    while is_cold(reply) and len(words := reply.split()) > 2:
        mark = reading.cold_mark(partition, reply)
        reply = await restoring.restore(store, mark, str(command[1]), words[2], command)
    return reply

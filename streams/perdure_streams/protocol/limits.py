"""The stated limits, and the one way that they are refused."""

from perdure_streams.errors import LimitExceeded

MIB = 1024 * 1024

PAYLOAD_BYTES = 16 * MIB
STATE_BYTES = 64 * MIB
# With a history store those two are so many times higher, and a sealed payload of this size or more
# is stored there and not in Redis.
WITH_HISTORY, LARGE_VALUE_BYTES = 8, MIB
WAITING_MESSAGES = 100_000
RUN_RECORDS = 250_000
KEY_BYTES = 1024
TOP_PRIORITY = 1_000_000
# How many messages one run may take, and the size of all the copies of its outcome that they get.
TAKEN_MESSAGES, TAKEN_OUTCOME_BYTES = 1000, 64 * MIB
REMINDER_BYTES = 256 * 1024
RUN_TAGS, TAG_NAME_BYTES, TAG_VALUE_BYTES = 32, 64, 256

# An actor that was held by this many workers as they died runs beside fewer and fewer other such
# actors, then beside none, and then is parked. Any progress clears its count.
CRASHES_TO_THIN, CRASHES_TO_ISOLATE, CRASHES_TO_PARK = 2, 5, 8


def check_size(what: str, size: int, limit: int = PAYLOAD_BYTES) -> None:
    if size > limit:
        unit, name = (MIB, "MiB") if limit >= MIB else (1024, "KiB")
        raise LimitExceeded(
            f"{what} is {size / unit:.1f} {name}, over the limit of {limit // unit} {name}. "
            "Keep large data in a file or an object store, and use its address instead."
        )

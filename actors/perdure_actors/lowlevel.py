"""The kernel's interface for extensions, beside the names in `public`.

docs/extending.md is the guide to it.
"""

from perdure_actors.api.bundles import Bundling, bundled
from perdure_actors.api.later_calls import StoredCall
from perdure_actors.api.projects import ProjectWriter
from perdure_actors.api.steps import RESULT_FORM, result_forms
from perdure_actors.api.system_actors import (
    answer,
    answer_all,
    run_of,
    system_actor,
    system_task,
    tell,
)
from perdure_actors.api.tasks import Startable
from perdure_actors.arguments.capture import Repeated
from perdure_actors.arguments.copies import watched_copy
from perdure_actors.client.erasure import Erasure
from perdure_actors.client.reader import Reader
from perdure_actors.client.reminders import Reminder
from perdure_actors.client.rewinding import Act
from perdure_actors.durations import seconds
from perdure_actors.errors import NonRetryable, exception_chain
from perdure_actors.model.context import HandlerContext, Hold, handler_context, in_handler
from perdure_actors.model.definitions import Registry
from perdure_actors.model.options import UNTIL_AVAILABLE
from perdure_actors.replay.sandbox.blocking import noting_refusals
from perdure_actors.replay.sandbox.in_place import run_in_place
from perdure_actors.replay.sandbox.unawaited import prerequisite
from perdure_actors.state.tracked import TrackedDict
from perdure_streams.codec.codec import Codec, flatten
from perdure_streams.protocol import entries
from perdure_streams.protocol.ids import check_key
from perdure_streams.store.operations.projects import ProjectRecord
from perdure_streams.vault import Vault

__all__ = [
    "RESULT_FORM",
    "UNTIL_AVAILABLE",
    "Act",
    "Bundling",
    "Codec",
    "Erasure",
    "HandlerContext",
    "Hold",
    "NonRetryable",
    "ProjectRecord",
    "ProjectWriter",
    "Reader",
    "Registry",
    "Reminder",
    "Repeated",
    "Startable",
    "StoredCall",
    "TrackedDict",
    "Vault",
    "answer",
    "answer_all",
    "bundled",
    "check_key",
    "entries",
    "exception_chain",
    "flatten",
    "handler_context",
    "in_handler",
    "noting_refusals",
    "prerequisite",
    "result_forms",
    "run_in_place",
    "run_of",
    "seconds",
    "system_actor",
    "system_task",
    "tell",
    "watched_copy",
]

"""What Python and the Lua scripts must agree on. store/script.py writes these into the scripts.

The strings are part of the stored format, which docs/format.md describes, and can never change.
"""

from typing import Final

# A call of the batch script: the words of its header, of a commit before its entries, and of each
# of those entries.
HEADER_WORDS: Final = 8
COMMIT_WORDS: Final = 4
ENTRY_WORDS: Final = 4
# The most words of a Redis command. ElastiCache Serverless takes 3,999, and Lua's `unpack` 7,999.
MOST_WORDS: Final = 3900
# A process's batcher for large commits numbers its calls from here. The server records them apart
# from its other calls, under its session and this suffix.
BULK_NUMBERS: Final = 10**12
BULK_SUFFIX: Final = "+"
# Starts the reply of an operation that raised an error in the script.
FAULT_PREFIX: Final = "!"

# A larger payload is left out of a notification: subscribers' buffers are small.
NOTIFICATION_BYTES: Final = 16384

# Workers drop the last reply of a client that has written nothing for this long.
FORGOTTEN_MS: Final = 86_400_000
# How long an app stays paused after the process that paused it has died.
PAUSE_MS: Final = 10_000

# What follows the partition's prefix in a key, before an address, a run's id or another name.
KEY_ACTOR: Final = "a:"
KEY_STREAM: Final = "s:"
KEY_SNAPSHOT: Final = "z:"
KEY_TOMBSTONES: Final = "t:"
KEY_BLANKED: Final = "x:"
KEY_RUN: Final = "r:"
KEY_DEFERRED: Final = "d:"
KEY_POSITIONS: Final = "f:"
KEY_FINALIZERS: Final = "o:"
KEY_CHILDREN: Final = "k:"
KEY_READY: Final = "q:"
KEY_LINE: Final = "w:"
KEY_PROJECTS_WAITING: Final = "wp:"
KEY_PERMIT_HOLDERS: Final = "wh:"
KEY_SHARES: Final = "ws:"
KEY_PROJECT: Final = "j:"
KEY_PROJECT_WAITERS: Final = "J:"
KEY_PHASE_INDEX: Final = "i:"
KEY_PROJECT_INDEX: Final = "ip:"
KEY_SESSION_INDEX: Final = "is:"
KEY_TAG_INDEX: Final = "it:"
KEY_REMINDER: Final = "m:"
KEY_REMINDER_INDEX: Final = "im:"
KEY_USERS: Final = "u:"
KEY_TRACES: Final = "iu:"
KEY_ERASURE: Final = "y:"
KEY_STAGED: Final = "g:"
# The same for channels: one process's notifications, and the growth of one actor's stream.
CHANNEL_PROCESS: Final = "h:"
CHANNEL_EVENTS: Final = "e:"

# Where each value lies among an entry's names and values, counted from 1 as Lua does.
FIELD_KIND, FIELD_RUN, FIELD_TIME, FIELD_HEAD, FIELD_PAYLOAD = 2, 4, 6, 8, 10

# Starts the address of a task.
TASK_PREFIX: Final = "/"
# How many hexadecimal digits end the id of a run that was given none.
DRAWN_ID_DIGITS: Final = 24
# How many hexadecimal digits stand for a project as a user; see users.lua.
USER_DIGITS: Final = 20
# The first character of one of a project's traces. An address or a run's id follows.
TRACE_ACTOR: Final = "a"
TRACE_TOMBSTONE: Final = "r"
# The queue of perdure's own actors and tasks, which every worker serves.
SYSTEM_QUEUE: Final = "perdure"

# A reply address is one of these, and then a client's session or what `reply_address` joins.
REPLY_TO_CLIENT: Final = "s"
REPLY_TO_RUN: Final = "r"
# Lua patterns for a run's reply address. One finds the incarnation, the mailbox entry and the
# call's key, and the other the run's id.
REPLY_CALL_PATTERN: Final = f"^{REPLY_TO_RUN}(%S+) (%S+) (%S+) "
REPLY_RUN_PATTERN: Final = f"^{REPLY_TO_RUN}%S+ %S+ %S+ (.*)$"

# The flags of a `send`, in this order.
SEND_EXISTING: Final = "e"  # accept a run of that id whose arguments differ
SEND_REJECT: Final = "r"  # refuse it if its actor is busy
SEND_INTERRUPT: Final = "i"  # cancel the run that its actor is busy with
SEND_STAGED: Final = "s"  # its actor is new, and has the entries that were staged for it
SEND_WATCH: Final = "w"  # watch the run

# The last field of a `send` may be this, with the at-most-once steps that were called elsewhere.
SEND_ELSEWHERE: Final = "elsewhere"

# A run's phases.
PHASE_QUEUED: Final = "queued"
PHASE_RUNNING: Final = "running"
PHASE_WAITING: Final = "waiting"
PHASE_PARKED: Final = "parked"
PHASE_DONE: Final = "done"
PHASE_FAILED: Final = "failed"
PHASE_CANCELLED: Final = "cancelled"
FINISHED_PHASES: Final = (PHASE_DONE, PHASE_FAILED, PHASE_CANCELLED)
ALL_PHASES: Final = (PHASE_QUEUED, PHASE_RUNNING, PHASE_WAITING, PHASE_PARKED, *FINISHED_PHASES)

# Why a command was refused. Any other reply is "ok", or the phase in which a watched run stopped.
# model/messages.py of perdure_actors has the error for each.
REFUSED_MISSING: Final = "missing"
REFUSED_EXPIRED: Final = "expired"
REFUSED_FINISHED: Final = "finished"
REFUSED_CONFLICT: Final = "conflict"
REFUSED_TAKEN: Final = "taken"
REFUSED_DEADLOCK: Final = "deadlock"
REFUSED_CROWDED: Final = "crowded"
REFUSED_FULL: Final = "full"
REFUSED_OVERSIZED: Final = "oversized"
REFUSED_DELETING: Final = "deleting"
REFUSED_ERASING: Final = "erasing"
REFUSED_UNRESUMABLE: Final = "unresumable"
REFUSED_COMPENSATED: Final = "compensated"
REFUSED_STALE: Final = "stale"
REFUSED_BUSY: Final = "busy"
REFUSED_OCCUPIED: Final = "occupied"
REFUSED_OVERTAKEN: Final = "overtaken"
# Answers a wait for a project's record to change.
ANSWER_CHANGED: Final = "changed"
# The run has been taken by the one whose id follows, which the caller must ask instead.
RETRY_TAKER: Final = "taker"
# The batch has read its fill, so the caller must repeat its watch, or its read.
RETRY_WATCH: Final = "again"
RETRY_READ: Final = "later"
# What was asked for is not in Redis, and may be in the history store. The partition's last stored
# turn follows and, if the run has to be restored first, the token for that.
RETRY_COLD: Final = "cold"

# Fields of a run's record: where its pinned event is, and that it is under a usage ceiling.
RUN_PINNED: Final = "plan"
RUN_UNDER_CEILING: Final = "budgeted"
# Its `bond`, if it has one: it outlives its parent, or its parent stops it by hand.
BOND_DETACHED: Final = "detached"
BOND_MANAGED: Final = "supervised"
# What a message carries for each usage ceiling above its run: the owner's id, tokens and cost.
CARRIED_CEILINGS: Final = "budgets"
# For a child that is started again after a fork or a rewind: its `Twin`, from the earlier attempt.
CARRIED_TWIN: Final = "twin"
# The option that has the payloads of a bundle's other messages.
CARRIED_BUNDLE: Final = "bundle"

# When a watch starts a finished run again.
REVIVE_ANY: Final = "any"  # if it failed or was cancelled
REVIVE_SWEPT: Final = "swept"  # only if it was cancelled along with its parent
REVIVE_AFRESH: Final = "fresh"  # as the first, but a send starts it over from the beginning

# The first character of a finalizer's field, and what the run's end does about it.
FINALIZER_TIMER: Final = "t"  # removes a timer of the run
FINALIZER_WATCHER: Final = "w"  # answers a run that watches this one
FINALIZER_COMMAND: Final = "f"  # posts a command
FINALIZER_VOLATILE: Final = "v"  # the same, but also when the run's worker is replaced
FINALIZER_AWAITED: Final = "a"  # nothing: it names a run that this one awaits
FINALIZER_MESSAGE: Final = "m"  # nothing: it is a delayed message whose entry is gone

# The first character of a timer, and what firing it does.
TIMER_OF_RUN: Final = "t"  # tells a run that its sleep or timeout is over
TIMER_DELAY: Final = "d"  # puts a delayed run in its actor's mailbox
TIMER_DROP_RESULT: Final = "x"  # deletes a finished run of a system actor
TIMER_USAGE: Final = "u"  # passes a checkpoint's usage on to its parent
TIMER_PURGE: Final = "p"  # erases the next page of a deleted actor
TIMER_VALUE: Final = "v"  # sets the next one, for a large value that no entry refers to yet
TIMER_DROP_VALUE: Final = "V"  # has that value deleted
TIMER_PROJECT: Final = "j"  # wakes the runs that wait for a project's record to change
TIMER_SPARE_SEATS: Final = "s"  # returns the seats under a project's cap that are unused
TIMER_REMINDER: Final = "m"  # rings a reminder
TIMER_REQUEUE: Final = "w"  # makes an actor ready; only format 1 set these

# The first character of a member of `quiet`, and what may move to the history store.
QUIET_ACTOR: Final = "a"  # all that an actor with no work has
QUIET_PREFIX: Final = "p"  # the entries of a busy actor that no load needs
QUIET_RUN: Final = "r"  # a finished run whose entries have moved already

# The first character of an order, and what it has the history store delete. A run's id, an address
# or a value's id follows. Its value is a msgpack list of its number and its arguments:
# - `mFIRST RUN` has the address, and the stretches to look in. It leaves the run's ends too.
# - `tADDRESS` has the number.
# - `cID` has the holder, the address, and the entry's number if trimming that frees the value.
# - `fHOLDER` has what the holder has `lent`. A holder is a run's `created` or an actor's `inc`, a
#   space, and its id or address.
ORDER_RUN: Final = "r"  # a run's row
ORDER_STREAM: Final = "s"  # an actor's entries and snapshot
ORDER_ACTOR: Final = "a"  # the same, once each of the actor's runs has been erased
ORDER_MESSAGE: Final = "m"  # one message's entries, but for its changes of state
ORDER_TRIM: Final = "t"  # an actor's entries up to a number
ORDER_VALUE: Final = "v"  # a large value
ORDER_RELEASE: Final = "f"  # the large values that only one run or actor holds
ORDER_CLAIM: Final = "c"  # nothing: it notes who holds a large value

# What stands in Redis for a large value: this byte, the value's id in hexadecimal, its size, and
# the end of its tag.
REFERENCE_MARKER: Final = 13
VALUE_ID_DIGITS: Final = 20
REFERENCE_BYTES: Final = 1 + VALUE_ID_DIGITS + 4 + 6

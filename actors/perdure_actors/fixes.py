"""The fixes in messages that name a Python call, for which an operator is shown a command.

Failures and the reasons for parking are stored as text. So if you reword one of these, stored
messages keep the old words, and are shown with the call.
"""

START_OVER = "Use resume(fresh=True) to start it over"
KEEP_OR_RERUN = 'resume with on_divergence="keep" to accept the record or "rerun" to'
RESTORE = f"Restore the code, or {KEEP_OR_RERUN} make the call anew."
FIND_STEP = "from run.steps() or `perdure show`"
FORK_ID = "Give id=."
FORCE_MOVE = "move it with force=True"
OTHER_ID = 'Use another id, or on_conflict="existing"'
CALL_AS = ". Call it as "
OWN_WORKER = ", or use `async with app.worker():`"
FOLLOW_AFTER = "follow from after="
FOLLOW_ALL = "Start from after=0"

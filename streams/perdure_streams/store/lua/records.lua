-- The msgpack maps that describe actors and runs. Each is read once a batch and written once, at
-- its end. In memory a record also has working fields, which `save_run` and `save_actor` leave out.
--
-- A field that has no value is absent, and a flag is the string '1'. A "number" is that of an entry.
-- The fields are part of the stored format.
--
-- An actor's record:
--   inc: The stream's incarnation, new each time the address comes into being.
--   top, last: The last number, and the last that is not a `message`.
--   gaps: Stretches of more than 256 `message` entries, which loading skips.
--   waiting: How many runs are in the mailbox, the active one included.
--   active, parked: The run whose turn it is, and whether it is parked.
--   queue, ready: Its queue; its entry in that ready stream or, in a line, its time of arrival.
--   line, rank: The project that it stands in line for. While it does: 0 with a permit, 1 woken, 2 a child or 3 a
--       root, less four times the priority.
--   seat, seated_at, counted, capped: The project whose slot it takes, and since when; that the queue's shares
--       count it; that the cap does, or that the seat is `borrowed`.
--   latest, listening: The last run that it was sent, while any is unfinished; that its active run waits for a
--       message.
--   fence: The owner's token, which every commit must present.
--   news, seen: The last number that needs an owner, and how far the last owner had fed the active run.
--   changed_at: The last number that changed the state.
--   base, needed, floor: The snapshot's number, the first that a load from it needs, and the last that has been
--       trimmed.
--   erased: The last number of any message that has been deleted.
--   expired, oldest: The last `end` of a message that retention has removed; for a task, a time that no entry is
--       older than.
--   crashes, lasted: Owners that died with no progress made, and how long it had run at the last death.
--   trial, outlived: When it was let run again, and whether it has since run for longer than that.
--   cold: The last number that has moved to the history store. The snapshot is there too if `z:ADDRESS` is missing.
--   filed, moving: The history store may have rows of it; the turn that has read it, until it changes.
--   holds, large_snapshot: It has large values; the id of the one that is its snapshot.
--   blanked, deleters: `x:ADDRESS` exists; the tickets of the runs that wait for its deletion.
--   holes: How many entries after `floor` and `cold` have been removed on purpose. Any other that is missing is
--       damage.
--   largest: The size of its largest entry, which tells how many fit in a read. Format 1 has none.
--   permit: The last number that answers a wait for a limit.
--   user, shared: The one project that has used it; that several have, or runs with no project too. Format 1 has
--       neither.
--   unproven: It had runs before its first `user` was noted, so only its stream tells whose they were.
--   deaths: How often its steps have lost their permits.
--   followed, deleting: Whether somebody reads its events; whether it is being erased.
--
-- A run's record:
--   actor, name, queue: Its address; `task` or `Type.handler`; its queue, unless `default`.
--   phase, note: As in `status()`; what it waits for or, sealed, why it is parked.
--   created, ended_at: In microseconds and in milliseconds.
--   digest: Of its arguments, if it was given an id.
--   parent, bond: Its parent; `detached` or `supervised`.
--   project, session, priority, budgeted: Its options.
--   extra_tokens, extra_cost: What its budget has been topped up by.
--   took, taker: A msgpack list of the runs that it has taken; the run that has taken it.
--   kept: The number of a change of state that does not keep it from being resumed.
--   forked_from, forked_at, version: As in `status()`.
--   tags: A line `name=value` for each of its tags.
--   origin, mail, began, ended, plan: Numbers: where its history starts, its current mail, the entry before its
--       turn, its `end`, its latest plan.
--   cancelling, again: `asked` or `swept`; whether to resume it once it has cleaned up: `1`, or `fresh` to start it
--       over.
--   once: The names of the at-most-once steps that have begun in it or under it.
--   signalled, closing: The number of its last signal; when its handler ended on a drain, until that end is
--       committed.
--   receipts: `MARK@SECOND;` for each signal that must not be delivered again before that second.
--   due, deferred: When its delay ends; how to resume it then, if its parent revived it earlier.
--   spent: It has compensated or lost a lock, so only `fresh` resumes it.
--   watcher, clients, owes: The first ticket and the processes that await it; whether `o:RUN` exists.
--   own_in, own_out, own_cost, tree_in, tree_out, tree_cost: Tokens, and cost in billionths, without and with its
--       descendants.
--   checkpoint, held_*, ahead_*: At every 32nd depth, its level and the usage from below that it has yet to pass
--       on. For a budget's owner, the usage that is still held below it.
--   inner, result: It is a message to one of perdure's system actors: unlisted, and removed when done. Its result,
--       while a client may need it.
--   filed, moving, holds: As for an actor.
--   result, pinned, strayed: Once its entries have moved: the payloads of its end and its plan, and that it is in
--       `t:ADDRESS`.
--   let_go, orphaned: Its parent has left Redis, so it needs no stub; its parent has been removed.
--   renewed_at, sheds_at: For a task whose entries have moved: when it continued as new, and its `oldest` if it has
--       earlier generations to trim.
--   lent: Its large outcome's id, with each run that was given it.
--   wrote_after: For a message that ended in its first commit, the number before its records.
--   lapsed: Retention has passed it, and keeps it for its descendants' budget.
--
-- A tombstone has only `phase`, `name`, `digest`, `created`, its project's `user` and, for a message,
-- `actor`. The stub of a run that has moved has the flag `cold`. It has `name` and `digest` if its id was
-- given, and the token `wanted` while a command waits for it.

local actors, runs, touched = {}, {}, {}

-- What a mover has read of a record is void once the record changes.
local function touch(record)
  record.touched, touched[#touched + 1] = true, record
  if record.moving then record.moving = nil end
end

-- A value of nil removes the field.
local function set(record, field, value)
  if record[field] == value then return end
  record[field] = value
  if not record.touched then touch(record) end
end

local function get_actor(address)
  local actor = actors[address]
  if actor == nil then
    actor = call('GET', P .. KEY_ACTOR .. address)
    if actor then
      actor = unpacked(actor)
      actor.address = address
    end
    actors[address] = actor
  end
  return actor
end

-- The stub of a run that is in the history store counts as no record. restoring.lua reads those.
local function get_run(id)
  local run = runs[id]
  if run == nil then
    run = call('GET', P .. KEY_RUN .. id)
    run = run and unpacked(run)
    if run and run.cold then
      run, batch.has_stubs = false, true
    elseif run then
      -- Saving needs these, and a fault there would take the whole batch.
      if not (run.name and run.phase and run.created) then error('the record of a run is damaged') end
      run.id, run.indexed = id, run.phase
      if not run.origin then run.actor = run.actor or TASK_PREFIX .. id end -- a task's tombstone leaves it out
    end
    runs[id] = run
  end
  return run
end

local FINISHED = {[PHASE_DONE] = true, [PHASE_FAILED] = true, [PHASE_CANCELLED] = true}

-- A run is listed under exactly one phase and name, and under its project, session and tags. The
-- runs of perdure's own system actors (`inner`) are not listed, and are deleted when they are done.
local function index(run, id, indexed)
  local created = format('%d', run.created)
  if indexed then
    gather('ZREM', P .. KEY_PHASE_INDEX .. indexed .. ':' .. run.name, id)
  else
    gather('SADD', P .. 'names', run.name)
    if run.project then gather('ZADD', P .. KEY_PROJECT_INDEX .. run.project, created, id) end
    if run.session then gather('ZADD', P .. KEY_SESSION_INDEX .. run.session, created, id) end
    if run.tags then later.index_tags(run) end
  end
  if run.version then later.index_version(run, id) end
  gather('ZADD', P .. KEY_PHASE_INDEX .. run.phase .. ':' .. run.name, created, id)
end

local function save_run(run)
  local id, indexed = run.id, run.indexed
  if run.phase ~= indexed and not run.inner then index(run, id, indexed) end
  if run.result and not run.inner then gather('ZADD', P .. 'quiet', NOW_TEXT, QUIET_RUN .. id) end
  run.id, run.indexed = nil, nil
  local stored = pack(run)
  run.id = id
  return P .. KEY_RUN .. id, stored
end

local function save_actor(actor)
  local address = actor.address
  -- Readers of an actor's events set `followed`. It lapses when nobody is listening.
  if actor.followed and actor.grown and publish(CHANNEL_EVENTS .. address, actor.grown) == 0 then
    actor.followed = nil
  end
  if batch.stored and not actor.ready and actor.top ~= actor.cold and not actor.has_more_to_move then
    gather('ZADD', P .. 'quiet', NOW_TEXT, QUIET_ACTOR .. address)
  end
  actor.address, actor.grown, actor.has_more_to_move = nil, nil, nil
  local stored = pack(actor)
  actor.address = address
  return P .. KEY_ACTOR .. address, stored
end

local function save_records()
  local words, size = {}, 0
  for i = 1, #touched do
    local record = touched[i]
    if not record.dropped then
      record.touched = nil
      words[size + 1], words[size + 2] = (record.id and save_run or save_actor)(record)
      size = size + 2
    end
    if size > MOST_WORDS or (size > 0 and i == #touched) then
      call('MSET', unpack(words, 1, size))
      size = 0
    end
    batch.wrote = true
  end
end

-- The msgpack maps that describe actors and runs. Each is read once a batch and written once, at
-- its end. In memory a record also has working fields, which `save_run` and `save_actor` leave out.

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

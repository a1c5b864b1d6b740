-- Reading runs.

function later.outcome(run)
  if run.result then return run.phase, run.result end
  if run.phase == PHASE_PARKED then return PHASE_PARKED, run.note end
  local actor = get_actor(run.actor)
  local fields = actor and run.ended and entry_at(actor, run.ended)
  if fields then return run.phase, fields[FIELD_PAYLOAD] end
  return REFUSED_EXPIRED, ''
end

-- The payload of a run's pinned event, which its record keeps once the entry has left Redis.
function later.pinned(actor, run)
  local entry = not run.pinned and actor and run[RUN_PINNED] and entry_at(actor, run[RUN_PINNED])
  return run.pinned or entry and entry[FIELD_PAYLOAD] or ''
end

-- A run's record with its `id`, what goes with it, and up to so many of its children.
function reads.run(at, stop)
  local run_id, most_children = unpack(ARGV, at, stop)
  local run, most = get_run(run_id), tonumber(most_children)
  if not run then return batch.stored and later.cold_reply(run_id) or {} end
  if batch.budget <= 0 then return RETRY_READ end
  local actor = get_actor(run.actor)
  local failure = run.phase == PHASE_FAILED and select(2, later.outcome(run)) or ''
  local pinned = later.pinned(actor, run)
  local some = most ~= 0 and call('ZRANGE', P .. KEY_CHILDREN .. run.id, 0, most < 0 and -1 or most - 1) or {}
  batch.budget = batch.budget - #failure - #pinned - #some * #run.id
  -- These two are copies of entries' payloads, which may be large.
  local result, kept = run.result, run.pinned
  run.result, run.pinned = nil, nil
  local record = pack(run)
  run.result, run.pinned = result, kept
  return {record, actor and actor.top or 0, actor and actor.active or '', failure, pinned, some,
    actor and actor.queue or ''}
end

local PHASES = {PHASE_QUEUED, PHASE_RUNNING, PHASE_WAITING, PHASE_PARKED, PHASE_DONE, PHASE_FAILED,
  PHASE_CANCELLED}

local function phase_indexes(phase, name)
  local keys = {}
  for _, each in ipairs(name ~= '' and {name} or call('SMEMBERS', P .. 'names')) do
    for _, other in ipairs(phase ~= '' and {phase} or PHASES) do
      keys[#keys + 1] = P .. KEY_PHASE_INDEX .. other .. ':' .. each
    end
  end
  return keys
end

-- The indexes that have the fewest runs and yet every match: those of a phase and a run name, where
-- empty is any, or else one of the named ones.
local function narrowest(phase, name, ...)
  local keys, fewest = phase_indexes(phase, name), 0
  if not ... then return keys end
  for _, key in ipairs(keys) do fewest = fewest + call('ZCARD', key) end
  for _, index_name in ipairs({...}) do
    local size = call('ZCARD', P .. index_name)
    if size <= fewest then keys, fewest = {P .. index_name}, size end
  end
  return keys
end

-- The newest ids of these indexes between two scores, each with its score.
local function newest(keys, lowest, highest, count)
  local found = {}
  count = tonumber(count)
  for _, key in ipairs(keys) do
    local flat = call('ZREVRANGEBYSCORE', key, highest, lowest, 'WITHSCORES', 'LIMIT', 0, count)
    for i = 1, #flat, 2 do found[#found + 1] = {flat[i], tonumber(flat[i + 1])} end
    if #flat == 2 * count then lowest = flat[#flat] end
  end
  table.sort(found, function(a, b) return a[2] > b[2] end)
  for i = #found, count + 1, -1 do found[i] = nil end
  return found
end

-- Its arguments are those of `newest` after the keys, and then those of `narrowest`. The reply starts
-- with the last turn that the history store is known to have.
function reads.list(at, stop)
  return {batch.stored or 0, newest(narrowest(unpack(ARGV, at + 3, stop)), unpack(ARGV, at, at + 2))}
end

-- The same, and then what the runs among them that have spent anything are counted by.
function reads.list_usage(at, stop)
  local reply, spenders = reads.list(at, stop), {}
  for _, row in ipairs(reply[2]) do
    local run = get_run(row[1])
    if run and run.own_in then
      spenders[#spenders + 1] = {run.id, run.created, run.project or '', run.name,
        run.own_in, run.own_out, run.own_cost}
    end
  end
  return {reply[1], reply[2], pack(spenders)}
end

-- How many children a run has, and a page of them by the time of their adoption.
function reads.list_children(at, stop)
  local run_id, highest, count = unpack(ARGV, at, stop)
  local key = P .. KEY_CHILDREN .. run_id
  return batch.stored and later.cold_reply(run_id) or {call('ZCARD', key), newest({key}, 0, highest, count)}
end

-- A page of the orders to delete a run's row.
function reads.deleted_runs(at)
  return call('HSCAN', P .. 'orders', ARGV[at], 'MATCH', ORDER_RUN .. '*', 'COUNT', 1024)
end

-- For each run name and phase that has any: how many there are in both stores, and when the oldest
-- in Redis was created.
function reads.counts()
  local rows = {}
  for _, name in ipairs(call('SMEMBERS', P .. 'names')) do
    for _, phase in ipairs(PHASES) do
      local key = P .. KEY_PHASE_INDEX .. phase .. ':' .. name
      local oldest = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
      local moved = FINISHED[phase] and tonumber(call('HGET', P .. 'moved', phase .. ':' .. name)) or 0
      local count = moved + (oldest and call('ZCARD', key) or 0)
      if count > 0 then rows[#rows + 1] = {name, phase, count, tonumber(oldest) or NOW_US} end
    end
  end
  return rows
end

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

-- The newest ids up to a score, each with its score. They are those of the named index, or without
-- one those of a phase and a run name, where empty is any.
function reads.list(at, stop)
  local up_to, count, index_name, phase, name = unpack(ARGV, at, stop)
  count = tonumber(count)
  local keys = index_name ~= '' and {P .. index_name} or phase_indexes(phase, name)
  local found, lowest = {}, '-inf'
  for _, key in ipairs(keys) do
    local flat = call('ZREVRANGEBYSCORE', key, up_to, lowest, 'WITHSCORES', 'LIMIT', 0, count)
    for i = 1, #flat, 2 do found[#found + 1] = {flat[i], tonumber(flat[i + 1])} end
    if #flat == 2 * count then lowest = flat[#flat] end
  end
  table.sort(found, function(a, b) return a[2] > b[2] end)
  for i = #found, count + 1, -1 do found[i] = nil end
  return found
end

function reads.size(at, stop)
  local index_name = unpack(ARGV, at, stop)
  return call('ZCARD', P .. index_name)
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

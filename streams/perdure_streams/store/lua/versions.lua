-- The app's versions. The hash `versions` of partition 0 has the time at which each first had a worker,
-- or was last preferred. In each partition, the sorted set `iv` lists the unfinished pinned runs.

local function member_of(run, id) return run.version .. '\0' .. (id or run.id) end

function later.index_version(run, id)
  if FINISHED[run.phase] then
    gather('ZREM', P .. 'iv', member_of(run, id))
  else
    gather('ZADD', P .. 'iv', '0', member_of(run, id))
  end
end

-- An empty version is none.
function later.set_version(run, version)
  if run.version then call('ZREM', P .. 'iv', member_of(run)) end
  set(run, 'version', version ~= '' and version or nil)
  if run.version and not FINISHED[run.phase] then call('ZADD', P .. 'iv', '0', member_of(run)) end
end

function effects.version(_, _, run_id, version) later.set_version(get_run(run_id), version) end

-- An owner lets the run go once its steps in flight have ended.
function ops.move(run_id, _, version)
  local run = get_run(run_id)
  if not run then return REFUSED_MISSING end
  local actor = get_actor(run.actor)
  if run.phase == PHASE_DONE then return 'ok' end
  if not actor or is_tombstone(run) then return REFUSED_EXPIRED end
  later.set_version(run, version)
  if FINISHED[run.phase] then
    append(actor, ENTRY_MOVED, run.id, head('', version), '')
    return 'ok'
  end
  if actor.ready and not actor.fence and home_queue(actor.queue) then
    unqueue(actor)
    set(run, 'note', nil)
  end
  deliver(actor, ENTRY_MOVED, run.id, head('', version), '')
  return 'ok'
end

-- Has the workers look again at which of them are the newest. A version that is `preferred` becomes that.
function writes.list_version(at, stop)
  local version, preferred = unpack(ARGV, at, stop)
  if preferred == '1' or not call('HGET', P .. 'versions', version) then
    local latest = NOW -- the clock may have gone back
    local listed = call('HGETALL', P .. 'versions')
    for i = 2, #listed, 2 do latest = math.max(latest, listed[i] + 1) end
    call('HSET', P .. 'versions', version, format('%d', latest))
    batch.wrote = true
  end
  notify('work', {'versions'})
  return 'ok'
end

function reads.versions() return call('HGETALL', P .. 'versions') end

-- Each version that has unfinished runs here, and how many.
function reads.pinned_counts()
  local counts, from = {}, '-'
  while true do
    local first = call('ZRANGE', P .. 'iv', from, '+', 'BYLEX', 'LIMIT', 0, 1)[1]
    if not first then return counts end
    local version = string.match(first, '^[^%z]*')
    from = '[' .. version .. '\1'
    counts[#counts + 1] = {version, call('ZLEXCOUNT', P .. 'iv', '[' .. first, from)}
  end
end

-- A page of a version's unfinished runs, after the one with this id.
function reads.pinned_runs(at, stop)
  local version, after = unpack(ARGV, at, stop)
  return call('ZRANGE', P .. 'iv', '(' .. version .. '\0' .. after, '(' .. version .. '\1', 'BYLEX', 'LIMIT', 0, PAGE)
end

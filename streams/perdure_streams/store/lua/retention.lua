-- Retention: removing runs that ended before a cutoff, and the history that nothing needs.
--
-- A tree goes from the top down. Each operation takes the retention in milliseconds, so that the
-- cutoff is on the clock that timed the entries.

local EXPIRY_PAGE = 256

local function is_tombstone(run) return FINISHED[run.phase] and not run.ended end

-- Whether a run ended long enough ago to be removed.
local function is_ripe(run, cutoff) return run.ended and run.ended_at <= cutoff end

-- Whether a run may yet watch or restart this child of its own.
local function holds(id, child, cutoff)
  local run = get_run(id)
  if not run then return batch.stored and later.may_be_cold(id) end
  if is_tombstone(run) then return false end
  if is_ripe(run, cutoff) and (run.phase == PHASE_DONE or run.lapsed == run.ended) then return false end
  local adopted = call('ZSCORE', P .. KEY_CHILDREN .. id, child)
  if not adopted then return false end
  -- A task that has started again has no record of the children that it had before.
  local actor = is_task(run.actor) and run.mail and get_actor(run.actor)
  local mail = actor and entry_at(actor, run.mail)
  return not (mail and mail[FIELD_KIND] == ENTRY_CONTINUE and tonumber(adopted) < mail[FIELD_TIME] * 1000)
end

-- Removes a page of what neither the snapshot nor any run needs. Returns whether there is more.
local function trim_history(actor, cutoff)
  if not actor or not actor.needed or actor.deleting then return false end
  if (actor.cold or 0) > (actor.floor or 0) then return false end
  local before = actor.floor or 0
  local limit = math.min(actor.base, actor.needed - 1)
  local items, blocked = {}, false
  local through = read_range(actor, before + 1, math.min(limit, before + 2 * EXPIRY_PAGE), items)
  for _, item in ipairs(items) do
    local _, fields = unpack(item)
    -- A damaged stream is left as it is, and must not hold up the others.
    if #fields ~= FIELD_PAYLOAD or not tonumber(fields[FIELD_TIME]) then return false end
    local seq, run = seq_of(item), get_run(fields[FIELD_RUN])
    blocked = tonumber(fields[FIELD_TIME]) > cutoff or (run and run.origin and seq >= run.origin)
    if blocked then
      through = seq - 1
      break
    end
  end
  if through > before then trim(actor, through) end
  return not blocked and through < limit
end

-- Leaves a tombstone, so that a send that repeats the id does not start the run again.
local function bury(run)
  local tombstone = {phase = run.phase, name = run.name, actor = run.actor, digest = run.digest,
    created = run.created}
  call('SET', P .. KEY_RUN .. run.id, pack(tombstone))
  if not is_task(run.actor) then call('SADD', P .. KEY_TOMBSTONES .. run.actor, run.id) end
  runs[run.id] = nil
end

-- Removes a ripe run that no parent holds, unless its descendants are charged through it.
local function expire(run)
  if run[RUN_UNDER_CEILING] and call('EXISTS', P .. KEY_CHILDREN .. run.id) == 1 then
    set(run, 'lapsed', run.ended)
    return false
  end
  local actor = is_task(run.actor) and get_actor(run.actor)
  if actor then
    revoke(actor)
    drop_actor(actor)
  end
  if run.parent then post({'disown', run.parent, '', run.id}) end
  drop_run(run)
  if run.digest then bury(run) end
  post_commands()
  return true
end

-- Lets one worker begin a pass in each `interval` of milliseconds.
function writes.begin_pass(at, stop)
  local interval = unpack(ARGV, at, stop)
  local due = tonumber(call('GET', P .. 'swept')) or 0
  if due > NOW and due <= NOW + interval then return '' end
  call('SET', P .. 'swept', format('%d', NOW + interval))
  batch.wrote = true
  return 'yours'
end

function reads.begin_pass(_, _, turn)
  if turn == '' then return {} end
  local indexes = {}
  for _, name in ipairs(call('SMEMBERS', P .. 'names')) do
    for phase in pairs(FINISHED) do
      local index_name = KEY_PHASE_INDEX .. phase .. ':' .. name
      if call('EXISTS', P .. index_name) == 1 then indexes[#indexes + 1] = index_name end
    end
  end
  return {indexes}
end

-- Goes through a page of an index, after the `skipped` runs that earlier pages kept. Returns whether
-- there is more, how many stay, and then threes: what is left to do about a run, the run, and its
-- parent or its actor.
function writes.expire_page(at, stop)
  local retention, index_name, skipped = unpack(ARGV, at, stop)
  local cutoff, key, from = NOW - retention, P .. index_name, tonumber(skipped)
  local page = call('ZRANGE', key, from, from + EXPIRY_PAGE - 1, 'WITHSCORES')
  local result, kept, addresses = {#page == 2 * EXPIRY_PAGE and 'more' or '', ''}, 0, {}
  local function leave(...)
    for _, word in ipairs({...}) do result[#result + 1] = word end
  end
  for i = 1, #page, 2 do
    if tonumber(page[i + 1]) > cutoff * 1000 then
      result[1] = ''
      break
    end
    local run = get_run(page[i])
    local ripe, parent = run and is_ripe(run, cutoff), run and run.parent
    kept = kept + 1
    if ripe and parent and partition_of(parent) ~= PARTITION then
      leave('parent', run.id, parent)
    elseif ripe and not (parent and holds(parent, run.id, cutoff)) then
      if not expire(run) then
        leave('children', run.id, '')
      else
        kept = kept - 1
        if not is_task(run.actor) and not addresses[run.actor] then
          addresses[run.actor] = true
          leave('history', run.id, run.actor)
        end
      end
    end
  end
  result[2] = kept
  return result
end

function reads.holds(at, stop)
  local retention, parent, child = unpack(ARGV, at, stop)
  return holds(parent, child, NOW - retention) and 1 or 0
end

-- For a run whose parent, in another partition, does not hold it. Returns what is left to do.
function writes.expire_run(at, stop)
  local retention, run_id = unpack(ARGV, at, stop)
  local run = get_run(run_id)
  if not run or not is_ripe(run, NOW - retention) then return '' end
  return expire(run) and 'history ' .. run.actor or 'children'
end

-- Some of a finished run's children, unless the commands that make them may still be on their way.
function reads.oldest_children(at, stop)
  local run_id = unpack(ARGV, at, stop)
  local run, unsent = get_run(run_id), call('XRANGE', P .. 'outbox', '-', '+', 'COUNT', 1)[1]
  if not run or not run.ended then return {} end
  if unsent and tonumber(string.match(unsent[1], '^%d+')) <= run.ended_at + 1000 then return {} end
  return call('ZRANGE', P .. KEY_CHILDREN .. run.id, 0, EXPIRY_PAGE - 1)
end

function writes.trim_history(at, stop)
  local retention, address = unpack(ARGV, at, stop)
  return trim_history(get_actor(address), NOW - retention) and 'more' or ''
end

-- A page of the tasks that have left earlier generations behind.
function reads.renewed(at, stop)
  local cursor = unpack(ARGV, at, stop)
  return call('SSCAN', P .. 'renewed', cursor, 'COUNT', EXPIRY_PAGE)
end

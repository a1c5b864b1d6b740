-- Retention: removing runs that ended before a cutoff, and the history that nothing needs.
--
-- A tree goes from the top down. Each operation takes the retention in milliseconds, so that the
-- cutoff is on the clock that timed the entries. cold_retention.lua applies these same rules to what
-- has moved to the history store.

local EXPIRY_PAGE = 256

local function is_tombstone(run) return FINISHED[run.phase] and not run.ended end

-- Whether a run ended long enough ago to be removed.
local function is_ripe(run, cutoff) return run.ended and run.ended_at <= cutoff end

-- When a task last continued as new, if that began its present turn. Its record keeps the time once
-- the entry has left Redis.
local function renewed_at(actor, run)
  local mail = actor and is_task(run.actor) and (run.mail or 0) > 1 and entry_at(actor, run.mail)
  if not mail then return run.renewed_at end
  return mail[FIELD_KIND] == ENTRY_CONTINUE and tonumber(mail[FIELD_TIME]) or nil
end

-- Whether a run may yet watch or restart a child of its own, which it adopted at that microsecond.
local function holds(run, actor, adopted, cutoff)
  if is_tombstone(run) or not tonumber(adopted) then return false end
  if is_ripe(run, cutoff) and (run.phase == PHASE_DONE or run.lapsed == run.ended) then return false end
  -- A task that has started again has no record of the children that it had before.
  return tonumber(adopted) >= (renewed_at(actor, run) or 0) * 1000
end

-- What a parent is to its child: 'holds', 'frees', 'gone', or 'cold' if only the history store can
-- say. A child that is `orphaned` has been told that its parent was removed.
local function parent_verdict(id, child, cutoff, orphaned)
  local run = get_run(id)
  if not run then return batch.stored and later.may_be_cold(id, orphaned) and 'cold' or 'gone' end
  return holds(run, get_actor(run.actor), call('ZSCORE', P .. KEY_CHILDREN .. id, child), cutoff) and 'holds' or 'frees'
end

-- The last entry that no load needs. All of a task's entries are those of its one run.
local function trim_limit(actor)
  if not actor or not actor.needed or actor.deleting then return 0 end
  local run = is_task(actor.address) and get_run(string.sub(actor.address, 2))
  return math.min(actor.base, actor.needed - 1, (run and run.origin or math.huge) - 1)
end

-- Removes the entries up to `through`, but stops at one that is young or belongs to a run that
-- stays. Each is given as its number, its time, and the origin of its run or 0 if that has gone.
-- Returns whether it removed them all.
local function trim_unneeded(actor, entries, through, cutoff)
  local all = true
  for _, entry in ipairs(entries) do
    local seq, time, origin = unpack(entry)
    if time > cutoff or (origin > 0 and seq >= origin) then
      -- Every pass looks at such a task. This saves it from reading the entry again.
      if is_task(actor.address) then set(actor, 'oldest', time) end
      through, all = seq - 1, false
      break
    end
  end
  if through > (actor.floor or 0) then trim(actor, through) end
  return all
end

-- Removes a page of what neither the snapshot nor any run needs. Returns 'more' if there is more,
-- and 'cold' if the page is in the history store.
local function trim_history(actor, cutoff)
  local before, limit = actor and actor.floor or 0, trim_limit(actor)
  if limit <= before or (actor.oldest or 0) > cutoff then return '' end
  if (actor.cold or 0) > before then return 'cold' end
  local items, entries = {}, {}
  local through = read_range(actor, before + 1, math.min(limit, before + 2 * EXPIRY_PAGE), items)
  for i, item in ipairs(items) do
    local _, fields = unpack(item)
    -- A damaged stream is left as it is, and must not hold up the others.
    if #fields ~= FIELD_PAYLOAD or not tonumber(fields[FIELD_TIME]) then return '' end
    local run = get_run(fields[FIELD_RUN])
    entries[i] = {seq_of(item), tonumber(fields[FIELD_TIME]), run and run.origin or 0}
  end
  return trim_unneeded(actor, entries, through, cutoff) and through < limit and 'more' or ''
end

-- Leaves a tombstone, so that a send that repeats the id does not start the run again.
local function bury(run)
  local tombstone = {phase = run.phase, name = run.name, digest = run.digest, created = run.created,
    actor = not is_task(run.actor) and run.actor or nil, user = run.project and user_of(run.project)}
  call('SET', P .. KEY_RUN .. run.id, pack(tombstone))
  if run.project then call('SADD', P .. KEY_TRACES .. tombstone.user, TRACE_TOMBSTONE .. run.id) end
  if not is_task(run.actor) then call('SADD', P .. KEY_TOMBSTONES .. run.actor, run.id) end
  runs[run.id] = nil
end

-- Removes a ripe run that no parent holds, unless its descendants are charged through it.
local function expire(run, parent_is_gone)
  if run[RUN_UNDER_CEILING] and call('EXISTS', P .. KEY_CHILDREN .. run.id) == 1 then
    set(run, 'lapsed', run.ended)
    return false
  end
  local actor = get_actor(run.actor)
  if actor and is_task(run.actor) then
    revoke(actor)
    drop_actor(actor)
  elseif actor and run.ended > (actor.expired or 0) then
    set(actor, 'expired', run.ended) -- a delete has to look this far for the entries of such a message
  end
  if run.parent and not parent_is_gone then post({'disown', run.parent, '', run.id}) end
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
    local verdict = ripe and parent and
      (partition_of(parent) ~= PARTITION and 'elsewhere' or parent_verdict(parent, run.id, cutoff, run.orphaned))
    if verdict == 'elsewhere' or verdict == 'cold' then
      leave('parent', run.id, parent)
    elseif ripe and verdict ~= 'holds' then
      if not expire(run, verdict == 'gone') then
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

-- After the parent come some of its children. Returns the last stored turn, and a verdict for each.
function reads.holds(at, stop)
  local retention, parent = unpack(ARGV, at, at + 1)
  local verdicts = {}
  for i = at + 2, stop do verdicts[#verdicts + 1] = parent_verdict(parent, ARGV[i], NOW - retention) end
  return {batch.stored or 0, verdicts}
end

-- For a run that its parent has been found not to hold. Returns what is left to do.
function writes.expire_run(at, stop)
  local retention, run_id, verdict = unpack(ARGV, at, stop)
  local run = get_run(run_id)
  if not run or not is_ripe(run, NOW - retention) then return '' end
  return expire(run, verdict == 'gone') and 'history ' .. run.actor or 'children'
end

-- Some of a finished run's children, unless the commands that make them may still be on their way.
function reads.oldest_children(at, stop)
  local run_id = unpack(ARGV, at, stop)
  local run, unsent = get_run(run_id), call('XRANGE', P .. 'outbox', '-', '+', 'COUNT', 1)[1]
  if not run or not run.ended then return {} end
  if unsent and tonumber(string.match(unsent[1], '^%d+')) <= run.ended_at + 1000 then return {} end
  return call('ZRANGE', P .. KEY_CHILDREN .. run.id, 0, EXPIRY_PAGE - 1)
end

-- An actor whose history is cold is listed until that has been trimmed, since the history store may
-- be down. A task that has left generations behind is listed already, and stays so.
function writes.trim_history(at, stop)
  local retention, address = unpack(ARGV, at, stop)
  local outcome = trim_history(get_actor(address), NOW - retention)
  if batch.stored and not is_task(address) and outcome ~= 'more' then
    batch.wrote = call(outcome == 'cold' and 'SADD' or 'SREM', P .. 'renewed', address) > 0 or batch.wrote
  end
  return outcome
end

-- A page of the actors whose history every pass has to look at.
function reads.renewed(at, stop)
  local cursor = unpack(ARGV, at, stop)
  return call('SSCAN', P .. 'renewed', cursor, 'COUNT', EXPIRY_PAGE)
end

-- Erasing runs and actors. An actor goes a page at a time, and takes no mail meanwhile.
--
-- What is `filed` may have rows in the history store, and leaves an order to delete them.

local PURGE_PAGE = 512

-- Takes a run's record out of Redis, with all that leads to it.
local function remove_run(run, gone)
  if run.indexed and not run.inner then
    call('ZREM', P .. KEY_PHASE_INDEX .. run.indexed .. ':' .. run.name, run.id)
    if run.project then call('ZREM', P .. KEY_PROJECT_INDEX .. run.project, run.id) end
    if run.session then call('ZREM', P .. KEY_SESSION_INDEX .. run.session, run.id) end
    if run.tags then later.unindex_tags(run) end
  end
  if run.version then later.set_version(run, '') end
  if batch.stored and not run.inner then
    for _, child in ipairs(children(run)) do post({'let_go', child, '', run.id, gone}) end
    if run.result then call('ZREM', P .. 'quiet', QUIET_RUN .. run.id) end
  end
  call('UNLINK', P .. KEY_RUN .. run.id, P .. KEY_CHILDREN .. run.id)
  run.dropped, runs[run.id], batch.wrote = true, false, true
end

local function drop_run(run)
  if run.held_in then later.pass_on_usage(run) end
  if run.filed then later.order(ORDER_RUN .. run.id) end
  if run.holds then later.release_values(run) end
  if run.strayed then call('SREM', P .. KEY_TOMBSTONES .. run.actor, run.id) end
  if run.project or run.user then later.note_removal(run) end
  remove_run(run, '1')
end

local function remove_actor(actor)
  local address = actor.address
  if actor.base then call('SREM', P .. 'renewed', address) end
  if batch.stored then call('ZREM', P .. 'quiet', QUIET_ACTOR .. address, QUIET_PREFIX .. address) end
  call('UNLINK', P .. KEY_ACTOR .. address, P .. KEY_STREAM .. address, P .. KEY_SNAPSHOT .. address,
    P .. KEY_BLANKED .. address)
  actor.dropped, actors[address], batch.wrote = true, false, true
end

local function drop_actor(actor)
  if actor.filed then later.order(ORDER_STREAM .. actor.address) end
  if actor.holds then later.release_values(actor) end
  if actor.user then later.forget_users(actor) end
  remove_actor(actor)
  publish(CHANNEL_EVENTS .. actor.address, '')
  for _, reply in ipairs(actor.deleters and unpacked(actor.deleters) or {}) do answer(reply, 'ok') end
end
later.remove_run, later.drop_run, later.remove_actor, later.drop_actor = remove_run, drop_run, remove_actor, drop_actor

-- A run that goes `with_parent` need not tell that.
local function erase_run(actor, run, with_parent)
  if not FINISHED[run.phase] then abort(actor, run) end
  if run.project and is_erasing(run.project) then
    later.leave_children(run)
  else
    for _, child in ipairs(children(run)) do post({'erase', child, '', run.id}) end
  end
  if run.parent and not with_parent then post({'disown', run.parent, '', run.id}) end
  drop_run(run)
end
later.erase_run = erase_run

-- Takes a child off its parent's list.
function ops.disown(run_id, _, child)
  local run = call('ZREM', P .. KEY_CHILDREN .. run_id, child) > 0 and get_run(run_id)
  if not run then return end
  if not run.touched then touch(run) end
  -- If this run has just been restored, it has made a stub for that child. Any command finds out
  -- whether that stands for anything.
  if run.result then post({'disown', child, '', ''}) end
end

-- Returns whether all of the actor that was in Redis is gone, but for its record if it is filed.
local function purge(actor)
  local items, more = read_page(P .. KEY_STREAM .. actor.address, '-', PURGE_PAGE, actor.largest)
  for _, item in ipairs(items) do
    local _, fields = unpack(item)
    local run = fields[FIELD_RUN] and get_run(fields[FIELD_RUN])
    if run and run.actor == actor.address then erase_run(actor, run) end
  end
  local others = call('SPOP', P .. KEY_TOMBSTONES .. actor.address, PURGE_PAGE)
  for _, id in ipairs(others) do
    local run = get_run(id)
    if run then erase_run(actor, run) end
  end
  unqueue(actor)
  if more or #others == PURGE_PAGE or (actor.shared and later.forget_users(actor)) then
    if #items > 0 then trim(actor, seq_of(items[#items])) end
    set_timer(TIMER_PURGE .. actor.address, NOW)
    return false
  end
  call('ZREM', P .. 'timers', TIMER_PURGE .. actor.address, TIMER_REQUEUE .. actor.address)
  if not actor.filed then
    drop_actor(actor)
  else
    call('UNLINK', P .. KEY_STREAM .. actor.address, P .. KEY_SNAPSHOT .. actor.address)
    publish(CHANNEL_EVENTS .. actor.address, '')
    later.order(ORDER_ACTOR .. actor.address)
  end
  return true
end
later.purge = purge

-- A client asks again for each page. A run is answered when the actor is gone.
function ops.delete(address, reply)
  local actor = get_actor(address)
  if not actor and batch.stored then later.repeat_order() end
  if not actor then return 'ok' end
  revoke(actor)
  set(actor, 'deleting', '1')
  local active = actor.active and get_run(actor.active)
  if active then erase_run(actor, active) end
  local purged = purge(actor)
  if is_client(reply) then return purged and 'ok' or REFUSED_DELETING end
  if actor.dropped then return 'ok' end
  local deleters = actor.deleters and unpacked(actor.deleters) or {}
  deleters[#deleters + 1] = reply
  set(actor, 'deleters', pack(deleters))
end

-- The stretches of its actor's stream that hold a finished message's values, as first and last numbers.
-- A backlog may lie between the message and its turn.
local function stretches_of(run)
  if run.signalled or run.mail ~= run.origin then return {run.origin, run.ended} end
  return {run.origin, run.origin, math.max(run.began or run.wrote_after or run.ended - 1, run.origin) + 1, run.ended}
end

-- Removes a message's entries, but for what its actor's state and mailbox are folded from: its
-- changes of state, and its ends. The heads of its steps' arguments stay too, as later ones are read
-- through them. An entry cannot be edited, so one that loses only its payload moves to a sorted set.
local function blank(actor, run, low, high)
  local key = P .. KEY_STREAM .. actor.address
  while low <= high do
    local items = call('XRANGE', key, format('0-%d', low), format('0-%d', high), 'COUNT',
      math.min(fitting(actor.largest), PURGE_PAGE))
    if #items == 0 then return end
    for _, item in ipairs(items) do
      local id, fields = unpack(item)
      local keeps_head = fields[FIELD_KIND] == ENTRY_END or fields[FIELD_KIND] == ENTRY_ARGUMENTS
      local stays = fields[FIELD_KIND] == ENTRY_STATE or (keeps_head and fields[FIELD_PAYLOAD] == '')
      if fields[FIELD_RUN] == run.id and not stays then
        set(actor, 'holes', (actor.holes or 0) + call('XDEL', key, id))
        if keeps_head then
          fields[FIELD_PAYLOAD] = ''
          call('ZADD', P .. KEY_BLANKED .. actor.address, seq_of(item), pack(item))
          set(actor, 'blanked', '1')
        end
      end
    end
    low = seq_of(items[#items]) + 1
  end
end

-- Up to `most` of these items and of the blanked entries among them, and the last number that they cover.
function later.with_blanked(actor, items, low, high, most)
  local blanked = call('ZRANGEBYSCORE', P .. KEY_BLANKED .. actor.address, low, high, 'LIMIT', 0, most)
  if #blanked == 0 then return items, high end
  for _, packed in ipairs(blanked) do items[#items + 1] = unpacked(packed) end
  table.sort(items, function(a, b) return seq_of(a) < seq_of(b) end)
  if #items < most then return items, high end
  for i = #items, most + 1, -1 do items[i] = nil end
  return items, seq_of(items[most])
end

local function blank_in_both_stores(actor, run, stretches)
  set(actor, 'erased', math.max(actor.erased or 0, stretches[#stretches]))
  for i = 1, #stretches, 2 do blank(actor, run, stretches[i], stretches[i + 1]) end
  if actor.filed then later.order(format('%s%d ', ORDER_MESSAGE, stretches[1]) .. run.id, actor.address, stretches) end
end

-- Retention removes a message's record first, and its entries only with the front of the stream.
local function erase_expired_message(run_id)
  local actor = get_actor(string.match(run_id, '^[^~]*'))
  local first = actor and (actor.floor or 0) + 1
  if actor and not actor.deleting and (actor.expired or 0) >= first then
    blank_in_both_stores(actor, {id = run_id}, {first, actor.expired})
  end
end

local function erase_message(actor, run)
  -- Its owner may have started it without having said so yet.
  if actor.fence and not actor.active and not FINISHED[run.phase] then
    revoke(actor)
    enqueue(actor)
  end
  call('SREM', P .. KEY_TOMBSTONES .. run.actor, run.id)
  erase_run(actor, run)
  if run.took and run.phase ~= PHASE_DONE then later.leave_taken(run) end
  if run.ended and not actor.deleting then blank_in_both_stores(actor, run, stretches_of(run)) end
end

-- A task goes whole. What a message has put into its actor's state stays.
function ops.erase(run_id, _, parent)
  local run = get_run(run_id)
  if not run and batch.stored then later.repeat_order() end
  if parent == '' and not (run and run.origin) then erase_expired_message(run_id) end
  if not run or (parent ~= '' and not belongs(run, parent)) then return 'ok' end
  local actor = get_actor(run.actor)
  if not actor then
    drop_run(run)
  elseif is_task(run.actor) then
    erase_run(actor, run, parent ~= '')
    revoke(actor)
    drop_actor(actor)
  else
    erase_message(actor, run)
  end
  return 'ok'
end

-- Erasing runs and actors. An actor goes a page at a time, and takes no mail meanwhile.

local PURGE_PAGE = 512

local function drop_run(run)
  if run.held_in then later.pass_on_usage(run) end
  if run.indexed and not run.inner then
    call('ZREM', P .. KEY_PHASE_INDEX .. run.indexed .. ':' .. run.name, run.id)
    if run.project then call('ZREM', P .. KEY_PROJECT_INDEX .. run.project, run.id) end
    if run.session then call('ZREM', P .. KEY_SESSION_INDEX .. run.session, run.id) end
  end
  call('UNLINK', P .. KEY_RUN .. run.id, P .. KEY_CHILDREN .. run.id)
  run.dropped, runs[run.id], batch.wrote = true, false, true
end

local function drop_actor(actor)
  local address = actor.address
  if actor.base then call('SREM', P .. 'renewed', address) end
  call('UNLINK', P .. KEY_ACTOR .. address, P .. KEY_STREAM .. address, P .. KEY_SNAPSHOT .. address)
  publish(CHANNEL_EVENTS .. address, '')
  actor.dropped, actors[address], batch.wrote = true, false, true
end
later.drop_run, later.drop_actor = drop_run, drop_actor

local function erase_run(actor, run)
  if not FINISHED[run.phase] then abort(actor, run) end
  for _, child in ipairs(children(run)) do post({'erase', child, '', run.id}) end
  if run.parent then post({'disown', run.parent, '', run.id}) end
  drop_run(run)
end

-- Takes a child off its parent's list.
function ops.disown(run_id, _, child)
  batch.wrote = call('ZREM', P .. KEY_CHILDREN .. run_id, child) > 0 or batch.wrote
end

-- Returns whether the actor is gone.
local function purge(actor)
  local items, more = read_page(P .. KEY_STREAM .. actor.address, '-', PURGE_PAGE, actor.largest)
  for _, item in ipairs(items) do
    local _, fields = unpack(item)
    local run = fields[FIELD_RUN] and get_run(fields[FIELD_RUN])
    if run and run.actor == actor.address then erase_run(actor, run) end
  end
  local tombstones = call('SPOP', P .. KEY_TOMBSTONES .. actor.address, PURGE_PAGE)
  for _, id in ipairs(tombstones) do
    local run = get_run(id)
    if run then drop_run(run) end
  end
  unqueue(actor)
  if more or #tombstones == PURGE_PAGE then
    if #items > 0 then trim(actor, seq_of(items[#items])) end
    set_timer(TIMER_PURGE .. actor.address, NOW)
    return false
  end
  call('ZREM', P .. 'timers', TIMER_PURGE .. actor.address, TIMER_REQUEUE .. actor.address)
  drop_actor(actor)
  return true
end
later.purge = purge

local function delete_actor(actor)
  revoke(actor)
  set(actor, 'deleting', '1')
  local active = actor.active and get_run(actor.active)
  if active then erase_run(actor, active) end
  return purge(actor) and 'ok' or REFUSED_DELETING
end

function ops.delete(address, reply)
  local actor = get_actor(address)
  if not actor then return 'ok' end
  local status = delete_actor(actor)
  return is_client(reply) and status or 'ok'
end

-- A task goes whole. A message's entries stay in its actor's stream, whose state they are part of.
function ops.erase(run_id, _, parent)
  local run = get_run(run_id)
  if not run or (parent ~= '' and not belongs(run, parent)) then return 'ok' end
  local actor = get_actor(run.actor)
  if not actor then
    drop_run(run)
  elseif is_task(run.actor) then
    erase_run(actor, run)
    revoke(actor)
    drop_actor(actor)
  else
    -- Its owner may have started it without having said so yet.
    if actor.fence and not actor.active and not FINISHED[run.phase] then
      revoke(actor)
      enqueue(actor)
    end
    call('SREM', P .. KEY_TOMBSTONES .. run.actor, run.id)
    erase_run(actor, run)
  end
  return 'ok'
end

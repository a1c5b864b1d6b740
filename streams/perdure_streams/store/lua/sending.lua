-- The ops that start a run and wait for it.

-- Has `reply` told when the run ends. `revive` says whether a run that has ended starts again.
local function watch(run, reply, revive)
  local revivable = revive == REVIVE_ANY or revive == REVIVE_AFRESH
    or (revive == REVIVE_SWEPT and run.cancelling == 'swept')
  if FINISHED[run.phase] then
    if revivable and run.taker and run.phase ~= PHASE_DONE then return later.pass_to_taker('watch', run, reply, revive) end
    local actor = revivable and run.phase ~= PHASE_DONE and run.ended and get_actor(run.actor)
    if not (actor and later.revive(actor, run, true)) then
      if is_client(reply) then return 'ok' end
      return answer_watcher(run, reply, later.outcome(run))
    end
  elseif revivable and run.cancelling then
    set(run, 'again', run.again or '1')
  end
  if is_client(reply) then
    local session, others = string.sub(reply, 2), run.clients
    if not others then
      set(run, 'clients', session)
    elseif not string.find(others, session, 1, true) then
      set(run, 'clients', others .. ' ' .. session)
    end
    return 'ok'
  end
  if run.watcher then add_finalizer(run, FINALIZER_WATCHER .. reply, '') else set(run, 'watcher', reply) end
  -- A task that has not started waits for nothing, so it closes no cycle.
  if run.phase ~= PHASE_QUEUED or not is_task(run.actor) then post({'probe', run.id, '', reply, 0}) end
end

local function post_mail(actor, run, kind, mail_head, payload)
  if actor.waiting == 0 and not actor.ready then actor.queue = run.queue or 'default' end
  actor.waiting = actor.waiting + 1
  if not run.inner and not is_task(actor.address) then actor.latest = run.id end
  set(run, 'mail', deliver(actor, kind, run.id, mail_head, payload))
end

-- It starts as `followed`, since a reader of events may have subscribed before it existed. The nils
-- reserve room in the table, because growing is much of a table's cost.
local function new_actor(address)
  local incarnation = string.sub(redis.sha1hex(P .. SESSION .. CALL .. format(' %d', unique())), 1, 16)
  local actor = {address = address, inc = incarnation, top = 0, last = 0, waiting = 0, largest = 0, followed = '1',
    grown = nil, touched = nil, queue = nil, ready = nil}
  actors[address] = actor
  touch(actor)
  return actor
end

-- After the queue come more names and values for the run's record.
local function new_run(actor, id, name, digest, queue, ...)
  local run = {id = id, actor = actor.address, name = name, phase = PHASE_QUEUED, created = NOW_US + unique(),
    origin = actor.top + 1, touched = nil, mail = nil, clients = nil}
  runs[id] = run
  touch(run)
  if digest ~= '' then run.digest = digest end
  if queue ~= 'default' then run.queue = queue end
  for i = 1, select('#', ...), 2 do
    local field, value = select(i, ...)
    run[field] = value
  end
  return run
end

function ops.send(run_id, reply, address, message_head, payload, name, digest, queue, flags, revive, delay_ms, ...)
  local run = get_run(run_id)
  if run then
    if run.name ~= name or run.actor ~= address then return REFUSED_TAKEN, run.name end
    if (run.digest or '') ~= digest and not string.find(flags, SEND_EXISTING) then return REFUSED_CONFLICT end
    if revive == REVIVE_AFRESH and run.phase ~= PHASE_DONE and not run.taker then
      if run.ended then
        later.requeue(get_actor(run.actor), run, 'fresh')
      elseif run.cancelling then
        set(run, 'again', 'fresh')
      end
    end
  else
    local actor, project = get_actor(address), ... and project_among(...)
    if project and is_erasing(project) then return REFUSED_ERASING, project end
    if actor and actor.deleting then return REFUSED_DELETING end
    local is_staged = flags == SEND_STAGED
    if is_staged and actor then return REFUSED_OCCUPIED end
    if is_staged and not later.is_all_staged(message_head, payload) then return REFUSED_OVERTAKEN end
    -- A command that nobody waits for must not be refused: it may be what frees a lock.
    if actor and actor.waiting >= WAITING_MESSAGES and reply ~= '' then return REFUSED_CROWDED end
    if batch.full and is_client(reply) then return REFUSED_FULL end
    if actor and actor.waiting > 0 and flags ~= SEND_WATCH then
      if string.find(flags, SEND_REJECT) then return later.reject() end
      if string.find(flags, SEND_INTERRUPT) then later.interrupt(actor) end
    end
    actor = actor or new_actor(address)
    run = new_run(actor, run_id, name, digest, queue, ...)
    if (project or actor.user) and not is_task(address) then note_user(actor, project) end
    if is_staged then
      later.take_staged(actor, run, message_head, payload)
    elseif tonumber(delay_ms) > 0 then
      later.delay(actor, run, message_head, payload, NOW + delay_ms)
    else
      post_mail(actor, run, ENTRY_MESSAGE, message_head, payload)
    end
  end
  local field, steps
  if ... then field, steps = select(-2, ...) end
  -- Only a run that starts, or starts over, is told of steps elsewhere. One that starts has the field,
  -- because `new_run` has copied it with the rest.
  if field == SEND_ELSEWHERE and (run[field] or revive == REVIVE_AFRESH and run.phase ~= PHASE_DONE) then
    run[field] = nil
    deliver(get_actor(run.actor), ENTRY_ELSEWHERE, run.id, head('', steps), '')
  end
  if watches(flags) then return watch(run, reply, revive) end
  return 'ok'
end

function ops.watch(run_id, reply, revive)
  local run = get_run(run_id)
  if not run then return REFUSED_MISSING end
  return watch(run, reply, revive)
end

-- Delivers the answer to a run's call, unless the attempt at the run that made the call is over.
function ops.reply(run_id, _, reply, status, payload)
  local inc, mail, key = string.match(reply, REPLY_CALL_PATTERN)
  local run = get_run(run_id)
  if run and #payload == REFERENCE_BYTES then set(run, 'holds', '1') end -- it is lent, wanted or not
  local actor = run and not FINISHED[run.phase] and run.mail == tonumber(mail) and get_actor(run.actor)
  if not actor or actor.inc ~= inc then return 'ok' end
  local awaited = run.owes and call('HDEL', P .. KEY_FINALIZERS .. run.id, FINALIZER_AWAITED .. key) > 0
  if string.find(key, '/', 1, true) and status ~= ANSWER_CHANGED then -- a step's attempt has asked for a permit
    later.deliver_permit(actor, run.id, head(key, status), payload)
  elseif awaited or status ~= REFUSED_DEADLOCK then
    deliver(actor, ENTRY_REPLY, run.id, head(key, status), payload)
  end
  return 'ok'
end

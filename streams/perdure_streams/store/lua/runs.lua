-- A run's finalizers, and its end.
--
-- The hash `o:<run>` holds the finalizers: what must be done whichever way the run ends. The first
-- character of a field gives its kind, and protocol/constants.py lists the kinds. A call's key follows,
-- or a watcher's ticket. A run that has the hash is marked `owes`.

local function unique()
  batch.serial = batch.serial + 1
  return batch.serial
end

-- Commands queue up, so that a deep tree needs no deep stack. commands.lua carries them out.
local function post(command)
  local queued = batch.commands
  if queued then queued[#queued + 1] = command else batch.commands = {command} end
end

local function add_finalizer(run, field, value)
  set(run, 'owes', '1')
  call('HSET', P .. KEY_FINALIZERS .. run.id, field, value)
  batch.wrote = true
end

-- Answers a run, by a command to its reply address. A client gets the op's own result instead.
local function answer(reply, status, payload)
  local id = string.match(reply, REPLY_RUN_PATTERN)
  if id then post({'reply', id, '', reply, status, payload or ''}) end
end

local function answer_watcher(run, reply, phase, payload)
  if #payload == REFERENCE_BYTES then later.lend(run, string.match(reply, REPLY_RUN_PATTERN), payload) end
  answer(reply, phase, payload)
end

local function tell_clients(run, phase, payload)
  if not run.clients then return end
  local news = #payload < NOTIFICATION_BYTES and {'ended', run.id, phase, payload} or {'ended', run.id, '', ''}
  for session in string.gmatch(run.clients, '%S+') do notify(CHANNEL_PROCESS .. session, news) end
  set(run, 'clients', nil)
end

local SYSTEM_RESULT_MS = 60000

local function finish(actor, run, seq, phase, payload)
  if run.mail and not run.taker then set(actor, 'waiting', actor.waiting - 1) end
  if actor.waiting == 0 then actor.latest = nil end
  if actor.active == run.id then
    set(actor, 'active', nil)
    actor.parked, actor.seen, actor.listening = nil, nil, nil
  end
  if actor.seat and not actor.active then later.vacate(actor) end
  set(run, 'note', nil)
  if run.held_in then later.pass_on_usage(run) end
  -- `again` means that the run was asked to restart while it was still cleaning up after a cancel.
  local again = run.again == 'fresh' and phase ~= PHASE_DONE or run.again and phase == PHASE_CANCELLED
  if again and later.revive(actor, run, false) then return end
  set(run, 'ended', seq)
  run.phase, run.ended_at = phase, NOW
  local awaited = run.clients
  tell_clients(run, phase, payload)
  -- Most runs have one watcher at most, and so need no hash of finalizers.
  if run.watcher then
    answer_watcher(run, run.watcher, phase, payload)
    run.watcher = nil
  end
  if run.took then later.tell_taken(run) end
  if run.owes then later.run_finalizers(run, phase, payload) end
  if not run.inner then return end
  if not awaited then return later.drop_run(run) end
  -- A system actor's stream may be gone by the time that a client asks for the result, having missed
  -- the notification or needing to confirm it. So the run's record keeps the result for a while.
  run.result = payload
  later.set_timer(TIMER_DROP_RESULT .. run.id, NOW + SYSTEM_RESULT_MS)
end

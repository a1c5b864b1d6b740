-- Timers, which any worker's poll fires. A member of the sorted set is one character for its kind,
-- and then its subject. protocol/constants.py lists the kinds.
--
-- What is stored:
--   timers: By due time: `tKEY RUN` a run's timer, `dRUN` a delay, `uRUN` passing on a checkpoint's usage,
--       `wADDRESS` (format 1) another try at finding a worker, `pADDRESS` the next page of a delete, `mID` a
--       reminder, `jPROJECT` waking its waiters, `sPROJECT` returning its spare seats, `xRUN` the removal of a
--       system actor's run, `vID HOME` and then `VID HOME` a large value that nothing refers to yet.

local TIMER_PAGE = 256

local function set_timer(member, due)
  local key = P .. 'timers'
  call('ZADD', key, format('%d', due), member)
  batch.wrote = true
  if call('ZRANK', key, member) == 0 then notify('work', {'due', due}) end
end
later.set_timer = set_timer

-- `milliseconds` is a time if `how` is 'at', and otherwise a delay.
function effects.arm(_, _, run_id, key, how, milliseconds)
  local run = get_run(run_id)
  add_finalizer(run, FINALIZER_TIMER .. key, '')
  -- NOW is rounded down, and a timer must never fire early.
  set_timer(timer_member(run, key), how == 'at' and tonumber(milliseconds) or NOW + 1 + milliseconds)
end

function effects.disarm(_, _, run_id, key)
  local run = get_run(run_id)
  if take_finalizer(run, FINALIZER_TIMER .. key) then call('ZREM', P .. 'timers', timer_member(run, key)) end
end

-- Keeps a new run's message out of the mailbox until it is due.
function later.delay(actor, run, message_head, payload, due)
  actor.queue = actor.queue or run.queue or 'default'
  append(actor, ENTRY_DELAYED, run.id, message_head, payload)
  -- A system actor trims its stream as it goes, which may remove that entry, so the run keeps a copy.
  if run.inner then add_finalizer(run, FINALIZER_MESSAGE, pack({message_head, payload})) end
  run.note, run.due = 'its delay', due
  set_timer(TIMER_DELAY .. run.id, due)
end

local function wake_run(subject)
  local key, id = string.match(subject, '^(%S+) (.*)$')
  local run = get_run(id)
  if run and take_finalizer(run, FINALIZER_TIMER .. key) then deliver(get_actor(run.actor), ENTRY_FIRED, id, head(key, ''), '') end
end

local function end_delay(id)
  local run = get_run(id)
  local actor = run and not run.mail and not FINISHED[run.phase] and get_actor(run.actor)
  -- A system actor with nothing else to remember has been dropped meanwhile.
  if not actor and run and run.inner and not run.mail then actor = new_actor(run.actor) end
  if not actor or actor.deleting then return end
  set(run, 'note', nil)
  if run.deferred then return later.requeue(actor, run, run.deferred) end
  local kept = take_finalizer(run, FINALIZER_MESSAGE)
  if kept then return post_mail(actor, run, ENTRY_MESSAGE, unpack(unpacked(kept))) end
  local fields = entry_at(actor, run.origin)
  if fields then post_mail(actor, run, ENTRY_MESSAGE, fields[FIELD_HEAD], fields[FIELD_PAYLOAD]) end
end

local function drop_result(id)
  local run = get_run(id)
  if run and run.result then later.drop_run(run) end
end

-- Only format 1 set these, to try again to find a worker with an actor's code.
local function requeue_actor(address)
  local actor = get_actor(address)
  if actor and not actor.deleting then enqueue(actor) end
end

local function pass_on_usage(id)
  local run = get_run(id)
  if run then later.pass_on_usage(run) end
end

local function purge_more(address)
  local actor = get_actor(address)
  if actor and actor.deleting then later.purge(actor) end
end

local fire = {
  [TIMER_OF_RUN] = wake_run,
  [TIMER_DELAY] = end_delay,
  [TIMER_DROP_RESULT] = drop_result,
  [TIMER_REQUEUE] = requeue_actor,
  [TIMER_USAGE] = pass_on_usage,
  [TIMER_PURGE] = purge_more,
  [TIMER_PROJECT] = function(subject) later.project_timer(subject) end,
  [TIMER_SPARE_SEATS] = function(subject) later.offer_spare_seats(subject) end,
  [TIMER_REMINDER] = function(id) post({'ring', id, ''}) end,
  [TIMER_VALUE] = function(subject) later.warn_of_value(subject) end,
  [TIMER_DROP_VALUE] = function(subject) later.drop_value(subject) end,
}

function later.fire_timers()
  local key = P .. 'timers'
  for _, member in ipairs(call('ZRANGEBYSCORE', key, '-inf', NOW_TEXT, 'LIMIT', 0, TIMER_PAGE)) do
    call('ZREM', key, member)
    local kind, subject = string.sub(member, 1, 1), string.sub(member, 2)
    fire[kind](subject)
    batch.wrote = true
  end
  post_commands()
end

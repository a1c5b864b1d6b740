-- Acting on a run from outside: signals, cancels and resumes.

-- Takes the actor from its owner, which learns of it by a notification or at its next commit.
local function revoke(actor)
  if actor.fence then notify_owner(actor, {'check', actor.address}) end
  unqueue(actor)
end

local CLOSING_MS = 1000

-- A receipt is `MARK@SECOND;`. A run keeps those of its signals until that second, to know a repeat.
local function keep_receipt(run, receipt)
  local current = string.gsub(run.receipts or '', '%w+@(%d+);', function(second)
    if tonumber(second) * 1000 < NOW then return '' end
  end)
  set(run, 'receipts', current .. receipt)
end

function ops.signal(run_id, reply, name, payload, receipt)
  local run = get_run(run_id)
  if not run then return REFUSED_MISSING end
  if receipt and string.find(run.receipts or '', receipt, 1, true) then return 'ok' end
  if FINISHED[run.phase] then return REFUSED_FINISHED, run.phase end
  if run.taker then return later.pass_to_taker('signal', run, reply, name, payload) end
  if batch.full and is_client(reply) then return REFUSED_FULL end
  local actor = get_actor(run.actor)
  -- Its owner is about to end it, having seen every signal so far. A client asks again in a moment.
  -- A sender that is a run cannot ask again, and the owner may be frozen. In those cases the owner
  -- is fenced out, so that the end is not committed and the next owner sees this signal.
  if run.closing then
    if is_client(reply) and math.abs(NOW - run.closing) < CLOSING_MS then return 'closing' end
    set(run, 'closing', nil)
    if actor.fence then revoke(actor) end
  end
  set(run, 'signalled', deliver(actor, ENTRY_SIGNAL, run.id, head('', name), payload))
  if receipt then keep_receipt(run, receipt) end
  return 'ok'
end

local function mail_head(run, name) return head(format('%d', not run.taker and run.mail or 0), name) end

-- Ends a run without its code. Its owner, if it may be executing the run, is fenced out.
local function abort(actor, run)
  local current = actor.active == run.id or is_task(actor.address)
  if current then
    revoke(actor)
    set(actor, 'crashes', nil)
  end
  if not run.mail then call('ZREM', P .. 'timers', TIMER_DELAY .. run.id) end
  set(run, 'again', nil)
  local seq = append(actor, ENTRY_END, run.id, mail_head(run, PHASE_CANCELLED), '')
  if actor.fence then notify_owner(actor, {'check', actor.address}) end
  finish(actor, run, seq, PHASE_CANCELLED, '')
  -- An actor that stood in line for this run's queue must not go on waiting for a worker of it.
  local unowned = not current and not actor.active and not actor.fence and run.mail and not run.taker
  if unowned and (actor.waiting == 0 or run.queue == actor.queue or home_queue(actor.queue)) then
    unqueue(actor)
    set(actor, 'queue', 'default')
  end
  if (current or unowned) and actor.waiting > 0 then enqueue(actor) end
end

local function children(run) return call('ZRANGE', P .. KEY_CHILDREN .. run.id, 0, -1) end

local function cancel_children(run, how)
  for _, child in ipairs(children(run)) do post({'cancel', child, '', how, run.id}) end
end

function effects.cancel_children(_, _, run_id, how) cancel_children(get_run(run_id), how) end

-- Whether what happens to `parent` extends to this run.
local function belongs(run, parent)
  return run.parent == parent and is_task(run.actor) and run.bond ~= BOND_DETACHED
end

-- `how` is '', 'all' or 'force'. `parent` is given if the cancel comes down from that run.
function ops.cancel(run_id, reply, how, parent)
  local run = get_run(run_id)
  if not run then return REFUSED_MISSING end
  -- A parent stops its managed children itself, unless it cannot: then `how` is 'all'.
  if parent ~= '' and (not belongs(run, parent) or (run.bond and how == '')) then return 'ok' end
  local force = how == 'force' and how or ''
  if FINISHED[run.phase] then
    if parent ~= '' then cancel_children(run, how) end
    return 'ok'
  end
  if run.taker then return later.pass_to_taker('cancel', run, reply, how, parent) end
  set(run, 'again', nil)
  if run.cancelling and force == '' and run.phase ~= PHASE_PARKED then return 'ok' end
  set(run, 'cancelling', parent ~= '' and 'swept' or 'asked')
  local actor = get_actor(run.actor)
  local current = actor.active == run.id
  -- An owner starts a run before it commits that, so a run in the mailbox is surely unstarted only
  -- if its actor has no owner.
  local unstarted = not current and (not run.mail or not actor.fence)
  if unstarted or run.phase == PHASE_PARKED or (force ~= '' and (current or is_task(run.actor))) then
    abort(actor, run)
    cancel_children(run, force == '' and 'all' or force)
  else
    deliver(actor, ENTRY_CANCEL, run.id, mail_head(run, force), '')
  end
  return 'ok'
end

-- Why a finished run cannot carry on from its records, if it cannot.
local function resume_refusal(actor, run)
  if run.spent then return REFUSED_COMPENSATED end
  if run.began and (actor.changed_at or 0) > run.began and actor.changed_at ~= run.kept then return REFUSED_STALE end
end

local function requeue(actor, run, how, keep_delay, resume_head)
  if keep_delay and not run.mail and (run.due or 0) > NOW then
    set(run, 'deferred', how)
    set(run, 'note', 'its delay')
    set_timer(TIMER_DELAY .. run.id, run.due)
  else
    post_mail(actor, run, ENTRY_RESUME, resume_head or head(format('%d', run.origin), how), '')
  end
  set(run, 'phase', PHASE_QUEUED)
  for _, field in ipairs({'ended', 'ended_at', 'spent', 'cancelling', 'again', 'result', 'closing'}) do
    set(run, field, nil)
  end
  if how == 'fresh' then set(run, 'began', nil) end
  if how == 'fresh' and run.version then later.set_version(run, '') end
  if run.took and how == 'fresh' then later.give_back(run, 0) end
  if run.took then later.tell_taken(run) end
end
later.requeue = requeue

-- Resumes a run for its parent, if it can be. One that has not `finished` is ending just now.
function later.revive(actor, run, finished)
  local fresh = not finished and run.again == 'fresh'
  if not fresh and resume_refusal(actor, run) then return false end
  if not finished then later.run_finalizers(run) end
  requeue(actor, run, fresh and 'fresh' or 'park', finished)
  return true
end

-- A run that starts over, or goes back to a step, has to end its attempt first.
local function unpark(actor, run, how, resume_head)
  set(actor, 'parked', nil)
  set(actor, 'crashes', nil)
  set(run, 'note', nil)
  if how == 'fresh' or resume_head then
    revoke(actor)
    set(actor, 'active', nil)
    set(actor, 'listening', nil)
    set(actor, 'waiting', actor.waiting - 1)
    append(actor, ENTRY_END, run.id, mail_head(run, PHASE_CANCELLED), '')
    later.run_finalizers(run)
    requeue(actor, run, how, false, resume_head)
  else
    set(run, 'phase', PHASE_QUEUED)
    deliver(actor, ENTRY_UNPARK, run.id, head('', how), '')
  end
  return 'ok'
end

function ops.resume(run_id, reply, how, resume_head)
  local run = get_run(run_id)
  if not run then return REFUSED_MISSING end
  if run.taker and run.phase ~= PHASE_DONE then return later.pass_to_taker('resume', run, reply, how) end
  local actor = get_actor(run.actor)
  if run.phase == PHASE_PARKED then
    return resume_head and resume_refusal(actor, run) or unpark(actor, run, how, resume_head)
  end
  if run.phase ~= PHASE_FAILED and run.phase ~= PHASE_CANCELLED then return REFUSED_UNRESUMABLE, run.phase end
  if not actor or not run.ended then return REFUSED_EXPIRED end
  local refusal = how ~= 'fresh' and resume_refusal(actor, run)
  if refusal then return refusal end
  requeue(actor, run, how, false, resume_head)
  return 'ok'
end

-- The client has worked out the entry's head from the records of the attempt that had this mail.
function ops.rewind(run_id, reply, resume_head, mail)
  local run = get_run(run_id)
  if run and run.mail ~= tonumber(mail) then return REFUSED_OVERTAKEN end
  return ops.resume(run_id, reply, '', resume_head)
end

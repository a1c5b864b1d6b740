-- A running handler's taking of the messages that are next in its mailbox.
--
-- The run lists them in `took`, and each names it as its `taker`. A taken run is out of the mailbox,
-- and has no turn of its own: it ends whenever its taker does, and in the same way.

local function taken_by(run) return run.took and unpacked(run.took) or {} end

-- The ids of the runs that the owner offers follow. They are taken up to the first that something
-- has happened to since it was sent. Each one's arguments are copied into the taker's records.
-- After each id come its arguments if its message has moved to the history store, or else ''.
function effects.take(actor, _, run_id, key, ...)
  local run = get_run(run_id)
  local took = taken_by(run)
  local before = #took
  local offered = {...}
  for i = 1, #offered, 2 do
    local id, payload = offered[i], offered[i + 1]
    local other = get_run(id)
    local is_untouched = other and other.phase == PHASE_QUEUED and not (other.cancelling or other.signalled)
    if not is_untouched then break end
    if payload == '' then
      local message = entry_at(actor, other.mail)
      if not message then break end
      payload = message[FIELD_PAYLOAD]
      if #payload == REFERENCE_BYTES then later.lend(other, run_id, payload) end
    end
    append(actor, ENTRY_JOINED, id, mail_head(other, run_id), '')
    append(actor, ENTRY_TAKEN, run_id, head('', id), payload)
    set(other, 'phase', PHASE_WAITING)
    other.taker, other.note, took[#took + 1] = run_id, 'the run ' .. run_id .. ', which has taken it', id
    actor.waiting = actor.waiting - 1
  end
  if #took > before then
    set(run, 'took', pack(took))
    call('HINCRBY', P .. 'counts', 'taken', #took - before)
  end
  actor.listening = nil
  append(actor, ENTRY_REPLY, run_id, head(key, 'ok'), '')
  actor.news = actor.top
end

-- The active run waits for a message, so the next one is news.
function effects.listen(actor)
  set(actor, 'listening', '1')
  if actor.waiting > 1 then actor.news = actor.top end
end

-- Has the taken runs after the first `kept` go back to the mailbox, for turns of their own.
function later.give_back(run, kept)
  local took = taken_by(run)
  for i = kept + 1, #took do post({'untake', took[i], '', run.id}) end
  set(run, 'took', kept > 0 and pack({unpack(took, 1, kept)}) or nil)
end

function effects.give_back(_, _, run_id, kept) later.give_back(get_run(run_id), tonumber(kept)) end

function ops.untake(run_id, _, taker)
  local run = get_run(run_id)
  local actor = run and run.taker == taker and get_actor(run.actor)
  if not actor or actor.deleting then return end
  set(run, 'taker', nil)
  run.note = nil
  requeue(actor, run, 'fresh')
end

-- For a taker that has just ended, or been resumed.
function later.tell_taken(run)
  for _, id in ipairs(taken_by(run)) do post({'follow', id, '', run.id}) end
end

-- Brings a taken run into step with its taker, whatever has happened since this was posted.
function ops.follow(run_id, _, taker_id)
  local run, taker = get_run(run_id), get_run(taker_id)
  local actor = run and run.taker == taker_id and run.origin and get_actor(run.actor)
  if not actor or actor.deleting then return end
  -- While this run was being restored, its taker may have moved to the history store.
  if run.ended and not taker then return post({'lead', taker_id, '', run_id}) end
  if run.ended and run.ended > (taker.ended or math.huge) then return end
  if run.ended then
    set(run, 'phase', PHASE_WAITING)
    run.wrote_after = run.wrote_after or run.ended - 1
    run.note, run.ended, run.ended_at, run.result = 'the run ' .. taker_id .. ', which has taken it', nil, nil, nil
  end
  if taker and not FINISHED[taker.phase] then return end
  local phase, payload = PHASE_CANCELLED, ''
  if taker and taker.ended then phase, payload = later.outcome(taker) end
  if #payload == REFERENCE_BYTES then later.lend(taker, run_id, payload) end
  finish(actor, run, append(actor, ENTRY_END, run_id, mail_head(run, phase), payload), phase, payload)
end

function ops.lead(taker_id, _, run_id)
  if get_run(taker_id) then post({'follow', run_id, '', taker_id}) end
end

-- For a taker that is being deleted. The runs that have failed with it can then be resumed by themselves.
function later.leave_taken(run)
  for _, id in ipairs(taken_by(run)) do post({'lose_taker', id, '', run.id, run.began}) end
end

-- It counts as having begun with its taker, since what that has left in the state cannot be undone.
function ops.lose_taker(run_id, _, taker_id, began)
  local run = get_run(run_id)
  if not (run and run.taker == taker_id and run.ended) then return end
  set(run, 'taker', nil)
  run.began = began
end

-- Passes a command for a taken run on to its taker. A client is told to do that itself.
function later.pass_to_taker(op, run, reply, ...)
  if is_client(reply) then return RETRY_TAKER, run.taker end
  post({op, run.taker, reply, ...})
end

function later.reject()
  call('HINCRBY', P .. 'counts', 'rejected', 1)
  batch.wrote = true
  return REFUSED_BUSY
end

-- For a message that interrupts. An owner starts a run before it commits that, so a lone run in the
-- mailbox counts as active.
function later.interrupt(actor)
  local id = actor.active or actor.waiting == 1 and actor.latest
  if not id then return end
  ops.cancel(id, '', '', '')
  call('HINCRBY', P .. 'counts', 'interrupted', 1)
end

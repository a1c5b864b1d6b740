-- Parking a run, and the count of its workers' deaths that may lead to that.

local function park(actor, run, reason, commit)
  activate(actor, run, PHASE_PARKED, reason, commit)
  set(actor, 'parked', '1')
  if actor.seat then later.vacate(actor) end
  tell_clients(run, PHASE_PARKED, reason)
  free_permits(actor, run)
end

function effects.park(actor, commit, run_id, reason) park(actor, get_run(run_id), reason, commit) end

-- Parks an actor whose stream cannot be read, through its active run or the oldest recent open one.
function effects.quarantine(actor, commit, reason)
  local run = actor.active and get_run(actor.active)
  local latest = run and {} or read_page(P .. KEY_STREAM .. actor.address, '+', PAGE, actor.largest)
  for _, item in ipairs(latest) do
    local _, fields = unpack(item)
    local other = fields[FIELD_RUN] and get_run(fields[FIELD_RUN])
    if other and other.mail and not FINISHED[other.phase] then run = other end
  end
  if run then park(actor, run, reason, commit) else set(actor, 'waiting', 0) end
  set(actor, 'news', nil)
end

-- It keeps its seat. Under a cap it might else be refused one after each wait, and never have its turn.
function effects.await_trial(actor, commit, run_id, note) activate(actor, get_run(run_id), PHASE_WAITING, note, commit) end

function effects.trial(actor) set(actor, 'trial', NOW) end

function effects.outlived(actor) set(actor, 'outlived', '1') end

function effects.progress(actor)
  for _, field in ipairs({'crashes', 'lasted', 'trial', 'outlived'}) do set(actor, field, nil) end
end

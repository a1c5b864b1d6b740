-- The rarer effects, by which an owner keeps the records of its actor and runs up to date.

function effects.note(_, _, run_id, note) set(get_run(run_id), 'note', note) end

function effects.pin(_, commit, run_id, position)
  local run = get_run(run_id)
  set(run, RUN_PINNED, commit.first + position)
  run.pinned = nil
end

function effects.changed(actor, commit, position) set(actor, 'changed_at', commit.first + position) end

-- The same for a change that a resume of the run can undo: what its failure has kept, or the undoing.
function effects.kept(actor, commit, run_id, position)
  local run = get_run(run_id)
  local could_resume = (actor.changed_at or 0) <= (run.began or math.huge) or actor.changed_at == run.kept
  set(actor, 'changed_at', commit.first + position)
  set(run, 'kept', could_resume and actor.changed_at or nil)
  run.began = run.began or commit.ended or commit.first - 1
end

function effects.renew(actor, commit, run_id, position, origin)
  local run = get_run(run_id)
  later.run_finalizers(run)
  set(run, 'mail', commit.first + position)
  set(run, 'origin', tonumber(origin))
  set(actor, 'active', nil)
  set(actor, 'seen', nil)
end

function effects.reached(actor, _, seq)
  if actor.active then set(actor, 'seen', tonumber(seq)) end
end

-- A run has begun an at-most-once step. It and its ancestors note the step's name, so that an ancestor
-- that starts over takes over the child that leads there, and starts no second one.
function effects.once(_, _, run_id, step) post({'once', run_id, '', step}) end

function ops.once(run_id, _, step)
  local run = get_run(run_id)
  if not run or string.find(' ' .. (run.once or '') .. ' ', ' ' .. step .. ' ', 1, true) then return end
  set(run, 'once', run.once and run.once .. ' ' .. step or step)
  if run.parent then post({'once', run.parent, '', step}) end
end

-- The run's handler has ended on a drain of signals. ops.signal says what that does to senders.
function effects.closing(_, _, run_id) set(get_run(run_id), 'closing', NOW) end

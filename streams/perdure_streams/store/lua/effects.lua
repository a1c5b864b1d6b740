-- What an ordinary run's commits do besides appending. Other effects are with their subjects.

local function activate(actor, run, phase, note, commit)
  set(actor, 'active', run.id)
  set(run, 'phase', phase)
  if run.closing then set(run, 'closing', nil) end
  set(run, 'note', note ~= '' and note or nil)
  if not run.began and not is_task(actor.address) then set(run, 'began', commit.ended or commit.first - 1) end
end

local NO_SETTINGS = {weight = 1}

-- A project's weight and concurrency, of which every partition has a copy.
local function settings_of(project)
  if project == '' then return NO_SETTINGS end
  local known = batch.settings or {}
  batch.settings = known
  if not known[project] then
    local stored = call('HGET', P .. 'projects', project)
    known[project] = stored and unpacked(stored) or NO_SETTINGS
  end
  return known[project]
end

-- A run that goes on needs a seat, if its project has a cap or its queue is being shared out. If the cap
-- has none, the actor goes back into line. Its owner starts no step before it has had this answer.
function effects.phase(actor, commit, run_id, phase, note)
  local run = get_run(run_id)
  local project = run.project or ''
  local lacks_seat = actor.fence and actor.seat ~= project
  if phase ~= PHASE_RUNNING then
    if actor.seat then later.vacate(actor) end
  elseif lacks_seat and (actor.counted or actor.seat or settings_of(project).concurrency) then
    post_commands() -- the last run's seat may be on its way back
    if not later.take_seat(actor, project) then
      activate(actor, run, PHASE_WAITING, 'a slot of its project, which is at its cap', commit)
      return later.release(actor, commit.seen, '', true, commit.has_permit)
    end
  end
  activate(actor, run, phase, note, commit)
end

function effects.finish(actor, commit, run_id, position, phase, remark)
  local run, seq, entry_at = get_run(run_id), commit.first + position, commit.entries_at + position * ENTRY_WORDS
  local _, _, _, payload = unpack(ARGV, entry_at, entry_at + ENTRY_WORDS - 1)
  -- A run that ends in its first commit has no `began`. Erasing it needs to know where its records are.
  if position ~= '0' and not run.began and ARGV[entry_at - ENTRY_WORDS + 1] == run_id and not is_task(run.actor) then
    run.wrote_after = commit.ended or commit.first - 1
  end
  commit.ended = seq -- the next run may begin in this very commit
  if remark == 'spent' then set(run, 'spent', '1') end
  if remark == 'changed' then set(actor, 'changed_at', seq) end
  finish(actor, run, seq, phase, payload)
end

function effects.post(_, _, ...) post({...}) end

function effects.adopt(_, _, run_id, child)
  call('ZADD', P .. KEY_CHILDREN .. run_id, 'NX', format('%d', NOW_US + unique()), child)
end

function effects.add_finalizer(_, _, run_id, field, value)
  add_finalizer(get_run(run_id), field, value)
  -- deadlocks.lua caches whom each run awaits, and this run may now await another.
  if batch.cached_waits and batch.cached_waits[run_id] then batch.cached_waits = nil end
end

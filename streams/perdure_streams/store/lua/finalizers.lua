-- Running and dropping a run's finalizers. runs.lua says what they are.

-- Removes one finalizer, and returns its value if the run had it.
local function take_finalizer(run, field)
  if not run.owes then return false end
  local key = P .. KEY_FINALIZERS .. run.id
  local value = call('HGET', key, field)
  if value then batch.wrote = call('HDEL', key, field) > 0 end
  return value
end

local function finalizers_of(run) return run.owes and call('HGETALL', P .. KEY_FINALIZERS .. run.id) or {} end

local function timer_member(run, key) return TIMER_OF_RUN .. key .. ' ' .. run.id end

-- Runs all of a run's finalizers. Watchers are answered if there is a `phase`, and kept otherwise.
function later.run_finalizers(run, phase, payload)
  if not run.owes then return end
  local finalizers = finalizers_of(run)
  call('UNLINK', P .. KEY_FINALIZERS .. run.id)
  set(run, 'owes', nil)
  for i = 1, #finalizers, 2 do
    local field, value = finalizers[i], finalizers[i + 1]
    local kind, rest = string.sub(field, 1, 1), string.sub(field, 2)
    if kind == FINALIZER_TIMER then
      call('ZREM', P .. 'timers', timer_member(run, rest))
    elseif kind == FINALIZER_COMMAND or kind == FINALIZER_VOLATILE then
      post(unpacked(value))
    elseif kind == FINALIZER_WATCHER and phase then
      answer_watcher(run, rest, phase, payload)
    elseif kind == FINALIZER_WATCHER then
      add_finalizer(run, field, '')
    end
  end
end

-- Gives back the permits of the active run, if there is one, because its steps have stopped.
-- Raising `deaths` makes the next owner's steps ask for new permits, and not trust the recorded ones.
local function free_permits(actor, run)
  set(actor, 'deaths', (actor.deaths or 0) + 1)
  local finalizers = run and finalizers_of(run) or {}
  for i = 1, #finalizers, 2 do
    local field = finalizers[i]
    if string.sub(field, 1, 1) == FINALIZER_VOLATILE then post(unpacked(take_finalizer(run, field))) end
  end
end

function effects.drop_finalizer(_, _, run_id, field) take_finalizer(get_run(run_id), field) end

-- Posts now what the run's end would have posted.
function effects.run_finalizer(_, _, run_id, field)
  local command = take_finalizer(get_run(run_id), field)
  if command then post(unpacked(command)) end
end

-- Reminders: named values, each of which has a message sent when it is due.
--
-- A reminder's record has its sealed `state`, a `version` that every write changes, the `ring` command
-- that sends the message, and perhaps when it is `due` and the `user` that it belongs to. It rings again
-- and again until it is written, so a message that is lost or fails only delays it.

local RING_AGAIN_MS = 60000
local REMINDER_WORDS = 7

local function get_reminder(id)
  local stored = call('GET', P .. KEY_REMINDER .. id)
  return stored and unpacked(stored)
end

-- Every score in an index of reminders is 0, so it is in the order of their ids.
function later.store_reminder(id, reminder)
  call('SET', P .. KEY_REMINDER .. id, pack(reminder))
  call('ZADD', P .. KEY_REMINDER_INDEX, 0, id)
  if reminder.user then call('ZADD', P .. KEY_REMINDER_INDEX .. reminder.user, 0, id) end
  call(reminder.due and 'SREM' or 'SADD', P .. 'undated', id)
  batch.wrote, batch.raises_format = true, true
end

-- After the id come the version that the caller has read or '', the new version, the project, the due
-- time, the state and the ring. The rest are packed commands, which are posted only with this write.
function writes.put_reminder(at, stop)
  local id, expected, version, project, due, state, ring = unpack(ARGV, at, at + REMINDER_WORDS - 1)
  local old = get_reminder(id)
  if (old and old.version or '') ~= expected then return REFUSED_STALE end
  if project ~= '' and is_erasing(project) then return REFUSED_ERASING end
  if batch.full and not old then return REFUSED_FULL end
  local user = project ~= '' and user_of(project) or nil
  later.store_reminder(id, {version = version, user = user, due = tonumber(due), state = state, ring = ring})
  if due == '' then call('ZREM', P .. 'timers', TIMER_REMINDER .. id) else set_timer(TIMER_REMINDER .. id, tonumber(due)) end
  for i = at + REMINDER_WORDS, stop do post(unpacked(ARGV[i])) end
  post_commands()
  return 'ok'
end

-- The actor that it rings goes too, with any message that it has yet to handle.
local function drop_reminder(id)
  local reminder = get_reminder(id)
  if not reminder then return false end
  call('UNLINK', P .. KEY_REMINDER .. id)
  call('ZREM', P .. KEY_REMINDER_INDEX, id)
  if reminder.user then call('ZREM', P .. KEY_REMINDER_INDEX .. reminder.user, id) end
  call('SREM', P .. 'undated', id)
  call('ZREM', P .. 'timers', TIMER_REMINDER .. id)
  local _, _, _, address = unpack(unpacked(reminder.ring))
  post({'delete', address, ''})
  batch.wrote = true
  return true
end

function writes.delete_reminder(at)
  local found = drop_reminder(ARGV[at])
  post_commands()
  return found and 'ok' or REFUSED_MISSING
end

-- The message's id has the version in it, so one that is still waiting is not sent twice.
function ops.ring(id)
  local reminder = get_reminder(id)
  if not reminder then return end
  post(unpacked(reminder.ring))
  set_timer(TIMER_REMINDER .. id, NOW + RING_AGAIN_MS)
end

-- Has a reminder rung when this run ends, or now if it has.
function ops.ring_after(run_id, _, id)
  local run, ring = get_run(run_id), {'ring', id, ''}
  if not run or FINISHED[run.phase] then return post(ring) end
  add_finalizer(run, FINALIZER_COMMAND .. 'ring ' .. id, pack(ring))
end

-- The time, and then its version and state if there is such a reminder.
function reads.reminder(at)
  if batch.budget <= 0 then return RETRY_READ end
  local reminder = get_reminder(ARGV[at])
  if not reminder then return {NOW} end
  batch.budget = batch.budget - #reminder.state
  return {NOW, reminder.version, reminder.state}
end

-- So many ids after a given one, of a project's reminders or with '' of all.
function reads.reminder_ids(at, stop)
  local project, after, count = unpack(ARGV, at, stop)
  local key = P .. KEY_REMINDER_INDEX .. (project ~= '' and user_of(project) or '')
  return call('ZRANGE', key, '(' .. after, '+', 'BYLEX', 'LIMIT', 0, count)
end

function reads.count_reminders() return {call('ZCARD', P .. KEY_REMINDER_INDEX), call('SCARD', P .. 'undated')} end

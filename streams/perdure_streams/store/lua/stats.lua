-- Stats for monitoring. None takes longer for the number of runs stored.

-- The lines that are next show well enough how long work waits.
local LINES_TIMED = 64

local function added_at(id) return id and tonumber(string.match(id, '^%d+')) or NOW end

-- The actors in a queue's lines, how long the first in any has waited, and how many more are at a cap.
local function in_lines(queue)
  local count, oldest, capped = 0, NOW_US, 0
  local projects = call('ZRANGE', P .. KEY_PROJECTS_WAITING .. queue, 0, -1, 'WITHSCORES')
  for i = 1, #projects, 2 do
    local key = line_key(queue, projects[i])
    if tonumber(projects[i + 1]) >= AT_ITS_CAP then
      capped = capped + call('ZCARD', key)
    else
      count = count + call('ZCARD', key)
    end
    if tonumber(projects[i + 1]) < AT_ITS_CAP and i < 2 * LINES_TIMED then
      local last_rank = call('ZRANGE', key, -1, -1, 'WITHSCORES')[2] or 0
      local firsts = {call('ZRANGE', key, 0, 0)[1], call('ZRANGEBYSCORE', key, last_rank, last_rank, 'LIMIT', 0, 1)[1]}
      for _, member in ipairs(firsts) do oldest = math.min(oldest, string.sub(member, 1, PLACE_DIGITS)) end
    end
  end
  return count, math.floor((NOW_US - oldest) / 1000), capped
end

-- The actors of a queue that no worker holds, how long the oldest has been ready, and those at a cap.
local function backlog(queue)
  local ready = P .. KEY_READY .. queue
  local size, count, age, capped = call('XLEN', ready), in_lines(queue)
  if size == 0 then return {queue, count, age, capped} end
  local _, _, _, _, _, leased, _, last_delivered = unpack(call('XINFO', 'GROUPS', ready)[1])
  local unread = call('XRANGE', ready, '(' .. last_delivered, '+', 'COUNT', 1)[1]
  count, age = count + size - leased, math.max(age, NOW - added_at(unread and unread[1]))
  for _, consumer in ipairs(call('XINFO', 'CONSUMERS', ready, GROUP)) do
    local _, name, _, pending = unpack(consumer)
    if name == ORPHANS and pending > 0 then
      local _, _, idle = unpack(call('XPENDING', ready, GROUP, '-', '+', 1, ORPHANS)[1])
      count, age = count + pending, math.max(age, idle)
    end
  end
  return {queue, count, age, capped}
end

function reads.stats()
  local queues = {}
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    if not home_queue(queue) then queues[#queues + 1] = backlog(queue) end
  end
  local due = tonumber(next_due()) or NOW
  local awaited, waiters = call('SMEMBERS', P .. 'awaited'), 0
  for _, project in ipairs(awaited) do waiters = waiters + call('ZCARD', P .. KEY_PROJECT_WAITERS .. project) end
  return {queues, call('ZCARD', P .. 'timers'), NOW - due, #awaited, waiters, call('HGETALL', P .. 'counts')}
end

-- Makes the caller the one process that reports the fleet's stats, for so many milliseconds,
-- unless another is and still has its connection. Returns whether it is.
function reads.reporter(at, stop)
  local milliseconds = unpack(ARGV, at, stop)
  local key = P .. 'fleet'
  local holder, ends = string.match(call('HGET', key, 'reporter') or '', '^(%S+) (%d+)')
  local current = holder and tonumber(ends) > NOW and ends - milliseconds <= NOW -- the clock may have gone back
  if current and holder ~= SESSION and call('SPUBLISH', P .. CHANNEL_PROCESS .. holder, '') > 0 then
    return 0
  end
  call('HSET', key, 'reporter', SESSION .. ' ' .. format('%d', NOW + milliseconds))
  return 1
end

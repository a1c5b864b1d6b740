-- The lines in front of a ready stream, which decide who is next. Each project that has work in a
-- queue has a line there: a sorted set of its actors, by rank and then by arrival. The queue's own
-- sorted set has those projects. Runs with no project are in the project ''.
--
-- An actor in a line has its `rank`, its project as `line`, and the time of its arrival as `ready`.
--
-- What is stored:
--   w:LENGTH:QUEUEPROJECT: A project's line in a queue whose name has that length: 16 digits of the time of arrival
--       in microseconds, and the address. The score is the actor's `rank`.
--   wp:QUEUE: The projects that have a line, the next first. The score is negative for one that has just come, and
--       10^15 at its cap.
--   ws:QUEUE: While any line exists: the queue's clock under the empty name, each project's share under `=PROJECT`,
--       and its turns under `#PROJECT`.

local GROUP = 'workers'

-- Within one priority.
local RANKS, RANK_PERMIT, RANK_WOKEN, RANK_CHILD, RANK_ROOT = 4, 0, 1, 2, 3

local function line_key(queue, project) return P .. KEY_LINE .. #queue .. ':' .. queue .. project end

local function priority_of(rank) return -math.floor(rank / RANKS) end

-- Counts actors that have become ready. `batch.ready` lists their queues, and `counts` them.
local function note_ready(queue, count)
  local ready = batch.ready or {counts = {}, arrivals = {}, waiting = {}}
  batch.ready = ready
  if not ready.counts[queue] then
    ready[#ready + 1] = queue
    if call('SADD', P .. 'queues', queue) == 1 then
      redis.pcall('XGROUP', 'CREATE', P .. KEY_READY .. queue, GROUP, '0', 'MKSTREAM')
    end
  end
  ready.counts[queue] = (ready.counts[queue] or 0) + count
end

-- Workers are told whose work waits in a queue: its project, or 0 for several, and its top priority.
local function note_waiting(queue, project, priority)
  local waiting = batch.ready.waiting[queue]
  if not waiting then
    batch.ready.waiting[queue] = {project, priority}
  elseif waiting[1] ~= project or waiting[2] < priority then
    waiting[1], waiting[2] = waiting[1] == project and project or 0, math.max(waiting[2], priority)
  end
end

local function join_line(actor, project, rank)
  note_ready(actor.queue, 1)
  note_waiting(actor.queue, project, priority_of(rank))
  batch.joined = (batch.joined or 0) + 1
  set(actor, 'ready', format('%016d', NOW_US + batch.joined))
  actor.rank, actor.line = rank, project ~= '' and project or nil
  local arrivals = batch.ready.arrivals
  arrivals[#arrivals + 1], arrivals[#arrivals + 2] = actor, actor.ready
end

-- Writes the batch's arrivals into their lines. That is put off, as one may be handed off instead.
local function line_up()
  local arrivals, lines = batch.ready.arrivals, {}
  batch.ready.arrivals = {}
  for i = 1, #arrivals, 2 do
    local actor, place = arrivals[i], arrivals[i + 1]
    if actor.ready == place then
      local queue, project = actor.queue, actor.line or ''
      local key = line_key(queue, project)
      local words = lines[key]
      if not words or #words > MOST_WORDS then
        -- A score below zero marks a project that has yet to be served since it came.
        call('ZADD', P .. KEY_PROJECTS_WAITING .. queue, 'NX', format('%d', place - 2 ^ 53), project)
        words = {'ZADD', key}
        lines[key], lines[#lines + 1] = words, words
      end
      words[#words + 1], words[#words + 2] = actor.rank, place .. actor.address
      if actor.rank % RANKS == RANK_PERMIT then
        call('ZADD', P .. KEY_PERMIT_HOLDERS .. queue, 0, place .. actor.address)
        notify('work', {'permit'})
      end
    end
  end
  for i = 1, #lines do call(unpack(lines[i])) end
end

-- For a project whose line is empty. When nothing waits, there is nothing to share.
local function close_line(queue, project)
  local key = P .. KEY_PROJECTS_WAITING .. queue
  if call('ZREM', key, project) > 0 and call('EXISTS', key) == 0 then
    call('UNLINK', P .. KEY_SHARES .. queue)
    if batch.shares then batch.shares[queue] = nil end
  end
end

local function leave_line(actor)
  local queue, project, member = actor.queue, actor.line or '', actor.ready .. actor.address
  local key = line_key(queue, project)
  if actor.rank % RANKS == RANK_PERMIT then call('ZREM', P .. KEY_PERMIT_HOLDERS .. queue, member) end
  if call('ZREM', key, member) > 0 and call('EXISTS', key) == 0 then
    close_line(queue, project)
    if batch.caps or call('HEXISTS', P .. 'caps', project) == 1 then later.return_spare_seats(project, 0) end
  end
  actor.rank = nil
end

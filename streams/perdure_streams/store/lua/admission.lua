-- Moving actors from the lines into the ready stream, at the moment when a worker claims them.

-- So that they never starve, one turn in so many goes to new roots, and one to new children.
local RESERVED_TURN = 16
local PLACE_DIGITS, PROJECTS_NAMED = 16, 4

-- The score of a project that waits for a seat under its cap. No other score is as high.
local AT_ITS_CAP = 1e15

-- The actor that a member of a line stands for, unless that is out of date.
local function actor_in_line(member)
  local actor = unless_damaged(get_actor, string.sub(member, PLACE_DIGITS + 1))
  return actor and actor.ready == string.sub(member, 1, PLACE_DIGITS) and actor
end

local function enter_stream(actor)
  set(actor, 'ready', call('XADD', P .. KEY_READY .. actor.queue, '*', 'a', actor.address))
  actor.rank = nil
end

-- Of a line that is longer than `count`: the members that the reserved turns go to, and then its head.
local function with_reserved_turns(queue, project, first, count)
  local turn = call('HINCRBY', P .. KEY_SHARES .. queue, '#' .. project, count)
  local top, members, chosen = first[2] - first[2] % RANKS, {}, {}
  for rank = top + RANK_CHILD, top + RANK_ROOT do
    local due = turn + (rank % 2) * RESERVED_TURN / 2
    local turns = math.floor(due / RESERVED_TURN) - math.floor((due - count) / RESERVED_TURN)
    if turns > 0 then
      for _, member in ipairs(call('ZRANGEBYSCORE', line_key(queue, project), rank, rank, 'LIMIT', 0, turns)) do
        members[#members + 1], chosen[member] = member, true
      end
    end
  end
  for i = 1, #first, 2 do
    if #members < count and not chosen[first[i]] then members[#members + 1] = first[i] end
  end
  return members
end

-- Admits up to `count` of a project's actors. Returns them, and whether its line has more.
local function admit_from(queue, project, count)
  local key, members, admitted = line_key(queue, project), {}, {}
  local first = call('ZRANGE', key, 0, count, 'WITHSCORES')
  local has_more = #first > 2 * count
  if has_more then
    members = with_reserved_turns(queue, project, first, count)
    call('ZREM', key, unpack(members))
  else
    for i = 1, #first, 2 do members[#members + 1] = first[i] end
    call('DEL', key)
    close_line(queue, project)
  end
  for _, member in ipairs(members) do
    local actor = actor_in_line(member)
    if not actor or actor.rank % RANKS == RANK_PERMIT then call('ZREM', P .. KEY_PERMIT_HOLDERS .. queue, member) end
    if actor then
      enter_stream(actor)
      admitted[#admitted + 1] = actor
    end
  end
  batch.wrote = true
  return admitted, has_more
end

-- The first two projects that may have a turn, each with its score.
local function next_projects(queue)
  local flat = call('ZRANGE', P .. KEY_PROJECTS_WAITING .. queue, 0, 1, 'WITHSCORES')
  local score, second_score = tonumber(flat[2]) or AT_ITS_CAP, tonumber(flat[4]) or AT_ITS_CAP
  return score < AT_ITS_CAP and flat[1], score, second_score < AT_ITS_CAP and flat[3], second_score
end

-- Whether all that has just arrived is of one kind, for this queue, and has nobody to wait behind.
local function need_no_line(queue, arrivals)
  local line, rank = arrivals[1].line, arrivals[1].rank
  for i = 1, #arrivals, 2 do
    local actor = arrivals[i]
    local is_alike = actor.queue == queue and actor.line == line and actor.rank == rank
    if not is_alike or actor.ready ~= arrivals[i + 1] then return false end
  end
  return not settings_of(line or '').concurrency and call('EXISTS', P .. KEY_PROJECTS_WAITING .. queue) == 0
end

-- A child task that is claimed in the call that made it is never stored as queued, which spares its
-- record and the indexes a write. If its worker does not begin it, `queue_again` puts that right.
local function start_at_once(actor)
  local run = is_task(actor.address) and get_run(string.sub(actor.address, 2))
  if run and not run.indexed and actor.top == 1 then run.phase = PHASE_RUNNING end
end

-- Returns how many of the queue's actors it has admitted, which is up to `room`. While no project
-- has had to wait beside another, nothing is counted.
local function admit(queue, room)
  local ready = batch.ready
  if ready and ready.counts[queue] and ready.arrivals[1] then
    local arrivals = ready.arrivals
    if #arrivals <= 2 * room and need_no_line(queue, arrivals) then
      for i = 1, #arrivals, 2 do
        if arrivals[i].rank % RANKS == RANK_CHILD then start_at_once(arrivals[i]) end
        enter_stream(arrivals[i])
      end
      ready.counts[queue], ready.arrivals = ready.counts[queue] - #arrivals / 2, {}
      return #arrivals / 2
    end
    line_up()
  end
  local project, score, rival = next_projects(queue)
  if not project then return 0 end
  if rival or settings_of(project).concurrency or call('HEXISTS', P .. KEY_SHARES .. queue, '') == 1 then
    return later.admit_by_shares(queue, room)
  end
  local admitted, has_more = admit_from(queue, project, room)
  if has_more and score < 0 then call('ZADD', P .. KEY_PROJECTS_WAITING .. queue, 1, project) end
  return #admitted
end

-- Adds to `waiting`, which is as in `note_waiting`, what the queue has. Workers even out the shares
-- between partitions, so with several the next few projects follow, each with its weight.
local function describe_waiting(queue, waiting)
  local project, _, rival = next_projects(queue)
  if not project then return end
  local rank = call('ZRANGE', line_key(queue, project), 0, 0, 'WITHSCORES')[2] or 0
  waiting[1] = not rival and (waiting[1] or project) == project and project or 0
  waiting[2] = math.max(waiting[2] or -math.huge, priority_of(rank))
  if PARTITIONS == 1 then return end
  local key, below_cap = P .. KEY_PROJECTS_WAITING .. queue, format('%d', AT_ITS_CAP - 1)
  for _, each in ipairs(call('ZRANGEBYSCORE', key, '-inf', below_cap, 'LIMIT', 0, PROJECTS_NAMED)) do
    waiting[#waiting + 1] = {each, tostring(settings_of(each).weight)}
  end
end

-- A cap on a project's running slots, over all partitions.
--
-- The project's home partition has as many seats as the cap. It counts those that are `out`, and
-- keeps the `wants` of the partitions that ask for more. A partition counts the seats that it has
-- `asked` for and those that it has `spare`, and returns each seat after one use. Commands between
-- partitions arrive exactly once, so no seat is ever made or lost. The hash `caps` has this state for
-- as long as any of it is in use.

-- A spare seat goes back after this long, since its queue may have no worker.
local SPARE_MS = 5000

local function cap_of(project)
  local all = batch.caps or {}
  batch.caps = all
  if not all[project] then
    local stored = call('HGET', P .. 'caps', project)
    all[project] = stored and unpacked(stored) or {out = 0, wants = {}, asked = 0, spare = 0, borrowed = 0}
    all[#all + 1] = project
  end
  return all[project]
end

function later.save_caps()
  for _, project in ipairs(batch.caps) do
    local cap = batch.caps[project]
    if cap.out + #cap.wants + cap.asked + cap.spare + cap.borrowed > 0 then
      call('HSET', P .. 'caps', project, pack(cap))
    else
      call('HDEL', P .. 'caps', project)
    end
  end
  batch.wrote = true
end

local function most_seats(project) return settings_of(project).concurrency or math.huge end

-- At home: grants the free seats, one at a time to each partition that wants any.
local function grant_seats(project)
  local cap, granted, partitions = cap_of(project), {}, {}
  while cap.wants[1] and cap.out < most_seats(project) do
    local partition, wanted = unpack(table.remove(cap.wants, 1))
    if wanted > 1 then table.insert(cap.wants, {partition, wanted - 1}) end
    if not granted[partition] then table.insert(partitions, partition) end
    cap.out, granted[partition] = cap.out + 1, (granted[partition] or 0) + 1
  end
  for _, partition in ipairs(partitions) do post({'seats_granted', partition, '', project, granted[partition]}) end
end

function ops.seats_wanted(_, _, project, partition, count)
  table.insert(cap_of(project).wants, {partition, count})
  grant_seats(project)
end

function ops.seats_returned(_, _, project, count)
  local cap = cap_of(project)
  cap.out = math.max(cap.out - count, 0)
  grant_seats(project)
end

-- `more` are seats that have been taken, and not used after all.
function later.return_spare_seats(project, more)
  local cap = cap_of(project)
  if cap.spare + more > 0 then post({'seats_returned', partition_of(project), '', project, cap.spare + more}) end
  cap.spare = 0
end

-- Lets the project have turns again wherever it has a line. Returns whether it has any.
local function reopen_lines(project)
  local any = false
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    local key = line_key(queue, project)
    local rank = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
    if rank then
      call('ZADD', P .. KEY_PROJECTS_WAITING .. queue, 0, project)
      note_ready(queue, call('ZCARD', key))
      note_waiting(queue, project, priority_of(rank))
      any = true
    end
  end
  return any
end

function ops.seats_granted(_, _, project, count)
  local cap = cap_of(project)
  cap.asked, cap.spare = math.max(cap.asked - count, 0), cap.spare + count
  if not reopen_lines(project) or not settings_of(project).concurrency then
    later.return_spare_seats(project, 0)
  elseif PARTITIONS > 1 then
    set_timer(TIMER_SPARE_SEATS .. project, NOW + SPARE_MS)
  end
end

function later.take_capped_seat(project)
  local cap = cap_of(project)
  if cap.spare > 0 then
    cap.spare = cap.spare - 1
  elseif partition_of(project) == PARTITION and not cap.wants[1] and cap.out < most_seats(project) then
    cap.out = cap.out + 1
  else
    return false
  end
  return true
end

-- Lets one actor past the cap for each of the project's steps that only waits for a nested permit.
function later.borrow_seat(project, loans)
  local cap = cap_of(project)
  if cap.borrowed >= loans then return end
  cap.borrowed = cap.borrowed + 1
  return 'borrowed'
end

function later.free_capped_seat(project, how)
  if how == 'borrowed' then
    cap_of(project).borrowed = math.max(cap_of(project).borrowed - 1, 0)
    notify('work', {'permit'})
  else
    post({'seats_returned', partition_of(project), '', project, 1})
  end
end

local function ask_for_seats(project, waiting)
  local cap = cap_of(project)
  if cap.asked > 0 or waiting == 0 then return end
  cap.asked = math.min(waiting, most_seats(project))
  post({'seats_wanted', partition_of(project), '', project, PARTITION, cap.asked})
end

-- Takes the project out of the queue's turns until a seat is granted.
function later.wait_for_seats(queue, project)
  call('ZADD', P .. KEY_PROJECTS_WAITING .. queue, format('%d', AT_ITS_CAP), project)
  ask_for_seats(project, math.max(call('ZCARD', line_key(queue, project)), 1))
end

-- Other partitions get a chance at the spare seats. This one asks again at once, or a worker that
-- has room only now and then might never find a seat here.
function later.offer_spare_seats(project)
  local spare = cap_of(project).spare
  later.return_spare_seats(project, 0)
  ask_for_seats(project, spare)
end

-- Every partition is sent this when a project's settings change. They are empty for none.
function ops.settings(_, _, project, settings)
  local key = P .. 'projects'
  if settings == '' then call('HDEL', key, project) else call('HSET', key, project, settings) end
  if batch.settings then batch.settings[project] = nil end
  if settings == '' then call('ZREM', P .. 'timers', TIMER_SPARE_SEATS .. project) end
  later.return_spare_seats(project, 0)
  reopen_lines(project)
  grant_seats(project)
  notify('work', {'project', project})
end

-- A project's record: its settings, and what it has spent in the latest day and month. It is in the
-- partition of the project's name, with the runs that wait for it to change.
--
-- Lua knows no time zones, so whoever spends or tops up names the day, as 2027-01-31, or the month, as 2027-01.
--
-- The record's fields, with costs in billionths:
--   weight, concurrency, tokens, cost, per, tz, on_spent: Its settings.
--   day, day_in, day_out, day_cost, and the same for month: The latest period in which it has spent, and how much.
--   extra, extra_tokens, extra_cost: The latest period for which it has been topped up, and by how much.
--   version: Rises whenever its waiters are woken.
--   wake_at, wake_before: When to wake them at the latest; the version up to which they are being woken, a page at
--       a time.

local WAKE_PAGE = 512
local AMOUNTS = {'_in', '_out', '_cost'}

local function get_project(name)
  local stored = call('GET', P .. KEY_PROJECT .. name)
  return stored and unpacked(stored) or {version = 0}
end

local function save_project(name, project)
  call('SET', P .. KEY_PROJECT .. name, pack(project))
  batch.wrote = true
end

function reads.project(at) return call('GET', P .. KEY_PROJECT .. ARGV[at]) or '' end

function reads.project_names() return call('HKEYS', P .. 'projects') end

function later.spread_settings(name, project)
  local settings = project.weight and pack({weight = project.weight, concurrency = project.concurrency}) or ''
  for partition = 0, PARTITIONS - 1 do post({'settings', partition, '', name, settings}) end
end

-- The set `awaited` has the projects that have waiters, for the metrics.
function later.add_waiter(name, reply, version)
  call('ZADD', P .. KEY_PROJECT_WAITERS .. name, version, reply)
  call('SADD', P .. 'awaited', name)
end

local function remove_waiters(name, ...)
  local key = P .. KEY_PROJECT_WAITERS .. name
  if call('ZREM', key, ...) == 0 then return end
  if call('EXISTS', key) == 0 then call('SREM', P .. 'awaited', name) end
  batch.wrote = true
end

-- Answers a page of the runs that began to wait before `wake_before`, and sets the timer for the rest.
local function wake_waiters(name, project)
  local key = P .. KEY_PROJECT_WAITERS .. name
  local page = call('ZRANGEBYSCORE', key, '-inf', project.wake_before, 'LIMIT', 0, WAKE_PAGE)
  if page[1] then remove_waiters(name, unpack(page)) end
  for _, reply in ipairs(page) do answer(reply, ANSWER_CHANGED) end
  if #page < WAKE_PAGE then project.wake_before = nil end
  local due = project.wake_before and NOW or project.wake_at
  if due then set_timer(TIMER_PROJECT .. name, due) else call('ZREM', P .. 'timers', TIMER_PROJECT .. name) end
end

-- Waiters are scored by the version that they saw, so this wakes all that there are.
local function changed(name, project)
  project.wake_before, project.wake_at, project.version = project.version, nil, project.version + 1
  wake_waiters(name, project)
  save_project(name, project)
end

function later.project_timer(name)
  local project = get_project(name)
  if not project.wake_before then return changed(name, project) end
  wake_waiters(name, project)
  save_project(name, project)
end

local SETTINGS = {'weight', 'concurrency', 'tokens', 'cost', 'per', 'tz', 'on_spent'}

function ops.set_project(name, _, packed)
  local project, settings = get_project(name), unpacked(packed)
  for _, field in ipairs(SETTINGS) do project[field] = settings[field] end
  batch.raises_format = true
  later.spread_settings(name, project)
  changed(name, project)
  return 'ok'
end

function ops.forget_project(name)
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    call('HDEL', P .. KEY_SHARES .. queue, '=' .. name, '#' .. name)
  end
  local project = {version = get_project(name).version}
  later.spread_settings(name, project)
  changed(name, project)
  if not project.wake_before then call('DEL', P .. KEY_PROJECT .. name) end
  return 'ok'
end

function ops.top_up_project(name, _, period, tokens, cost)
  local project = get_project(name)
  if project.extra ~= period then project.extra, project.extra_tokens, project.extra_cost = period, 0, 0 end
  project.extra_tokens, project.extra_cost = project.extra_tokens + tokens, project.extra_cost + cost
  changed(name, project)
  return 'ok'
end

-- What arrives after a later period has begun counts in that one.
function ops.spend(name, _, day, ...)
  local project, amounts = get_project(name), {...}
  for _, per in ipairs({'day', 'month'}) do
    local period = per == 'day' and day or string.sub(day, 1, 7)
    local is_new = period > (project[per] or '')
    if is_new then project[per] = period end
    for i, kind in ipairs(AMOUNTS) do project[per .. kind] = (is_new and 0 or project[per .. kind]) + amounts[i] end
  end
  save_project(name, project)
end

-- Answers once the record is past `version`, and at the time `due` at the latest.
function ops.await_project(name, reply, version, due)
  local project = get_project(name)
  version, due = tonumber(version), tonumber(due)
  if project.version ~= version or due <= NOW then return ANSWER_CHANGED end
  later.add_waiter(name, reply, version)
  project.wake_at = math.min(project.wake_at or due, due)
  if not project.wake_before then set_timer(TIMER_PROJECT .. name, project.wake_at) end
  save_project(name, project)
end

function ops.stop_awaiting_project(name, _, reply) remove_waiters(name, reply) end

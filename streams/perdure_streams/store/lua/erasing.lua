-- Erasing a project, a page at a time. admin/erasing.py says in what order.
--
-- While a partition has the project's *erasure*, a hash, it takes no new run or reminder of the project,
-- and counts there what is removed. Every operation that removes something is refused without that
-- hash, so a process that was frozen cannot touch what the project has made since the erase ended.
--
-- What is stored:
--   y:USER: An erase that is under way: the `project`, its caller's last `beat`, and counts of what has been
--       removed. While it exists the project takes no new work.

-- How many runs, actors, tombstones or reminders one call removes, give or take an actor's page.
local ERASURE_PAGE = 256

local function tally(project, what, count)
  call('HINCRBY', P .. KEY_ERASURE .. user_of(project), what, count)
  batch.erased, batch.wrote = (batch.erased or 0) + count, true
end

-- What drop_run and drop_actor do about users.

-- The run may be all that tells who has used an actor of format 1.
function later.note_removal(run)
  if run.user then return call('SREM', P .. KEY_TRACES .. run.user, TRACE_TOMBSTONE .. run.id) end
  local actor = not is_task(run.actor) and get_actor(run.actor)
  if actor and not actor.deleting then note_user(actor, run.project) end
  if is_erasing(run.project) then tally(run.project, 'runs', 1) end
end

-- Takes an actor out of some of its users' traces. Returns whether more are left.
function later.forget_users(actor)
  local key, trace = P .. KEY_USERS .. actor.address, TRACE_ACTOR .. actor.address
  local users = actor.user and {actor.user} or call('ZRANGE', key, 0, ERASURE_PAGE - 1)
  for _, user in ipairs(users) do call('SREM', P .. KEY_TRACES .. user, trace) end
  if actor.shared and users[1] then call('ZREM', key, unpack(users)) end
  return #users == ERASURE_PAGE
end

-- The project's own children are erased in their turn, and others stay. Telling each of very many that
-- its parent has gone would hold up the server, and would only save it a stub.
function later.leave_children(run)
  local key = P .. KEY_CHILDREN .. run.id
  local count = call('ZCARD', key)
  if count > ERASURE_PAGE then call('UNLINK', key) else batch.erased = (batch.erased or 0) + count end
end

-- The erasure itself.

function writes.begin_erasure(at)
  local project = ARGV[at]
  call('HSET', P .. KEY_ERASURE .. user_of(project), 'project', project, 'beat', NOW_TEXT)
  batch.erasing, batch.wrote, batch.raises_format = nil, true, true
  return 'ok'
end

-- The time, and the fields of the erasure with this user.
function reads.erasure(at) return {NOW, call('HGETALL', P .. KEY_ERASURE .. ARGV[at])} end

-- Defines an operation whose first argument is the project. `act` is given all of them.
local function while_erasing(name, act)
  writes[name] = function(at, stop)
    if not is_erasing(ARGV[at]) then return REFUSED_FINISHED end
    local result = act(unpack(ARGV, at, stop))
    post_commands()
    return result or 'ok'
  end
end

-- The same, for one that is put off if this call has done its share.
local function in_pages(name, act)
  while_erasing(name, function(...) return (batch.erased or 0) >= ERASURE_PAGE and RETRY_READ or act(...) end)
end

-- Says that the caller is still at work.
while_erasing('erasure_beat', function(project)
  call('HSET', P .. KEY_ERASURE .. user_of(project), 'beat', NOW_TEXT)
  batch.wrote = true
end)

while_erasing('tally_erased', function(project, what, count) tally(project, what, count) end)

-- Returns the counts, each after its name.
while_erasing('end_erasure', function(project)
  local key = P .. KEY_ERASURE .. user_of(project)
  call('HDEL', key, 'project', 'beat')
  local counts = call('HGETALL', key)
  call('DEL', key)
  batch.erasing, batch.wrote = nil, true
  return counts
end)

-- Reminders.

in_pages('erase_reminders', function(project)
  local ids = call('ZRANGE', P .. KEY_REMINDER_INDEX .. user_of(project), 0, ERASURE_PAGE - 1)
  for _, id in ipairs(ids) do drop_reminder(id) end
  if ids[1] then tally(project, 'reminders', #ids) end
  return #ids == ERASURE_PAGE and RETRY_READ
end)

-- A system actor's results, which are kept for a while and found by the timers that drop them.

-- Looks at a page of the timers that are due by a time, or with '' at the latest that can be such. Returns
-- the time to go on from or 0, and the id and the result of each run of this actor.
function reads.kept_results(at, stop)
  local address, latest = unpack(ARGV, at, stop)
  local prefix, found = TIMER_DROP_RESULT .. address .. '~', {}
  latest = tonumber(latest) or NOW + SYSTEM_RESULT_MS
  local page = call('ZREVRANGEBYSCORE', P .. 'timers', format('%d', latest), '-inf', 'WITHSCORES', 'LIMIT', 0, PAGE)
  for i = 1, #page, 2 do
    local run = string.sub(page[i], 1, #prefix) == prefix and get_run(string.sub(page[i], 2))
    if run and run.result then found[#found + 1] = {run.id, run.result} end
  end
  return {#page == 2 * PAGE and math.min(tonumber(page[#page]), latest - 1) or 0, found}
end

-- Traces.

function reads.traces(at, stop)
  local project, cursor = unpack(ARGV, at, stop)
  return call('SSCAN', P .. KEY_TRACES .. user_of(project), cursor, 'COUNT', ERASURE_PAGE)
end

local function drop_tombstone(project, run)
  call('SREM', P .. KEY_TOMBSTONES .. run.actor, run.id)
  drop_run(run)
  tally(project, 'tombstones', 1)
end

-- Deletes a tombstone, or a page of an actor that is the project's alone. Any other actor is described:
-- whether it is 'shared' or 'unproven', its incarnation, and how far entries may outlast their runs.
in_pages('erase_trace', function(project, trace)
  local subject = string.sub(trace, 2)
  if string.sub(trace, 1, 1) == TRACE_TOMBSTONE then
    local run = get_run(subject)
    if run and run.user == user_of(project) then drop_tombstone(project, run) end
    return
  end
  local actor = get_actor(subject)
  if not actor then return end
  if not actor.deleting then
    if actor.shared or actor.unproven then
      return {actor.shared and 'shared' or 'unproven', actor.inc, actor.unproven and actor.top or actor.expired or 0}
    end
    if actor.user ~= user_of(project) then return end -- a new actor has the address
    tally(project, 'actors', 1)
  end
  return ops.delete(subject, REPLY_TO_CLIENT) ~= 'ok' and RETRY_READ
end)

-- What an unproven actor's stream has shown: whether every run in it is the project's.
while_erasing('prove_user', function(_, address, incarnation, alone)
  local actor = get_actor(address)
  if not actor or actor.inc ~= incarnation or actor.shared then return end
  if alone == '1' then set(actor, 'unproven', nil) else note_user(actor, nil) end
end)

-- Removes the entries that a shared actor still has of a run that retention has removed.
in_pages('erase_expired', function(project, address, incarnation, run_id, stretches)
  local actor, run = get_actor(address), get_run(run_id)
  if not actor or actor.deleting or actor.inc ~= incarnation then return end
  if run and is_tombstone(run) then drop_tombstone(project, run) end -- in format 1 it has no user
  blank_in_both_stores(actor, {id = run_id}, unpacked(stretches))
  batch.erased, batch.wrote = (batch.erased or 0) + 1, true
end)

-- Runs.

-- Returns false if its actor has to be dealt with first, while the stream still shows who has used it.
local function erase_own(run)
  local actor = not is_task(run.actor) and get_actor(run.actor)
  if actor and not actor.deleting then
    note_user(actor, run.project)
    if not actor.shared then return false end
  end
  if not (actor and actor.deleting) then return ops.erase(run.id, '', '') end
  erase_run(actor, run)
  return true
end

-- Returns 'cold' if the run may be in the history store, and 'again' if it has to wait for its actor.
in_pages('erase_run', function(project, id)
  local run = get_run(id)
  if run then return run.project == project and not erase_own(run) and RETRY_WATCH end
  batch.wrote = call('ZREM', P .. KEY_PROJECT_INDEX .. project, id) > 0 or batch.wrote
  return batch.stored and later.may_be_cold(id) and RETRY_COLD
end)

-- The same, with a row that was read after its token was given. The record comes back only to be
-- removed, so it does without its result and its children, and without a parent that is going too.
in_pages('erase_cold', function(project, id, token, record, task, parent_goes)
  local stub, fields = get_stub(id), unpacked(record)
  if not stub or stub.wanted ~= token or call('SISMEMBER', P .. 'wanted', id) == 1 then return RETRY_WATCH end
  if parent_goes == '1' then fields.parent = nil end
  bring_back(id, stub, pack(fields), '', '', pack({}), task)
  if not runs[id] then return put_stub(id, nil) end
  return fields.project == project and not erase_own(runs[id]) and RETRY_WATCH
end)

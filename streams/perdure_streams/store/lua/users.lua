-- Which projects have used an actor. Erasing a project needs that after the runs have gone.
--
-- A *user* is a digest of a project's name, so what outlasts an erase does not name the project. An
-- actor that only one project has used has it as its `user`. If it had runs before that was noted, it
-- is also `unproven`. Once anybody else has used it, it is `shared`, and its users are in a sorted set.
-- A project's *traces* are the actors that it has used, and its tombstones.

-- The same as `user_of` in protocol/ids.py.
local function user_of(project) return string.sub(redis.sha1hex(project), 1, USER_DIGITS) end

local function is_erasing(project)
  local known = batch.erasing or {}
  if known[project] == nil then known[project] = call('EXISTS', P .. KEY_ERASURE .. user_of(project)) == 1 end
  batch.erasing = known
  return known[project]
end

-- The project among the names and values of a new run's record, if it has one.
local function project_among(...)
  for i = 1, select('#', ...), 2 do
    local field, value = select(i, ...)
    if field == 'project' then return value end
  end
end

-- `project` is nil for a run that has none.
local function note_user(actor, project)
  local user = project and user_of(project)
  if user == actor.user then return end
  if actor.user then
    call('ZADD', P .. KEY_USERS .. actor.address, 0, actor.user)
    set(actor, 'user', nil)
    set(actor, 'shared', '1')
  end
  if not user then return end
  if actor.shared then
    call('ZADD', P .. KEY_USERS .. actor.address, 0, user)
  else
    set(actor, 'user', user)
    if actor.top > 0 then set(actor, 'unproven', '1') end
  end
  call('SADD', P .. KEY_TRACES .. user, TRACE_ACTOR .. actor.address)
  batch.wrote = true
end

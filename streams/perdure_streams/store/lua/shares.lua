-- Sharing a queue's slots among the projects that wait in it, by weighted fair queueing.
--
-- An actor has its project's `seat` while it takes a worker's slot. A project's `used` is the time
-- for which it has had seats, over its weight. The queue's `clock` is the highest `used` of a project
-- that has had its turn. The next turn goes to the project that will have used least, if all keep
-- their seats for as long as a seat is usually kept. `used` stays near the clock, so that a project
-- can neither save up nor fall deep into debt.
--
-- The queue's hash has that state under '', and each project's under '=' and its name.

local FIRST_USUAL_MS, LEAST_USUAL_MS, USUAL_OF_LAST = 1000, 100, 16
-- How far `used` may be from the clock, in usual seats. It may be ahead by as many of its own `last`.
local LEEWAY = 2
local NOW_EXACT = NOW_US / 1000

-- Only a queue in which projects have waited side by side has shares, unless this is to `begin` them.
local function shares_of(queue, begin)
  local all = batch.shares or {}
  batch.shares = all
  if not all[queue] then
    local stored = call('HGET', P .. KEY_SHARES .. queue, '')
    if not stored and not begin then return end
    all[queue] = {state = stored and unpacked(stored) or {clock = 0, usual = FIRST_USUAL_MS}, projects = {}}
  end
  return all[queue]
end

-- `score` is the one that the project has, if that is known.
local function stored_share(queue, shares, project, score)
  if not shares.projects[project] then
    local stored = call('HGET', P .. KEY_SHARES .. queue, '=' .. project)
    local new = {used = math.max(score or 0, shares.state.clock), seats = 0, at = NOW_EXACT}
    shares.projects[project], shares.projects[#shares.projects + 1] = stored and unpacked(stored) or new, project
  end
  return shares.projects[project]
end

-- The same, brought up to now, and its score.
local function share_of(queue, shares, project, score)
  local share, state, weight = stored_share(queue, shares, project, score), shares.state, settings_of(project).weight
  local used = share.used + share.seats * math.max(NOW_EXACT - share.at, 0) / weight
  local leeway = LEEWAY * state.usual / weight
  local least = share.seats == 0 and (score or 0) < 0 and state.clock or state.clock - leeway
  local most = state.clock + math.max(leeway, LEEWAY * (share.last or 0) / weight)
  share.used, share.at = math.min(math.max(used, least, 0), most), NOW_EXACT
  return share, share.used + share.seats * state.usual / weight
end

local function set_score(queue, project, score)
  call('ZADD', P .. KEY_PROJECTS_WAITING .. queue, format('%.3f', score), project)
end

-- Counts one seat more, or one fewer that has `lasted` so long, and gives the project's new score.
local function count_seat(queue, shares, project, change, lasted)
  local share = stored_share(queue, shares, project)
  share.last = lasted or share.last
  share_of(queue, shares, project)
  share.seats = math.max(share.seats + change, 0) -- the shares may have begun anew since it was counted
  if change > 0 then share.used = share.used + 1 / settings_of(project).weight end
  return select(2, share_of(queue, shares, project))
end

local function give_seat(actor, project)
  set(actor, 'seat', project)
  actor.seated_at = NOW
end

function later.admit_by_shares(queue, room)
  local count, placed = 0, {}
  while count < room do
    local project, score, rival, rival_score = next_projects(queue)
    if not project then break end
    local owed_score = batch.owed and tonumber(call('ZSCORE', P .. KEY_PROJECTS_WAITING .. queue, batch.owed))
    local is_owed = owed_score and owed_score < AT_ITS_CAP
    if is_owed then project, score, rival = batch.owed, owed_score, false end
    local shares = shares_of(queue, true)
    -- Scores go out of date only by rising, so the first that is still first when renewed is next.
    local share, renewed = share_of(queue, shares, project, score)
    local capped = settings_of(project).concurrency
    if rival and renewed > math.max(rival_score, shares.state.clock) and not placed[project] then
      placed[project] = true
      set_score(queue, project, renewed)
    elseif capped and not later.take_capped_seat(project) then
      later.wait_for_seats(queue, project)
    else
      if not is_owed then shares.state.clock = math.max(shares.state.clock, share.used) end
      local admitted, has_more = admit_from(queue, project, 1)
      local actor = admitted[1]
      if actor then
        give_seat(actor, project)
        actor.capped, actor.counted, count = capped and '1', '1', count + 1
        renewed = count_seat(queue, shares, project, 1)
      end
      if has_more then set_score(queue, project, renewed) end
      if capped and not (actor and has_more) then later.return_spare_seats(project, actor and 0 or 1) end
    end
  end
  return count
end

-- Stops counting the actor's seat. Its owner has nothing to do for it, or has let it go.
function later.vacate(actor)
  local project, queue = actor.seat, actor.queue
  local shares = actor.counted and shares_of(queue)
  if shares then
    local lasted = NOW - actor.seated_at
    local state, score = shares.state, count_seat(queue, shares, project, -1, lasted)
    state.usual = math.max(state.usual + (lasted - state.usual) / USUAL_OF_LAST, LEAST_USUAL_MS)
    local listed = tonumber(call('ZSCORE', P .. KEY_PROJECTS_WAITING .. queue, project))
    if listed and listed >= 0 and listed < AT_ITS_CAP then set_score(queue, project, score) end
  end
  if actor.capped then later.free_capped_seat(project, actor.capped) end
  set(actor, 'seat', nil)
  actor.capped, actor.seated_at = nil, nil
end

-- Gives a seat to an actor whose owner is about to run steps. Returns false if the cap has none.
function later.take_seat(actor, project)
  if actor.seat then later.vacate(actor) end
  local capped = settings_of(project).concurrency
  if capped and not later.take_capped_seat(project) then return false end
  give_seat(actor, project)
  local shares = shares_of(actor.queue)
  actor.capped, actor.counted = capped and '1', shares and '1'
  if shares then count_seat(actor.queue, shares, project, 1) end
  return true
end

function later.save_shares()
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    local shares, key = batch.shares[queue], P .. KEY_SHARES .. queue
    if shares then
      gather('HSET', key, '', pack(shares.state))
      for _, project in ipairs(shares.projects) do
        gather('HSET', key, '=' .. project, pack(shares.projects[project]))
      end
      batch.wrote = true
    end
  end
end

-- Admits up to `room` actors that have been granted a permit, out of turn, since a step that has a slot
-- waits for a permit. `loans` counts such steps by project, and each lends its seat too.
function later.admit_permit_holders(queue, room, loans)
  if batch.ready and batch.ready.arrivals[1] then line_up() end
  local count = 0
  for _, member in ipairs(call('ZRANGE', P .. KEY_PERMIT_HOLDERS .. queue, 0, PAGE - 1)) do
    local actor = count < room and actor_in_line(member)
    local project = actor and actor.line or ''
    local capped = actor and settings_of(project).concurrency
    local how = capped and (later.take_capped_seat(project) and '1' or later.borrow_seat(project, loans[project] or 0))
    if actor and (how or not capped) then
      leave_line(actor)
      enter_stream(actor)
      give_seat(actor, project)
      actor.capped, count = how, count + 1
    end
  end
  return count
end

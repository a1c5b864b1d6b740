-- Giving ready actors to workers: to one that polls, or to an idle one that has left an offer.
--
-- An offer saves a task one synced call. The lease goes out as a notification, and stays on record
-- under the worker's name in `offers`, where its next poll finds it if the notification is missed.

-- The consumer that holds the leases of dead workers until others claim them.
local ORPHANS = 'orphans'

-- One actor's damaged keys must not cost a worker the leases that come with it.
local function unless_damaged(read, subject)
  local ok, value = pcall(read, subject)
  return ok and value
end

-- Fences the actor of a claimed item for the worker, or drops the item if it is out of date.
local function take(worker, queue, item, claimed)
  local id, address = item[1], item[2][2]
  local actor = unless_damaged(get_actor, address)
  if actor and actor.ready == id and actor.queue == queue then
    local on_behalf = worker == SESSION and '' or SESSION
    set(actor, 'fence', format('%s %s%s %d', worker, on_behalf, CALL, unique()))
    claimed[#claimed + 1], claimed[#claimed + 2] = actor.address, actor.fence
  else
    call('XACK', P .. KEY_READY .. queue, GROUP, id)
    call('XDEL', P .. KEY_READY .. queue, id)
  end
end

-- Adds addresses and fences to `claimed`, up to `room` of each. A dead worker's actors come first,
-- so that no backlog delays a takeover.
local function claim(worker, queue, room, claimed)
  local ready = P .. KEY_READY .. queue
  if call('XLEN', ready) == 0 then return end
  for _, orphan in ipairs(call('XPENDING', ready, GROUP, '-', '+', room - #claimed / 2, ORPHANS)) do
    local item = call('XCLAIM', ready, GROUP, worker, 0, orphan[1])[1]
    if item then take(worker, queue, item, claimed) end
  end
  if #claimed == room * 2 then return end
  local found = call('XREADGROUP', 'GROUP', GROUP, worker, 'COUNT', room - #claimed / 2, 'STREAMS', ready, '>')
  for _, item in ipairs(found and found[1] and found[1][2] or {}) do take(worker, queue, item, claimed) end
end

-- What `Lease.of` in fleet.py reads, or nothing if the lease is over already.
local function describe_lease(address, fence, loading)
  local actor = unless_damaged(get_actor, address)
  if not actor or actor.fence ~= fence then return end
  -- The worker itself loads an actor that is partly in the history store.
  loading = loading and (actor.cold or -1) < (actor.base or 0)
  local loaded = loading and batch.budget > 0 and unless_damaged(load, actor) or {}
  return {address, fence, actor.active or '', actor.crashes or 0, actor.lasted or 0, actor.deaths or 0,
    actor.seen or 0, loaded}
end

-- A hand-off brings the actor's entries along only if it has at most this many.
local HAND_OFF_ENTRIES = 64

-- Leases one of the actors that have just become ready to the worker that left this offer.
function later.hand_off(offer)
  local worker, number, expiry, queues, made = unpack(offer)
  if expiry < NOW or (made or 0) > NOW then return end -- the clock may have gone back
  local counts, claimed = batch.ready.counts, {}
  for _, queue in ipairs(queues) do
    if counts[queue] then claim(worker, queue, 1, claimed) end
    local address, fence = claimed[1], claimed[2]
    if address then
      call('HSET', P .. 'offers', 'open', '', worker, pack({number, address, fence}))
      local actor, budget = get_actor(address), batch.budget
      local lease = describe_lease(address, fence, not actor.base and actor.top <= HAND_OFF_ENTRIES)
      if budget - batch.budget > NOTIFICATION_BYTES then lease[#lease] = {} end -- the worker will load it
      notify(CHANNEL_PROCESS .. worker, {'lease', number, lease})
      counts[queue] = counts[queue] - 1
      return
    end
  end
end

-- A worker with no room for what it was handed puts it back at the head of the line.
function effects.decline(actor)
  call('XCLAIM', P .. KEY_READY .. actor.queue, GROUP, ORPHANS, 0, actor.ready)
  set(actor, 'fence', nil)
  note_ready(actor.queue, 1)
  batch.contested = true
end

local function withdraw_offer(worker)
  local offer = call('HGET', P .. 'offers', 'open')
  if offer and offer ~= '' and unpacked(offer)[1] == worker then call('HSET', P .. 'offers', 'open', '') end
end

local function next_due() return call('ZRANGE', P .. 'timers', 0, 0, 'WITHSCORES')[2] end

-- Fires the timers that are due, and claims up to `room` actors. The worker's queues follow.
function writes.poll(at, stop)
  local _, room = unpack(ARGV, at, at + 1)
  room = tonumber(room)
  local due, claimed, queue = tonumber(next_due()), {}, ''
  local lag = due and due <= NOW and NOW - due or -1
  batch.raises_format = true
  if lag >= 0 then later.fire_timers() end
  for i = at + 2, stop do
    if #claimed >= room * 2 then break end
    queue = ARGV[i]
    claim(SESSION, queue, room, claimed)
  end
  if claimed[1] then withdraw_offer(SESSION) end
  return {claimed, lag, queue}
end

-- Also says whether the worker's offer has been taken, and with which lease.
function reads.poll(at, _, result)
  local offer_number = tonumber(ARGV[at])
  local claimed, lag, queue = unpack(result)
  local leases, handed = {}, nil
  for i = 1, #claimed, 2 do leases[#leases + 1] = describe_lease(claimed[i], claimed[i + 1], true) end
  local taken = call('HGET', P .. 'offers', SESSION)
  if taken then
    local number, address, fence = unpack(unpacked(taken))
    handed = number == offer_number and {describe_lease(address, fence, true)}
  end
  if call('XLEN', P .. 'outbox') > 0 then batch.posted = true end
  return {leases, next_due() or '', lag, queue, handed or 0}
end

-- Giving ready actors to workers: to one that polls, or to an idle one that has left an offer.
--
-- An offer saves a task one synced call. The lease goes out as a notification, and stays on record
-- under the worker's name in `offers`, where its next poll finds it if the notification is missed.
--
-- What is stored:
--   offers: `open`: an idle worker's offer to take the next ready actor, and when it was made. For each worker: the
--       lease that its last offer got it. That names the entry of the ready stream and not the actor, whose key must
--       not outlast its deletion.

-- The consumer that holds the leases of dead workers until others claim them.
local ORPHANS = 'orphans'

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

local function take_unread(worker, queue, count, claimed)
  if count == 0 then return end
  local found = call('XREADGROUP', 'GROUP', GROUP, worker, 'COUNT', count, 'STREAMS', P .. KEY_READY .. queue, '>')
  for _, item in ipairs(found and found[1] and found[1][2] or {}) do take(worker, queue, item, claimed) end
end

-- Adds addresses and fences to `claimed`, up to `room` of each. A dead worker's actors come first,
-- so that no backlog delays a takeover. Format 1 had no lines, and may have left its own in the stream.
local function claim(worker, queue, room, claimed)
  local ready = P .. KEY_READY .. queue
  if call('XLEN', ready) > 0 then
    for _, orphan in ipairs(call('XPENDING', ready, GROUP, '-', '+', room - #claimed / 2, ORPHANS)) do
      local item = call('XCLAIM', ready, GROUP, worker, 0, orphan[1])[1]
      if item then take(worker, queue, item, claimed) end
    end
    take_unread(worker, queue, room - #claimed / 2, claimed)
  end
  if #claimed < room * 2 then take_unread(worker, queue, admit(queue, room - #claimed / 2), claimed) end
end

-- What `Lease.of` in fleet.py reads, or nothing if the lease is over already.
local function describe_lease(address, fence, loading)
  local actor = unless_damaged(get_actor, address)
  if not actor or actor.fence ~= fence then return end
  -- The worker itself loads an actor that is partly in the history store.
  loading = loading and (actor.cold or -1) < (actor.base or 0)
  local loaded = loading and batch.budget > 0 and unless_damaged(load, actor) or {}
  return {address, fence, actor.active or '', actor.crashes or 0, actor.lasted or 0, actor.deaths or 0,
    actor.seen or 0, math.max(actor.floor or 0, actor.erased or 0), loaded}
end

-- A hand-off brings the actor's entries along only if it has at most this many.
local HAND_OFF_ENTRIES = 64

-- Leases one of the actors that have just become ready to the worker that left this offer.
function later.hand_off(offer)
  local worker, number, expiry, queues, made = unpack(offer)
  if expiry < NOW or (made or 0) > NOW then return end -- the clock may have gone back
  local counts, claimed = batch.ready.counts, {}
  for _, queue in ipairs(queues) do
    local count = counts[queue]
    if count then claim(worker, queue, 1, claimed) end
    local address, fence = claimed[1], claimed[2]
    if address then
      local actor, budget = get_actor(address), batch.budget
      call('HSET', P .. 'offers', 'open', '', worker, pack({number, queue, actor.ready, fence}))
      local lease = describe_lease(address, fence, not actor.base and actor.top <= HAND_OFF_ENTRIES)
      if budget - batch.budget > NOTIFICATION_BYTES then lease[#lease] = {} end -- the worker will load it
      notify(CHANNEL_PROCESS .. worker, {'lease', number, lease})
      counts[queue] = count - 1
      return
    end
  end
end

-- A worker with no room for what it was handed puts it back at the head of the line.
function effects.decline(actor)
  call('XCLAIM', P .. KEY_READY .. actor.queue, GROUP, ORPHANS, 0, actor.ready)
  set(actor, 'fence', nil)
  later.queue_again(actor)
  if actor.seat then later.vacate(actor) end
  note_ready(actor.queue, 1)
  batch.contested = true
end

local function withdraw_offer(worker)
  local offer = call('HGET', P .. 'offers', 'open')
  if offer and offer ~= '' and unpacked(offer)[1] == worker then call('HSET', P .. 'offers', 'open', '') end
end

local function next_due() return call('ZRANGE', P .. 'timers', 0, 0, 'WITHSCORES')[2] end

-- Fires the timers that are due, and claims up to `room` actors from the first `depth` of the worker's
-- queues, which follow. With `loans`, as in shares.lua, it also claims some that have permits.
-- A project that is `owed` slots goes first. Its name comes after an '='.
function writes.poll(at, stop)
  local _, room, depth, loans, owed = unpack(ARGV, at, at + 4)
  batch.owed = owed ~= '' and string.sub(owed, 2)
  room = tonumber(room)
  local due, claimed, queue = tonumber(next_due()), {}, ''
  local lag = due and due <= NOW and NOW - due or -1
  batch.raises_format = true
  if lag >= 0 then later.fire_timers() end
  for i = at + 5, at + 4 + depth do
    if #claimed >= room * 2 then break end
    queue = ARGV[i]
    claim(SESSION, queue, room, claimed)
  end
  local is_full = room > 0 and #claimed == room * 2
  if loans ~= '' then
    local spare, by_project = unpack(unpacked(loans))
    for i = at + 5, stop do
      local count = later.admit_permit_holders(ARGV[i], spare, by_project)
      take_unread(SESSION, ARGV[i], count, claimed)
      spare = spare - count
    end
  end
  post_commands()
  if claimed[1] then withdraw_offer(SESSION) end
  return {claimed, lag, is_full and queue or ''}
end

-- Also says whether the worker's offer has been taken, and with which lease, and whose work is left.
function reads.poll(at, stop, result)
  local offer_number = tonumber(ARGV[at])
  local claimed, lag, queue = unpack(result)
  local leases, waiting, handed = {}, {}, nil
  for i = 1, #claimed, 2 do leases[#leases + 1] = describe_lease(claimed[i], claimed[i + 1], true) end
  local taken = call('HGET', P .. 'offers', SESSION)
  if taken then
    local number, from, id, fence = unpack(unpacked(taken))
    if number == offer_number then
      local item = call('XRANGE', P .. KEY_READY .. from, id, id)[1]
      handed = {item and describe_lease(item[2][2], fence, true)}
    end
  end
  for i = at + 5, queue ~= '' and stop or 0 do
    if ARGV[i] ~= SYSTEM_QUEUE then describe_waiting(ARGV[i], waiting) end
  end
  if call('XLEN', P .. 'outbox') > 0 then batch.posted = true end
  return {leases, next_due() or '', lag, queue, waiting, handed or 0}
end

-- Taking actors from dead workers, and forgetting processes that are gone.

function reads.queues() return call('SMEMBERS', P .. 'queues') end

function reads.consumers()
  local names = {}
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    for _, consumer in ipairs(call('XINFO', 'CONSUMERS', P .. KEY_READY .. queue, GROUP)) do
      local _, name = unpack(consumer)
      if name ~= ORPHANS then names[#names + 1] = name end
    end
  end
  return names
end

-- A death counts against an actor that had been running for this many milliseconds.
local function blame(actor, ran)
  set(actor, 'crashes', (actor.crashes or 0) + 1)
  set(actor, 'lasted', math.max(ran, 0))
end

-- Takes an actor from its owner.
local function orphan(actor, worker, crashed)
  set(actor, 'fence', nil)
  later.queue_again(actor)
  set(actor, 'seen', nil)
  if actor.seat then later.vacate(actor) end
  local run = actor.active and get_run(actor.active)
  if run and crashed and not run.inner then append(actor, ENTRY_TAKEOVER, run.id, head('', worker), '') end
  free_permits(actor, run)
end

local EVICT_PAGE = 512

-- Fences a worker out of a page of its actors, and hands them to whoever has room. Returns how
-- many. Deleting a consumer drops its pending entries for good, so that waits until it has none.
function writes.evict(at, stop)
  local worker, crashed = unpack(ARGV, at, stop)
  crashed = crashed == '1'
  local count, suspects, outlived = 0, {}, {}
  withdraw_offer(worker)
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    local ready = P .. KEY_READY .. queue
    local pending = call('XPENDING', ready, GROUP, '-', '+', EVICT_PAGE, worker)
    for _, lease in ipairs(pending) do
      local id, _, held_for = unpack(lease)
      local item = call('XCLAIM', ready, GROUP, ORPHANS, 0, id)[1]
      local address = item and item[2][2]
      local actor = item and get_actor(address)
      if actor and actor.ready == id then
        -- Once an actor is under suspicion, a crash counts against it only if it was on trial:
        -- running, since the time in `trial`.
        if crashed and actor.trial then
          table.insert(actor.outlived and outlived or suspects, {actor, NOW - actor.trial})
        elseif crashed and (actor.crashes or 0) < CRASHES_TO_THIN then
          blame(actor, held_for)
        end
        set(actor, 'trial', nil)
        set(actor, 'outlived', nil)
        orphan(actor, worker, crashed)
      end
    end
    if #pending < EVICT_PAGE then call('XGROUP', 'DELCONSUMER', ready, GROUP, worker) end
    if #pending > 0 then note_ready(queue, #pending) end
    count = count + #pending
  end
  -- Those that have outlived their turn are blamed only if no other suspect explains the death.
  -- Otherwise they just get longer turns, in case one of them was slower to kill this time.
  for _, tried in ipairs(outlived) do
    local actor, ran = unpack(tried)
    if #suspects == 0 then blame(actor, ran) else set(actor, 'lasted', math.max(ran, 0)) end
  end
  for _, tried in ipairs(suspects) do blame(unpack(tried)) end
  -- If just one actor was on trial, it is the likely cause, and runs alone from now on. That can be
  -- known only if no other partition or page may hold more suspects.
  if #suspects + #outlived == 1 and PARTITIONS == 1 and count < EVICT_PAGE then
    local only = (suspects[1] or outlived[1])[1]
    set(only, 'crashes', math.max(only.crashes, CRASHES_TO_ISOLATE + 1))
  end
  if count > 0 and worker ~= SESSION then notify(CHANNEL_PROCESS .. worker, {'evicted'}) end
  post_commands()
  batch.wrote = true
  return count
end

local function forget_process(session)
  call('HDEL', P .. 'calls', session)
  call('HDEL', P .. 'offers', session)
end

-- Forgets processes that have been silent for long, a page at a time. The live workers follow.
function writes.tidy(at, stop)
  local cursor, alive = ARGV[at], {}
  for i = at + 1, stop do
    local worker = ARGV[i]
    alive[worker], alive[worker .. BULK_SUFFIX] = true, true
  end
  local following, calls = unpack(call('HSCAN', P .. 'calls', cursor, 'COUNT', 100))
  for i = 1, #calls, 2 do
    local session, time = calls[i], tonumber(string.match(calls[i + 1], '^%d+ (%d+)'))
    if not alive[session] and NOW - time > FORGOTTEN_MS then forget_process(session) end
  end
  return following
end

-- Forgets the caller, but only if this is the call's one operation. With no record of the call, any
-- other operation in it would be carried out twice if the call were sent again.
function reads.goodbye(at, stop)
  local is_first, is_last = at - 2 == HEADER_WORDS + 1, stop == #ARGV
  if is_first and is_last then forget_process(caller()) end
  return ''
end

function reads.connected(at) return call('SPUBLISH', P .. CHANNEL_PROCESS .. ARGV[at], '') end

function reads.workers() return call('HGETALL', P .. 'workers') end

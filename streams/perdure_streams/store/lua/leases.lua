-- Ready streams. An actor with work is in a line, or has exactly one entry in one of these streams.
-- That entry, while it is pending, is its owner's lease. The fence is what makes the lease safe.
--
-- What is stored:
--   q:QUEUE: One entry, `a ADDRESS`, for each actor that has been claimed, or in format 1 that has work. While it
--       is pending in the group `workers` it is the owner's lease. The consumer `orphans` holds those of dead
--       workers.

local NO_RUN = {}

-- One actor's damaged keys must not cost a worker the leases that come with it.
local function unless_damaged(read, subject)
  local ok, value = pcall(read, subject)
  return ok and value
end

-- An actor stands in line for its active run, or else for the last that it was sent.
local function enqueue(actor, has_permit)
  if actor.ready then return end
  local id = actor.active or actor.latest or is_task(actor.address) and string.sub(actor.address, 2)
  local run = id and unless_damaged(get_run, id) or NO_RUN
  local rank = has_permit and RANK_PERMIT or actor.active and RANK_WOKEN or run.parent and RANK_CHILD or RANK_ROOT
  join_line(actor, run.project or '', rank - RANKS * (run.priority or 0))
end

-- An actor whose code its worker lacked rests in a queue that only workers with that code serve,
-- for as long as that one entry lasts. This gives the queue that it came from, or nil for any other.
local function home_queue(queue) return string.match(queue, '^(.*)%z[^%z]+%z%d+$') end

local function unqueue(actor)
  if not actor.ready then return end
  local key = P .. KEY_READY .. actor.queue
  if actor.seat then later.vacate(actor) end
  if actor.rank then
    leave_line(actor)
  elseif actor.fence then
    gather('XACK', key, actor.ready, nil, GROUP)
    gather('XDEL', key, actor.ready)
  else -- a claim later in this batch must not find it
    call('XACK', key, GROUP, actor.ready)
    call('XDEL', key, actor.ready)
  end
  set(actor, 'ready', nil)
  actor.fence, actor.line, actor.counted = nil, nil, nil
  actor.queue = home_queue(actor.queue) or actor.queue
end

-- Delivers the permit that a step's attempt waits for at a limit. Others wait for that permit, so the
-- actor goes to the front of its line.
function later.deliver_permit(actor, run, entry_head, payload)
  if actor.rank and not actor.parked and not home_queue(actor.queue) then unqueue(actor) end
  set(actor, 'permit', deliver(actor, ENTRY_REPLY, run, entry_head, payload, true))
end

-- For an actor that loses its owner. A child counts as running from its claim; see admission.lua.
function later.queue_again(actor)
  if actor.active or actor.waiting == 0 or not is_task(actor.address) then return end
  local run = unless_damaged(get_run, string.sub(actor.address, 2))
  if run and run.mail == 1 and run.phase == PHASE_RUNNING then set(run, 'phase', PHASE_QUEUED) end
end

-- Ends a lease, and queues the actor anew if it has work left or the owner asks for that (`again`).
local function release(actor, seen, queue, again, has_permit)
  unqueue(actor)
  later.queue_again(actor)
  if queue ~= '' then set(actor, 'queue', queue) end
  if again or (actor.news or 0) > seen or (actor.waiting > 0 and not actor.active) then
    enqueue(actor, has_permit or (actor.permit or 0) > seen)
    -- An actor that its owner gave up goes to the first worker that polls, and not to an open offer.
    batch.contested = batch.contested or again
  end
end

later.enqueue, later.release = enqueue, release

-- One of the active run's steps has been granted a permit, in case the actor goes back into line.
function effects.has_permit(_, commit) commit.has_permit = true end

function effects.release(actor, commit, queue, again, forget)
  -- The commit's commands go first: an answer that they bring this actor is work to queue it for.
  post_commands()
  if actor.fence ~= commit.fence then return end
  release(actor, commit.seen, queue, again == '1', commit.has_permit)
  -- A system actor with nothing to remember leaves nothing behind.
  if forget == '1' and not actor.ready and actor.waiting == 0 then later.drop_actor(actor) end
end

-- A worker that is now idle offers to take the next ready actor of its queues, which are the last
-- arguments. claims.lua has the rest.
function effects.offer(_, _, number, milliseconds, ...)
  number = tonumber(number)
  local taken = call('HGET', P .. 'offers', SESSION)
  local taken_number = taken and unpack(unpacked(taken))
  if taken and taken_number >= number then return end
  call('HSET', P .. 'offers', 'open', pack({SESSION, number, NOW + milliseconds, {...}, NOW}))
end

-- Ends a batch in which actors became ready: hands one to an idle worker, and announces the rest.
function later.announce()
  local offer = not batch.contested and call('HGET', P .. 'offers', 'open')
  if offer and offer ~= '' then pcall(later.hand_off, unpacked(offer)) end -- if it fails, polls still find them
  post_commands()
  if batch.bundles then later.send_bundles() end
  line_up()
  for _, queue in ipairs(batch.ready) do
    local waiting = batch.ready.waiting[queue]
    if batch.ready.counts[queue] > 0 then notify('work', {'ready', queue, unpack(waiting or NO_RUN)}) end
  end
end

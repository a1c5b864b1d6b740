-- Ready streams. An actor with work has exactly one entry in one of them, and that entry, while it
-- is pending, is its owner's lease. The fence is what makes the lease safe.

local GROUP = 'workers'

-- A larger payload is left out of a notification: subscribers' buffers are small.
local NOTIFICATION_BYTES = 16384

-- Counts actors that have become ready. `batch.ready` lists their queues, and `counts` them.
local function note_ready(queue, count)
  local ready = batch.ready or {counts = {}}
  batch.ready = ready
  if not ready.counts[queue] then
    ready[#ready + 1] = queue
    if call('SADD', P .. 'queues', queue) == 1 then
      redis.pcall('XGROUP', 'CREATE', P .. KEY_READY .. queue, GROUP, '0', 'MKSTREAM')
    end
  end
  ready.counts[queue] = (ready.counts[queue] or 0) + count
end

local function enqueue(actor)
  if actor.ready then return end
  note_ready(actor.queue, 1)
  set(actor, 'ready', call('XADD', P .. KEY_READY .. actor.queue, '*', 'a', actor.address))
end

-- An actor whose code its worker lacked rests in a queue that only workers with that code serve,
-- for as long as that one entry lasts. This gives the queue that it came from, or nil for any other.
local function home_queue(queue) return string.match(queue, '^(.*)%z[^%z]+%z%d+$') end

local function unqueue(actor)
  if not actor.ready then return end
  local key = P .. KEY_READY .. actor.queue
  if actor.fence then
    gather('XACK', key, actor.ready, nil, GROUP)
    gather('XDEL', key, actor.ready)
  else -- a claim later in this batch must not find it
    call('XACK', key, GROUP, actor.ready)
    call('XDEL', key, actor.ready)
  end
  set(actor, 'ready', nil)
  actor.fence, actor.queue = nil, home_queue(actor.queue) or actor.queue
end

local function notify_owner(actor, item) notify(CHANNEL_PROCESS .. string.match(actor.fence, '^[^ ]*'), item) end

-- An entry's head: the msgpack array [key, name, nil], which no Lua table can stand for.
local function head(key, name)
  local array_of_three, packed_nil = '\147', '\192'
  return array_of_three .. pack(key, name) .. packed_nil
end

-- Appends an entry for the owner to act on, and sees to it that there is an owner.
local function deliver(actor, kind, run, entry_head, payload)
  local seq = append(actor, kind, run, entry_head, payload)
  if kind == ENTRY_MESSAGE or kind == ENTRY_RESUME then
    -- It waits in the mailbox. The reply to the commit that ends the active run will include it.
    if actor.active then return seq end
  elseif actor.parked and not actor.fence then
    return seq
  else
    actor.news = seq
  end
  if not actor.fence then
    -- An actor that moved with an empty mailbox has no queue, and may have a delayed run.
    actor.queue = actor.queue or get_run(run).queue or 'default'
    enqueue(actor)
  elseif #payload + #entry_head < NOTIFICATION_BYTES then
    notify_owner(actor, {'entry', actor.address, actor.inc, seq, kind, run, NOW, entry_head, payload})
  else
    notify_owner(actor, {'check', actor.address})
  end
  return seq
end

-- Moves the actor to a side queue that workers serve first, since others wait for its permit.
local function prefer_for_permit(actor)
  if not home_queue(actor.queue) then set(actor, 'queue', actor.queue .. '\0a permit\0' .. '0') end
end

-- Delivers the permit that a step's attempt waits for at a limit.
function later.deliver_permit(actor, run, entry_head, payload)
  if not actor.fence and not actor.parked and not home_queue(actor.queue) then
    unqueue(actor)
    prefer_for_permit(actor)
  end
  set(actor, 'permit', deliver(actor, ENTRY_REPLY, run, entry_head, payload))
end

-- Ends a lease, and queues the actor anew if it has work left or the owner asks for that (`again`).
local function release(actor, seen, queue, again)
  unqueue(actor)
  if queue ~= '' then set(actor, 'queue', queue) end
  if again or (actor.news or 0) > seen or (actor.waiting > 0 and not actor.active) then
    if (actor.permit or 0) > seen then prefer_for_permit(actor) end
    enqueue(actor)
    -- An actor that its owner gave up goes to the first worker that polls, and not to an open offer.
    batch.contested = batch.contested or again
  end
end

-- Ends a batch in which actors became ready: hands one to an idle worker, and announces the rest.
function later.announce()
  local offer = not batch.contested and call('HGET', P .. 'offers', 'open')
  if offer and offer ~= '' then later.hand_off(unpacked(offer)) end
  for _, queue in ipairs(batch.ready) do
    if batch.ready.counts[queue] > 0 then notify('work', {'ready', queue}) end
  end
end

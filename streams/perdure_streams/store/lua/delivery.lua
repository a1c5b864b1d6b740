-- Getting an entry to an actor's owner.

local function is_task(address) return string.sub(address, 1, 1) == TASK_PREFIX end

local function notify_owner(actor, item) notify(CHANNEL_PROCESS .. string.match(actor.fence, '^[^ ]*'), item) end

-- An entry's head: the msgpack array [key, name, nil], which no Lua table can stand for.
local function head(key, name)
  local array_of_three, packed_nil = '\147', '\192'
  return array_of_three .. pack(key, name) .. packed_nil
end

-- Appends an entry for the owner to act on, and sees to it that there is an owner.
local function deliver(actor, kind, run, entry_head, payload, is_permit)
  local seq = append(actor, kind, run, entry_head, payload)
  if kind == ENTRY_MESSAGE or kind == ENTRY_RESUME then
    -- It waits in the mailbox. The reply to the commit that ends the active run will include it.
    if actor.active and (not actor.listening or actor.parked) then return seq end
    if actor.active then actor.news = seq end
  elseif actor.parked and not actor.fence then
    return seq
  else
    actor.news = seq
  end
  if not actor.fence then
    -- An actor that moved with an empty mailbox has no queue, and may have a delayed run.
    actor.queue = actor.queue or get_run(run).queue or 'default'
    later.enqueue(actor, is_permit)
  elseif #payload + #entry_head < NOTIFICATION_BYTES then
    notify_owner(actor, {'entry', actor.address, actor.inc, seq, kind, run, NOW, entry_head, payload})
  else
    notify_owner(actor, {'check', actor.address})
  end
  return seq
end

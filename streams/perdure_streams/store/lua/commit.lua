-- Appending to an actor's stream, and the owner's one way to write: entries, and then their
-- effects, under the fence.

-- A stretch of more messages than this, with nothing else in it, is a gap: loading skips it, so the
-- cost of loading does not depend on the backlog.
local GAP = 256
local FEW_ENTRIES = 64

-- By actor, the first entry of each stream that this call has begun, as XRANGE would give it.
local first_entries = {}

local function append(actor, kind, run, entry_head, payload)
  local seq = actor.top + 1
  call('XADD', P .. KEY_STREAM .. actor.address, format('0-%d', seq),
    'k', kind, 'r', run, 't', NOW_TEXT, 'h', entry_head, 'p', payload)
  if seq == 1 then
    first_entries[actor] = {'0-1', {'k', kind, 'r', run, 't', NOW_TEXT, 'h', entry_head, 'p', payload}}
  end
  actor.top, batch.raises_format = seq, true
  if actor.largest and #payload + #entry_head > actor.largest then actor.largest = #payload + #entry_head end
  if #payload == REFERENCE_BYTES then later.claim_payload(actor, kind, run, seq, payload) end
  -- If all that is new is one chunk, its readers are sent that and need not ask.
  if actor.followed then
    actor.grown = kind == ENTRY_CHUNK and not actor.grown and #payload < NOTIFICATION_BYTES
      and pack({actor.inc, seq, kind, run, NOW, entry_head, payload}) or ''
  end
  if not actor.touched then touch(actor) end
  if kind ~= ENTRY_MESSAGE then
    if seq - actor.last > GAP then actor.gaps = (actor.gaps or '') .. format('%d-%d ', actor.last + 1, seq - 1) end
    actor.last = seq
  end
  return seq
end

-- An effect takes the actor, the commit, and then the arguments that protocol/commits.py gives it.
local effects = setmetatable({}, ON_DEMAND)

-- By the place of a commit in ARGV: that no run was active before it, so its owner was told of each message.
local was_idle = {}

-- After its four arguments come the entries, and then each effect as its name, the count of its
-- arguments, and those. `seen` is the last entry that the owner has read. Returns the number of the
-- first new entry, or '' if the lease is over.
function writes.commit(at, stop)
  local address, fence, seen, count = unpack(ARGV, at, at + COMMIT_WORDS - 1)
  local actor = get_actor(address)
  if not actor or actor.fence ~= fence then return '' end
  seen = tonumber(seen)
  local first, entries_at = actor.top + 1, at + COMMIT_WORDS
  local effect_at = entries_at + count * ENTRY_WORDS
  if actor.top > seen and not actor.active then was_idle[at] = true end
  if actor.last > seen then
    -- A run may have been ended from outside, while queued, just as the owner started it.
    for i = entries_at, effect_at - 1, ENTRY_WORDS do
      local _, run_id = unpack(ARGV, i, i + 1)
      local run = get_run(run_id)
      if not run or FINISHED[run.phase] then return 'overtaken' end
    end
  end
  for i = entries_at, effect_at - 1, ENTRY_WORDS do append(actor, unpack(ARGV, i, i + ENTRY_WORDS - 1)) end
  if effect_at <= stop then
    local commit = {first = first, entries_at = entries_at, seen = seen, fence = fence}
    while effect_at <= stop do
      local name, size = ARGV[effect_at], ARGV[effect_at + 1]
      local last = effect_at + 1 + size
      effects[name](actor, commit, unpack(ARGV, effect_at + 2, last))
      effect_at = last + 1
    end
    later.post_commands()
    batch.wrote = true
  end
  return first
end

-- If others have appended entries that the owner has not seen, the reply brings those along. Otherwise
-- it is the number alone, and negative if nobody follows the actor's events.
function reads.commit(at, _, first)
  local address, fence, seen, count = unpack(ARGV, at, at + COMMIT_WORDS - 1)
  if first == '' or first == 'overtaken' then return first end
  local actor = get_actor(address)
  if not actor or actor.fence ~= fence then return {first} end
  seen = tonumber(seen)
  local last = first + count - 1
  if first == seen + 1 and last == actor.top then return actor.followed and first or -first end
  -- A few entries have most likely come in notifications. If not, the owner asks with an empty commit.
  local notified = (was_idle[at] or (actor.news or 0) >= first - 1) and actor.top - seen - count <= FEW_ENTRIES
  if notified and last >= first and MODE == 'plain' then return {first, actor.top} end
  return {first, later.scan(actor, seen, first, last)}
end

-- Holds the place of an operation that was given up.
function reads.nothing() return '' end

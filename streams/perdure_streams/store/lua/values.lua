-- Large values, which are in the history store and have only a reference here.
--
-- A value is reserved, uploaded, and then claimed by the entry that refers to it. One whose command
-- makes no entry is deleted at once. One whose commit or command never comes goes when its timer has
-- fired twice. After a long outage of the server the first may fire before a waiting commit is sent again.

local RESERVED_MS = 3600000

local function value_id(payload)
  return #payload == REFERENCE_BYTES and string.byte(payload) == REFERENCE_MARKER
    and string.sub(payload, 2, 1 + VALUE_ID_DIGITS)
end

-- A timer's subject ends with the home of the run or the actor, which gives its partition.
function writes.reserve_value(at, stop)
  local id, home = unpack(ARGV, at, stop)
  if not batch.stored then writes.enrol() end
  set_timer(TIMER_VALUE .. id .. ' ' .. home, NOW + RESERVED_MS)
  return 'ok'
end

function later.warn_of_value(subject) set_timer(TIMER_DROP_VALUE .. subject, NOW + RESERVED_MS) end

function later.drop_value(subject) later.order(ORDER_VALUE .. string.match(subject, '^%x+')) end

-- Returns whether the value had a reservation.
local function end_reservation(id, home)
  local subject = id .. ' ' .. home
  return call('ZREM', P .. 'timers', TIMER_VALUE .. subject, TIMER_DROP_VALUE .. subject) > 0
end

-- For a command that has been carried out. If that was refused or was a repeat, no run has its value,
-- so deleting the run would leave this copy of its arguments.
function later.drop_unclaimed(run_id, payload)
  local id = value_id(payload)
  if id and end_reservation(id, string.match(run_id, '^[^~]*')) then later.order(ORDER_VALUE .. id) end
end

-- Names one life of a run or an actor, since an id or a key may be used again after a delete.
local function holder_name(record)
  return record.id and format('%d ', record.created) .. record.id or record.inc .. ' ' .. record.address
end

-- `holder` is a run, or an actor for its state. Trimming the entry `seq`, if given, frees the value too.
-- A value that has no reservation is another run's outcome, which `lend` has seen to.
local function claim_value(actor, holder, id, seq)
  local home = string.match(actor.address, is_task(actor.address) and '^.([^~]*)' or '.*')
  set(holder, 'holds', '1')
  if not end_reservation(id, home) then return end
  set(actor, 'filed', '1')
  later.order(ORDER_CLAIM .. id, holder_name(holder), actor.address, seq)
end

function later.claim_payload(actor, kind, run_id, seq, payload)
  local id, run = value_id(payload), get_run(run_id)
  if id and run then claim_value(actor, run, id, kind ~= ENTRY_END and seq or nil) end
end

function effects.claim_patch(actor, commit, id, position) claim_value(actor, actor, id, commit.first + position) end

function later.replace_snapshot_value(actor, snapshot)
  if actor.large_snapshot then later.order(ORDER_VALUE .. actor.large_snapshot) end
  set(actor, 'large_snapshot', value_id(snapshot) or nil)
  if actor.large_snapshot then claim_value(actor, actor, actor.large_snapshot) end
end

-- For a run or an actor that `holds` values and is being dropped.
function later.release_values(holder)
  later.order(ORDER_RELEASE .. holder_name(holder), holder.lent and unpacked(holder.lent) or {})
end

-- A run's outcome is going to another run, which must be able to read it after this one has gone.
-- The order that releases this one's values then hands the value over.
function later.lend(run, borrower, payload)
  local id = value_id(payload)
  if not (id and borrower) then return end
  local loans = run.lent and unpacked(run.lent) or {}
  loans[#loans + 1] = {id, borrower}
  set(run, 'lent', pack(loans))
end

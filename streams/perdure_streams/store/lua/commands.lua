-- Carrying out commands. A command is {op, run id, reply address, ...}; protocol/commands.py makes
-- them. The function in `ops` takes all that follows the op. It returns a status and perhaps a
-- payload, or nothing if the answer comes when the run ends. A command for a project has its name in
-- place of the run id, and one for a partition its number.

local PARTITION, PARTITIONS = tonumber(partition_text), tonumber(partitions_text)
local ops = setmetatable({}, ON_DEMAND)

local function is_client(reply) return string.sub(reply, 1, 1) == REPLY_TO_CLIENT end

-- Whether a `send` with these flags also watches its run.
local function watches(flags) return string.sub(flags, -1) == SEND_WATCH end

-- The ops that do something to a run that has finished, which may be in the history store.
local NEEDS_RECORD = {watch = true, signal = true, cancel = true, resume = true, erase = true, disown = true,
  charge = true, forewarn = true, once = true, top_up = true, follow = true, lead = true, untake = true,
  lose_taker = true, rewind = true, move = true}

-- A send looks for its run only in Redis, since a run whose id may be sent again leaves a stub. The
-- exception is a given id of the form that perdure draws, which may be that of a run with no stub.
local function looks_drawn(run_id, _, _, _, _, _, digest)
  return digest ~= '' and #(string.match('~' .. run_id, '~(%x*)$') or '') == DRAWN_ID_DIGITS
end

local function is_cold(op, run_id, ...)
  local only_stubs = op == 'send' and not looks_drawn(run_id, ...)
  return (batch.has_stubs or not only_stubs) and later.may_be_cold(run_id, only_stubs)
end

-- Where, after the run's id, the ops that may bring a large value of their own have their payload.
local PAYLOAD_AT = {send = 4, signal = 3}

local function apply(op, run_id, ...)
  if not batch.stored then return ops[op](run_id, ...) end
  local status, answered
  if batch.stored > 0 and (op == 'send' or NEEDS_RECORD[op]) and not get_run(run_id) and is_cold(op, run_id, ...) then
    status, answered = later.meet_cold(op, run_id, ...)
    if not status or status == RETRY_COLD then return status, answered end
  else
    status, answered = ops[op](run_id, ...)
  end
  local payload = PAYLOAD_AT[op] and status ~= 'closing' and select(PAYLOAD_AT[op], ...)
  if payload and #payload == REFERENCE_BYTES then later.drop_unclaimed(run_id, payload) end
  return status, answered
end

local function carry_out(op, run_id, reply, ...)
  local status, payload = apply(op, run_id, reply, ...)
  if status and reply ~= '' then answer(reply, status, payload) end
end

local function partition_of(id)
  if PARTITIONS == 1 then return 0 end
  return tonumber(string.sub(redis.sha1hex(string.match(id, '^[^~]*')), 1, 6), 16) % PARTITIONS
end

-- How many runs of a tree one call cancels or erases. The server does nothing else meanwhile.
local cascade_left = 2000

-- A command for another partition, or for a later call, goes into the outbox, numbered for its
-- destination.
local function post_commands()
  local queued = batch.commands
  if not queued then return end
  for _, command in ipairs(queued) do
    -- An erase or a cancel that comes down from a parent names that parent, each in its own place.
    local op, run_id, _, erased_parent, cancelled_parent = unpack(command)
    local partition = type(run_id) == 'number' and run_id or partition_of(run_id)
    local here = partition == PARTITION
    if here and ((op == 'erase' and erased_parent ~= '') or (op == 'cancel' and cancelled_parent ~= '')) then
      cascade_left = cascade_left - 1
      here = cascade_left >= 0
    end
    if here then
      carry_out(unpack(command))
    else
      local number = call('HINCRBY', P .. 'sent', partition, 1)
      call('XADD', P .. 'outbox', '*', 'to', partition, 'n', number, 'letter', pack(command))
      batch.wrote, batch.posted = true, true
    end
  end
  batch.commands = nil
end
later.post_commands = post_commands

-- A client's command.
function writes.command(at, stop)
  local status, payload = apply(unpack(ARGV, at, stop))
  post_commands()
  return payload and status .. ' ' .. payload or status
end

-- A client that watches a run which has already ended, or is parked, gets the outcome at once.
function reads.command(at, stop, status)
  local op, run_id, reply, _, _, _, _, _, _, flags = unpack(ARGV, at, stop) -- only a `send` has flags
  if status == 'ok' and (op == 'watch' or (op == 'send' and watches(flags))) then
    local run = get_run(run_id)
    if not run then return batch.stored and later.cold_reply(run_id) or REFUSED_MISSING end
    if FINISHED[run.phase] or run.phase == PHASE_PARKED then
      if batch.budget <= 0 then return RETRY_WATCH end
      local phase, payload = later.outcome(run)
      batch.budget = batch.budget - #payload
      return {phase, payload}
    end
    -- It had ended when it was watched, and a later command of the same call has started it again.
    if not string.find(run.clients or '', string.sub(reply, 2), 1, true) then return RETRY_WATCH end
  end
  return status
end

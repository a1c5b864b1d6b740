-- The entry point. ARGV has the header that base.lua reads, and then each operation as its name,
-- the count of its arguments, and those.
--
-- The modes: 'plain' is recorded only if it writes, 'marked' always, and 'resent' before anything
-- else is written. 'void' has no operations. Unless its number has been carried out, it uses that
-- number up, so that no copy of the call that had it can ever take effect.
--
-- KEYS are the partition's `meta`, and a key that never exists. While the slot is migrating, the
-- pair makes the server answer TRYAGAIN before anything runs, rather than fail on some key midway.
--
-- What is stored:
--   calls: For each process, and with `+` for its large commits: the number, time and results of its last recorded
--       batch. In place of results, `void` or the reason why it failed.

local NUMBER = tonumber(CALL)

local app_id, paused_by, paused_until, stored_format, format_1_id, stored_turn =
  unpack(call('HMGET', KEYS[1], 'app', 'holder', 'until', 'format', 'id', 'stored'))
stored_format, batch.stored = tonumber(stored_format), stored_turn and tonumber(stored_turn)
if (app_id or format_1_id) ~= APP_ID or stored_format > FORMAT then return {'foreign'} end
if paused_by and paused_by ~= SESSION then
  -- A clock that goes back must neither stretch a pause past the time that pause.py asks for, nor
  -- bring back one that has run out.
  local ends = tonumber(paused_until) > NOW and math.min(paused_until, NOW + PAUSE_MS) or 0
  if ends ~= tonumber(paused_until) then redis.pcall('HSET', KEYS[1], 'until', format('%d', ends)) end
  if ends > 0 then return {err = 'TRYAGAIN the app is paused for an export or an import'} end
end

-- This writes nothing, but is refused as a write would be. Once a script has tried a write that
-- frees memory it may go on writing, which outcomes, releases and deletes must.
local probe = redis.pcall('SET', KEYS[2], '', 'XX')
if type(probe) == 'table' and probe.err then
  if not string.find(probe.err, 'OOM') then return probe end
  batch.full = true
  call('DEL', KEYS[2])
end

local previous = call('HGET', P .. 'calls', caller()) or '0 0 '
local last_number, results_at = string.match(previous, '^(%d+) %d+ ()')
last_number = tonumber(last_number)
if last_number > NUMBER then return {'late'} end
-- A replica that lacked this caller's last writes has been promoted.
if last_number < tonumber(RECORDED) then return {'behind', last_number, NOW} end

local repeated = last_number == NUMBER
local results = repeated and unpacked(string.sub(previous, results_at)) or {}

local function record(outcome)
  call('HSET', P .. 'calls', caller(), CALL .. ' ' .. NOW_TEXT .. ' ' .. pack(outcome))
end

local function message_of(problem)
  return type(problem) == 'table' and problem.err or tostring(problem)
end

-- A call that did not end well has 'void' or an error's message on record in place of its results.
if results == 'void' then return {'void'} end
if type(results) == 'string' then return {'failed', results} end
if MODE == 'void' then
  if repeated then return {'done'} end
  record('void')
  return {'void'}
end
-- If even the record cannot be written, the first copy of this call may have left none.
if MODE == 'resent' and not repeated then
  local recorded, problem = pcall(record, 'it was cut short')
  if not recorded then return {'failed', message_of(problem)} end
end

-- A fault in one operation, such as a damaged record, must not take the batch with it.
local function fault(problem)
  batch.commands = nil
  return FAULT_PREFIX .. message_of(problem)
end

local starts, count, at, words = {}, 0, HEADER_WORDS + 1, #ARGV
while at <= words do
  local name, size = ARGV[at], ARGV[at + 1]
  local following = at + 2 + size
  while not (writes[name] or reads[name]) and define_more() do end
  count = count + 1
  starts[count] = at
  if not repeated then
    local ok, result = true, ''
    if writes[name] then ok, result = pcall(writes[name], at + 2, following - 1) end
    results[count] = ok and (result or '') or fault(result)
  end
  at = following
end
starts[count + 1] = at

local function finish_writing()
  if not repeated then
    -- The format rises with the first entry or poll, so that looking at an app stops none of its
    -- older workers. Format 1's script checks only the field `id`, and stops once that is gone.
    if stored_format < FORMAT and batch.raises_format then
      call('HSET', KEYS[1], 'format', FORMAT, 'app', APP_ID)
      call('HDEL', KEYS[1], 'id')
      batch.wrote = true
    end
    if batch.commands then later.post_commands() end
    if batch.bundles then later.send_bundles() end
    if batch.ready then later.announce() end
    if batch.shares then later.save_shares() end
    if batch.caps then later.save_caps() end
    save_records()
    for i = 1, #final_calls do call(unpack(final_calls[i])) end
    for i = 1, #channels do publish(channels[i], pack(notifications[channels[i]])) end
  elseif call('XLEN', P .. 'outbox') > 0 then
    batch.posted = true
  end
  -- WAIT covers only what this connection wrote, so with replicas even a read leaves a mark. So does
  -- a call that was sent again, or its first copy might yet arrive and do what this one did not.
  if batch.wrote or MODE ~= 'plain' then
    record(results)
    last_number = NUMBER
  end
end

-- A script that fails keeps what it has written. So from here on no error may leave the script:
-- the caller takes an error to mean that nothing was done, and sends the call again.
local finished, problem = pcall(finish_writing)
if not finished then
  problem = message_of(problem)
  pcall(record, problem)
  return {'failed', problem}
end

for i = 1, count do
  local name = ARGV[starts[i]]
  local read, result = reads[name], results[i]
  if read and not (type(result) == 'string' and string.sub(result, 1, 1) == FAULT_PREFIX) then
    local ok, reply = pcall(read, starts[i] + 2, starts[i + 1] - 1, result)
    results[i] = ok and (reply or '') or fault(reply)
  end
end
return {'ok', last_number, NOW, batch.full and 1 or 0, batch.posted and 1 or 0, batch.unpublished or '', results}

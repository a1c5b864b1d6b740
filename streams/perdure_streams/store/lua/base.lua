-- The files of this folder are joined into one script, in the order given in script.py. One call
-- of it carries out a batch of operations on one partition; main.lua is the entry point.
--
-- A name in capitals that no file defines is a constant from protocol/constants.py or limits.py, or
-- ENTRY_ and a kind of entry. script.py writes its value in its place.
--
-- What is stored:
--   meta: `format`, the app's random id `app`, `partitions`. In partition 0, the wrapped data `key`, and `masks`: a
--       sealed list of the app's secret names and patterns, each as `(key or pattern, text)`. With a history store:
--       its id `history` in partition 0, the last turn `issued` and the last `stored`, the `mover` that has the
--       turn, the count of deletes `ordered`, and the cursor `unlisted` while older data is listed. During an
--       export or import, `holder`, `until` and `importing`.

local ARGV, call, format, tonumber = ARGV, redis.call, string.format, tonumber
local pack, unpacked, unpack = cmsgpack.pack, cmsgpack.unpack, unpack

-- Every call starts with this header. P is the prefix of the partition's keys, SESSION names the
-- calling process, and CALL numbers its calls. RECORDED is the last call that the caller knows the
-- server to have recorded. main.lua explains the MODE.
local P, partition_text, partitions_text, SESSION, CALL, RECORDED, MODE, APP_ID, first_word =
  unpack(ARGV, 1, HEADER_WORDS + 1)

-- A call that has many words packs those of its operations. That is quicker, and some services limit them.
if first_word == 'packed' then
  local words = unpacked(ARGV[HEADER_WORDS + 2])
  for i = HEADER_WORDS + 3, #ARGV do
    local packed = ARGV[i]
    for _, word in ipairs(unpacked(packed)) do words[#words + 1] = word end
  end
  ARGV = words
end

local clock = call('TIME')
local NOW_US = clock[1] * 1000000 + clock[2]
local NOW = math.floor(NOW_US / 1000)
local NOW_TEXT = format('%d', NOW) -- Lua's own conversion keeps only 14 digits

-- How many bytes one call may read. It goes past that by one entry at most for each operation.
local READ_BUDGET = 8 * 1024 * 1024

-- What this call has learned and done so far. `stored` is the last turn that the history store is
-- known to have, and false if the app has no such store.
local batch = {wrote = false, full = false, posted = false, budget = READ_BUDGET, serial = 0, raises_format = false,
  stored = false}

-- A script defines its functions anew at each call, and all of them would cost more than a step
-- does. So script.py nests the files in layers, and a layer is defined when it is first needed.
local next_layer

local function define_more()
  local define = next_layer
  next_layer = nil
  if define then define() end
  return define
end

local ON_DEMAND = {}
function ON_DEMAND.__index(functions, name) return define_more() and functions[name] end

-- A layer calls the functions of those after it through this table.
local later = setmetatable({}, ON_DEMAND)

-- An operation has two halves. `writes[name]` runs once and returns something small, which is kept
-- in case the call is sent again. `reads[name]` runs every time and makes the reply from it. Both
-- are given the first and last place of their arguments in ARGV, because an operation may have more
-- than Lua can pass to a function. Each has a typed stub in the folder `operations`.
local writes, reads = {}, {}

-- Redis commands that take any number of items, and whose effect nothing in the batch needs, are
-- gathered by key and sent at its end.
local gathered, final_calls = {}, {}

local function gather(command, key, first, second, group)
  local lists = gathered[command]
  if not lists then
    lists = {}
    gathered[command] = lists
  end
  local words = lists[key]
  if not words or #words > MOST_WORDS then
    words = {command, key, group}
    lists[key], final_calls[#final_calls + 1] = words, words
  end
  local size = #words
  words[size + 1], words[size + 2] = first, second
end

-- Notifications go out once the batch is done: one message a channel, a msgpack list of them.
local notifications, channels = {}, {}

-- The name under which this call is on record. Large commits have a connection of their own.
local function caller() return tonumber(CALL) > BULK_NUMBERS and SESSION .. BULK_SUFFIX or SESSION end

-- Returns how many heard it. A notification may be missed, so one that is refused stops no write.
local function publish(channel, message)
  local ok, heard = pcall(call, 'SPUBLISH', P .. channel, message)
  if ok then return heard end
  batch.unpublished = type(heard) == 'table' and heard.err or tostring(heard)
end

local function notify(channel, item)
  local items = notifications[channel]
  if items then
    items[#items + 1] = item
  else
    notifications[channel], channels[#channels + 1] = {item}, channel
  end
end

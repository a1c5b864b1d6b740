-- The commands that perdure's scripts use, on Lua tables. test_simulation.py compares each reply
-- with a real server's. Stream ids are always 0-N, since the kit's shim sees to that.

local sha1hex = ...
local data, C = {}, {}
local OK = {ok = 'OK'}
local insert, remove, format = table.insert, table.remove, string.format

local function text(number) return format('%.17g', number) end
local function position(list, value)
  for i = 1, #list do
    if list[i] == value then return i end
  end
end
local function make(key, empty)
  data[key] = data[key] or empty
  return data[key]
end
local function sorted_keys(map)
  local keys = {}
  for key in pairs(map) do keys[#keys + 1] = key end
  table.sort(keys)
  return keys
end

function C.KEYS() return sorted_keys(data) end
function C.SCAN(_, _, pattern)
  local prefix, found = string.sub(pattern, 1, -2), {}
  for key in pairs(data) do
    if string.sub(key, 1, #prefix) == prefix then found[#found + 1] = key end
  end
  return {'0', found}
end
function C.EXISTS(key, ...) return (data[key] and 1 or 0) + (... and C.EXISTS(...) or 0) end
function C.GET(key) return data[key] or false end
function C.SET(key, value, mode)
  if mode == 'XX' and not data[key] then return false end
  data[key] = value
  return OK
end
function C.MSET(...)
  local words = {...}
  for i = 1, #words, 2 do data[words[i]] = words[i + 1] end
  return OK
end
function C.DEL(...)
  local count = 0
  for _, key in ipairs({...}) do count, data[key] = count + C.EXISTS(key), nil end
  return count
end
C.UNLINK = C.DEL

-- A hash keeps its fields in the order they came, as a small one does in Redis. So does a set.
local NO_HASH = {order = {}, values = {}}
function C.HGET(key, field) return (data[key] or NO_HASH).values[field] or false end
function C.HMGET(key, ...)
  local found = {...}
  for i = 1, #found do found[i] = C.HGET(key, found[i]) end
  return found
end
function C.HSET(key, ...)
  local hash, words, added = data[key] or make(key, {order = {}, values = {}}), {...}, 0
  for i = 1, #words, 2 do
    if not hash.values[words[i]] then hash.order[#hash.order + 1], added = words[i], added + 1 end
    hash.values[words[i]] = words[i + 1]
  end
  return added
end
function C.HDEL(key, ...)
  local hash, count = data[key] or NO_HASH, 0
  for _, field in ipairs({...}) do
    if hash.values[field] then
      remove(hash.order, position(hash.order, field))
      hash.values[field], count = nil, count + 1
    end
  end
  if #hash.order == 0 then data[key] = nil end
  return count
end
function C.HGETALL(key)
  local hash, flat = data[key] or NO_HASH, {}
  for i, field in ipairs(hash.order) do flat[2 * i - 1], flat[2 * i] = field, hash.values[field] end
  return flat
end
function C.HINCRBY(key, field, by)
  local value = (C.HGET(key, field) or 0) + by
  C.HSET(key, field, text(value))
  return value
end
function C.HEXISTS(key, field) return C.HGET(key, field) and 1 or 0 end
function C.HSETNX(key, field, value) return C.HGET(key, field) and 0 or C.HSET(key, field, value) end
function C.HLEN(key) return #(data[key] or NO_HASH).order end
function C.PEXPIRE(key) return C.EXISTS(key) end
function C.HSCAN(key) return {'0', C.HGETALL(key)} end
function C.SADD(key, ...)
  local added = 0
  for _, member in ipairs({...}) do added = added + C.HSET(key, member, '') end
  return added
end
C.SREM = C.HDEL
function C.SMEMBERS(key) return {unpack((data[key] or NO_HASH).order)} end
C.SCARD, C.SISMEMBER = C.HLEN, C.HEXISTS
function C.SRANDMEMBER(key, count) return {unpack(C.SMEMBERS(key), 1, math.min(count, C.SCARD(key)))} end
function C.SPOP(key, count)
  local members = C.SRANDMEMBER(key, count)
  C.SREM(key, unpack(members))
  return members
end

-- A sorted set is a list of {member, score}.
function C.ZCARD(key) return #(data[key] or {}) end
function C.ZRANK(key, member)
  for i, item in ipairs(data[key] or {}) do
    if item[1] == member then return i - 1 end
  end
  return false
end
function C.ZSCORE(key, member)
  local rank = C.ZRANK(key, member)
  return rank and text(data[key][rank + 1][2])
end
function C.ZREM(key, ...)
  local count = 0
  for _, member in ipairs({...}) do
    local rank = C.ZRANK(key, member)
    if rank then count = count + 1 remove(data[key], rank + 1) end
  end
  if C.ZCARD(key) == 0 then data[key] = nil end
  return count
end
function C.ZADD(key, score, member, ...)
  if score == 'NX' then return C.ZRANK(key, ...) and 0 or C.ZADD(key, member, ...) end
  if ... then return C.ZADD(key, score, member) + C.ZADD(key, ...) end
  local added, items, at = 1 - C.ZREM(key, member), make(key, {}), 1
  score = tonumber(score)
  while items[at] and (items[at][2] < score or (items[at][2] == score and items[at][1] < member)) do at = at + 1 end
  insert(items, at, {member, score})
  return added
end
local function listed(items, first, last, scores)
  local flat = {}
  for i = first, math.min(last, #items) do
    flat[#flat + 1] = items[i][1]
    if scores then flat[#flat + 1] = text(items[i][2]) end
  end
  return flat
end
function C.ZRANGE(key, first, last, scores)
  if first == '-1' then first = math.max(C.ZCARD(key) - 1, 0) end
  return listed(data[key] or {}, first + 1, last == '-1' and math.huge or last + 1, scores)
end
function C.ZRANGEBYSCORE(key, low, high, _, offset, count)
  local found = {}
  for _, item in ipairs(data[key] or {}) do
    local within = (low == '-inf' or item[2] >= tonumber(low)) and item[2] <= tonumber(high)
    if within then found[#found + 1] = item end
  end
  return listed(found, offset + 1, offset + count)
end
function C.ZREVRANGEBYSCORE(key, high, low, scores, _, _, count)
  local items, found = data[key] or {}, {}
  for i = #items, 1, -1 do
    if items[i][2] <= tonumber(high) and items[i][2] >= tonumber(low) then found[#found + 1] = items[i] end
  end
  return listed(found, 1, tonumber(count), scores)
end
function C.ZREMRANGEBYSCORE(key, low, high)
  return C.ZREM(key, unpack(C.ZRANGEBYSCORE(key, low, high, 'LIMIT', '0', math.huge)))
end

-- A stream has at most one group, which is at `delivered` and has `owners` by entry.
local function new_stream() return {items = {}, top = 0, length = 0, delivered = 0, owners = {}, consumers = {}} end
local NO_STREAM = new_stream()
local function number(id) return tonumber(string.sub(id, 3)) end

function C.XLEN(key) return (data[key] or NO_STREAM).length end
function C.XADD(key, id, ...)
  local stream = data[key] or make(key, new_stream())
  local n = id == '0-*' and stream.top + 1 or number(id)
  if n <= stream.top then error('ERR The ID specified in XADD is equal or smaller than the target stream top item') end
  stream.items[n], stream.top, stream.length = {'0-' .. n, {...}}, n, stream.length + 1
  return '0-' .. n
end
local function between(stream, first, last, by, count)
  local found, most = {}, tonumber(count) or math.huge
  for n = first, last, by do
    if #found < most then found[#found + 1] = stream.items[n] end
  end
  return found
end
function C.XRANGE(key, low, high, _, count)
  local stream = data[key] or NO_STREAM
  local first = low == '-' and 1 or string.sub(low, 1, 1) == '(' and number(string.sub(low, 2)) + 1 or number(low)
  return between(stream, first, high == '+' and stream.top or number(high), 1, count)
end
function C.XREVRANGE(key, high, low, _, count)
  assert(low == '-')
  local stream = data[key] or NO_STREAM
  local last = high == '+' and stream.top or number(string.sub(high, 2)) - 1
  return between(stream, last, 1, -1, count)
end
function C.XDEL(key, id, ...)
  if ... then return C.XDEL(key, id) + C.XDEL(key, ...) end
  local stream = data[key] or NO_STREAM
  if not stream.items[number(id)] then return 0 end
  stream.items[number(id)], stream.length = nil, stream.length - 1
  return 1
end
function C.XTRIM(key, how, id)
  assert(how == 'MINID')
  local count = 0
  for n = 1, number(id) - 1 do count = count + C.XDEL(key, '0-' .. n) end
  return count
end
function C.XACK(key, group, id, ...)
  if ... then return C.XACK(key, group, id) + C.XACK(key, group, ...) end
  local owners = data[key].owners
  local had = owners[number(id)]
  owners[number(id)] = nil
  return had and 1 or 0
end
function C.XPENDING(key, _, _, _, count, consumer)
  local owners, found = data[key].owners, {}
  for _, n in ipairs(sorted_keys(owners)) do
    if owners[n] == consumer and #found < tonumber(count) then found[#found + 1] = {'0-' .. n, consumer, 0} end
  end
  return found
end
function C.XCLAIM(key, _, consumer, _, id)
  local stream, n = data[key], number(id)
  if not stream.owners[n] then return {} end
  stream.owners[n], stream.consumers[consumer] = stream.items[n] and consumer, true
  return {stream.items[n]}
end
function C.XREADGROUP(_, _, consumer, _, count, _, key)
  local stream = data[key]
  local found = between(stream, stream.delivered + 1, stream.top, 1, count)
  for _, item in ipairs(found) do
    stream.delivered = number(item[1])
    stream.owners[stream.delivered] = consumer
  end
  return found[1] and {{key, found}} or false
end
function C.XGROUP(verb, key, _, consumer)
  local stream = make(key, new_stream())
  if verb == 'CREATE' then return OK end
  if verb == 'CREATECONSUMER' then stream.consumers[consumer] = true return 1 end
  local held = C.XPENDING(key, nil, nil, nil, math.huge, consumer)
  for _, item in ipairs(held) do C.XACK(key, nil, item[1]) end
  stream.consumers[consumer] = nil
  return #held
end
function C.XINFO(what, key)
  assert(what == 'CONSUMERS')
  local names = sorted_keys(data[key].consumers)
  for i = 1, #names do names[i] = {'name', names[i]} end
  return names
end

local function call(name, ...)
  local command, words = C[name] or error('commands.lua lacks ' .. name), {...}
  for i = 1, select('#', ...) do
    if type(words[i]) == 'number' then words[i] = text(words[i]) end
    assert(type(words[i]) == 'string', 'Lua redis lib command arguments must be strings or integers')
  end
  return command(unpack(words))
end
redis = {call = call, pcall = call, sha1hex = sha1hex}

local function encode(value, into)
  if type(value) == 'string' then
    into[#into + 1] = '$' .. #value .. '\r\n' .. value .. '\r\n'
  elseif type(value) == 'number' then
    into[#into + 1] = format(':%d\r\n', value)
  elseif type(value) ~= 'table' then
    into[#into + 1] = value and ':1\r\n' or '$-1\r\n'
  elseif value.ok or value.err then
    into[#into + 1] = (value.ok and '+' or '-') .. (value.ok or value.err) .. '\r\n'
  else
    into[#into + 1] = '*' .. #value .. '\r\n'
    for i = 1, #value do encode(value[i], into) end
  end
  return into
end

local compiled = {}
function C.FLUSHALL() data = {} return OK end
function C.SCRIPT(_, source)
  local sha = sha1hex(source)
  compiled[sha] = compiled[sha] or assert(loadstring(source, 'script'))
  return sha
end
function C.EVALSHA(sha, count, ...)
  if not compiled[sha] then return {err = 'NOSCRIPT No matching script.'} end
  KEYS, ARGV = {unpack({...}, 1, tonumber(count))}, {select(count + 1, ...)}
  return compiled[sha]()
end

return function(name, ...) return table.concat(encode(call(name, ...), {})) end

-- Goes before each of perdure's scripts, and gives it the test's clock and subscribers.
-- After the script's own two KEYS come the seconds, the microseconds, and each channel in use.

local server, published = redis, {}

local function sorted(list)
  table.sort(list)
  return list
end

local function call(name, first, second, ...)
  if name == 'TIME' then return {KEYS[3], KEYS[4]} end
  if name == 'SPUBLISH' then
    published[#published + 1] = {first, second}
    for i = 5, #KEYS do
      if KEYS[i] == first then return 1 end
    end
    return 0
  end
  -- These come in the same order every time.
  if name == 'SMEMBERS' then return sorted(server.call(name, first)) end
  if name == 'SRANDMEMBER' or name == 'SPOP' then return sorted(server.call(name, first, second)) end
  if name == 'SCAN' then
    local page = server.call(name, first, second, ...)
    return {page[1], sorted(page[2])}
  end
  if name == 'XPENDING' then -- the time for which each was held would come from the server's own clock
    local pending = server.call(name, first, second, ...)
    for i, lease in ipairs(pending) do pending[i] = {lease[1], lease[2], 0} end
    return pending
  end
  if second == nil then return server.call(name, first) end
  -- Servers differ on whether a read that finds nothing makes its consumer.
  if name == 'XREADGROUP' then server.call('XGROUP', 'CREATECONSUMER', (select(5, ...)), second, (...)) end
  -- An id that the server picks would come from its own clock.
  if name == 'XADD' and second == '*' then second = '0-*' end
  return server.call(name, first, second, ...)
end

local redis = {call = call, pcall = server.pcall, sha1hex = server.sha1hex}

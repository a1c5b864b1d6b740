-- Joining small messages to a system actor. Those that one call brings it become a single message,
-- with one run and one turn. The first gives the payload, and the options carry the others.
-- The op `bundle` has the actor's address in place of a run. Each payload is {"call": [method, arguments...]}.

-- Lua's msgpack cannot write bytes, so the list is packed here: a type, and a length of 16 bits.
local function header(marker, length) return marker .. string.char(math.floor(length / 256), length % 256) end

-- The head of a message whose options list these packed payloads.
local function bundle_head(name, others)
  local array_of_three, map_of_one, array_16 = '\147', '\129', '\220'
  return array_of_three .. pack('', name) .. map_of_one .. pack(CARRIED_BUNDLE)
    .. header(array_16, #others) .. table.concat(others)
end

local function send_bundle(bundle)
  local address, name = bundle.address, bundle.name
  local drawn = string.sub(redis.sha1hex(SESSION .. CALL .. format(' %d', unique())), 1, DRAWN_ID_DIGITS)
  ops.send(address .. '~' .. drawn, '', address, bundle_head(name, bundle), bundle.first, name, '', SYSTEM_QUEUE,
    '', '', 0, 'inner', '1')
end

function ops.bundle(address, _, name, payload)
  get_actor(address) -- if its record is damaged, this is the operation to fail
  local bundles = batch.bundles or {}
  batch.bundles = bundles
  local bundle = bundles[address]
  -- A full one still fits in a notification.
  if bundle and bundle.size + #payload < NOTIFICATION_BYTES - 1024 then
    local bytes_16 = '\197'
    local item = header(bytes_16, #payload) .. payload
    bundle[#bundle + 1], bundle.size = item, bundle.size + #item
  else
    bundle = {address = address, name = name, first = payload, size = #payload}
    bundles[address], bundles[#bundles + 1] = bundle, bundle
  end
end

-- Ends a call that has made bundles. One that cannot be appended must not take the call with it.
function later.send_bundles()
  for _, bundle in ipairs(batch.bundles) do pcall(send_bundle, bundle) end
  batch.bundles = nil
end

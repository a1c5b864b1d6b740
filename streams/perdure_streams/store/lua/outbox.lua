-- Carrying commands between partitions. Each has a number, so that it is accepted only once. One
-- process at a time holds a lease to relay them, but that only saves effort.
--
-- What is stored:
--   outbox: Commands for another partition or a later batch: `to`, `n`, `letter`.

local RELAY_LEASE, OUTBOX_PAGE = 500, 256

-- Removes the commands up to the id `delivered`, and takes or renews the lease if any are left.
function writes.outbox(at, stop)
  local delivered = unpack(ARGV, at, stop)
  local outbox, relay = P .. 'outbox', P .. 'relay'
  if delivered ~= '' then
    batch.wrote = call('XTRIM', outbox, 'MINID', delivered) + call('XDEL', outbox, delivered) > 0 or batch.wrote
  end
  local session, expiry = string.match(call('GET', relay) or '', '^(%S+) (%d+)$')
  -- A lease that ends too late dates from before the clock went back.
  if session and session ~= SESSION and tonumber(expiry) > NOW and expiry - RELAY_LEASE <= NOW then return '' end
  if call('XLEN', outbox) == 0 then
    call('DEL', relay)
    return ''
  end
  call('SET', relay, SESSION .. ' ' .. format('%d', NOW + RELAY_LEASE))
  return 'held'
end

function reads.outbox(_, _, held)
  return held == '' and {} or read_page(P .. 'outbox', '-', OUTBOX_PAGE)
end

-- The ids of the first and the last command in the outbox, if it has any.
function reads.outbox_ends()
  local first = call('XRANGE', P .. 'outbox', '-', '+', 'COUNT', 1)[1]
  return first and {first[1], call('XREVRANGE', P .. 'outbox', '+', '-', 'COUNT', 1)[1][1]} or {}
end

-- Stands in for a command that the server would not take, and answers whoever waits for that.
function ops.oversized() return REFUSED_OVERSIZED end

-- Only the next number from each partition is accepted. A gap means that this partition has lost
-- commands that it had acknowledged; waiting for them would stop it for good.
function writes.accept(at, stop)
  local source, number_text, command = unpack(ARGV, at, stop)
  local number = tonumber(number_text)
  local last = tonumber(call('HGET', P .. 'received', source)) or 0
  if number <= last then return 'ok' end
  call('HSET', P .. 'received', source, number_text)
  batch.wrote = true
  carry_out(unpack(unpacked(command)))
  post_commands()
  return number == last + 1 and 'ok' or 'gap'
end

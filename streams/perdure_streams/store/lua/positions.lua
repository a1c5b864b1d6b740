-- Logs of how far a reader has got in each run of a large tree, which its cursors point into.
--
-- A log has one writer, and is a hash of numbered pages. It holds only numbers, and expires, so
-- nothing that deletes data has to know of it.
--
-- What is stored:
--   f:ID: A reader's positions in a large tree, which its cursors point into. Each numbered page is a msgpack list,
--       four numbers for each change: a run's row, its parent's row, the `ask` that started it, and its position or
--       -1. It expires after an hour, and is not exported.

-- Returns how many pages the log has, from which its writer can tell that some are lost.
function writes.put_positions(at, stop)
  local id, number, page, lifetime_ms = unpack(ARGV, at, stop)
  if batch.full then return 0 end
  local key = P .. KEY_POSITIONS .. id
  call('HSET', key, number, page)
  call('PEXPIRE', key, lifetime_ms)
  batch.wrote = true
  return call('HLEN', key)
end

function reads.positions(at) return call('HGETALL', P .. KEY_POSITIONS .. ARGV[at]) end

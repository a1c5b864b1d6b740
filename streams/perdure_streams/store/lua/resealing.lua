-- Sealing what format 1 left in the clear in the record of a run whose entries have moved.
--
-- A script has no key. So it lists such runs in `unsealed`, and a mover swaps their values.

local RESEAL_PAGE = 16

-- Why the run is parked, the payloads that its record keeps, and its delayed message's with its head.
local function kept_by(run)
  local delayed = run.owes and call('HGET', P .. KEY_FINALIZERS .. run.id, FINALIZER_MESSAGE)
  local message = delayed and unpacked(delayed) or {'', ''}
  return {run.phase == PHASE_PARKED and run.note or '', run.result or '', run.pinned or '', message[2]}, message[1]
end

-- vault.py has the markers.
function later.list_if_unsealed(run)
  local kept = kept_by(run)
  local unsealed = kept[1] ~= '' and not string.find(kept[1], '^sealed:')
  for i = 2, #kept do unsealed = unsealed or (string.byte(kept[i]) or 2) < 2 end
  if unsealed then call('SADD', P .. 'unsealed', run.id) end
end

function reads.unsealed()
  local found = {}
  for _, id in ipairs(call('SRANDMEMBER', P .. 'unsealed', RESEAL_PAGE)) do
    local run = get_run(id)
    found[#found + 1] = {id, run and kept_by(run) or {'', '', '', ''}}
  end
  return found
end

-- After a run's id come the four values that were read, and then the same sealed.
function writes.reseal(at, stop)
  local run = get_run(ARGV[at])
  if run then
    local kept, message_head = kept_by(run)
    for i = 1, #kept do
      if kept[i] ~= ARGV[at + i] then return 'changed' end
    end
    local note, result, pinned, message = unpack(ARGV, at + 1 + #kept, stop)
    for field, value in pairs({note = note, result = result, pinned = pinned}) do
      if value ~= '' then set(run, field, value) end
    end
    if message ~= '' then add_finalizer(run, FINALIZER_MESSAGE, pack({message_head, message})) end
  end
  call('SREM', P .. 'unsealed', ARGV[at])
  batch.wrote = true
  return 'ok'
end

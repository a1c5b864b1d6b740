-- A fork's entries keep their numbers and times, and may be too many for one call. So they are staged
-- in a stream that expires, and one `send` then makes that the stream of a new actor. In place of a
-- message's head and payload, that `send` has the stream's token and a summary of its entries.

local STAGED_MS, STAGED_WORDS = 600000, 6

-- After the token come the entries, each as its number, kind, run, time, head and payload.
function writes.stage(at, stop)
  if batch.full then return REFUSED_FULL end
  local key = P .. KEY_STAGED .. ARGV[at]
  for i = at + 1, stop, STAGED_WORDS do
    local seq, kind, run, time, entry_head, payload = unpack(ARGV, i, i + STAGED_WORDS - 1)
    call('XADD', key, '0-' .. seq, 'k', kind, 'r', run, 't', time, 'h', entry_head, 'p', payload)
  end
  call('PEXPIRE', key, STAGED_MS)
  batch.wrote = true
  return 'ok'
end

function writes.unstage(at)
  batch.wrote = call('UNLINK', P .. KEY_STAGED .. ARGV[at]) > 0 or batch.wrote
  return 'ok'
end

-- A failover may have lost some.
function later.is_all_staged(token, summary)
  return call('XLEN', P .. KEY_STAGED .. token) == unpacked(summary).count
end

function later.take_staged(actor, run, token, packed)
  local summary, key = unpacked(packed), P .. KEY_STREAM .. actor.address
  call('RENAME', P .. KEY_STAGED .. token, key)
  call('PERSIST', key)
  actor.top, actor.last, actor.news, actor.largest = summary.top, summary.top, summary.top, summary.largest
  actor.holes = summary.top > summary.count and summary.top - summary.count or nil
  actor.waiting, actor.queue, actor.grown, batch.raises_format = 1, run.queue or 'default', '', true
  run.origin, run.mail = summary.origin, summary.mail
  run[RUN_PINNED] = tonumber(run[RUN_PINNED])
  if not is_task(actor.address) then
    actor.latest, actor.changed_at, run.began = run.id, summary.changed_at, summary.origin
  end
  for _, large in ipairs(summary.payloads) do later.claim_payload(actor, '', run.id, unpack(large)) end
  for _, large in ipairs(summary.patches) do effects.claim_patch(actor, {first = 0}, unpack(large)) end
  enqueue(actor)
end

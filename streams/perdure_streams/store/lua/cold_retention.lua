-- Retention of what has moved to the history store. A script cannot read that, so its caller hands
-- over what the rows say, and the rules of retention.lua decide.

-- The time before which a run must have ended, and the last stored turn.
function reads.cold_cutoff(at) return {NOW - ARGV[at], batch.stored or 0} end

-- After the retention come a parent's record, and when it adopted each of some children.
function reads.cold_holds(at, stop)
  local cutoff, run, verdicts = NOW - ARGV[at], unpacked(ARGV[at + 1]), {}
  for i = at + 2, stop do verdicts[#verdicts + 1] = holds(run, nil, ARGV[i], cutoff) and 'holds' or 'frees' end
  return verdicts
end

-- Gives each of these runs a token, as restoring does, unless it is in Redis or has been deleted.
function writes.claim_cold(at, stop)
  for i = at, stop do
    if not get_run(ARGV[i]) and later.may_be_cold(ARGV[i]) then token_of(ARGV[i]) end
  end
  return ''
end

function reads.claim_cold(at, stop)
  local tokens = {}
  for i = at, stop do
    local stub = get_stub(ARGV[i])
    tokens[#tokens + 1] = stub and stub.wanted or ''
  end
  return {batch.stored, tokens}
end

-- As `expire_run`, whose arguments come first, for a run with no descendants to wait for. Its record
-- comes back only to be removed, so its result is not read. One that a command waits for is left.
function writes.expire_cold(at, stop)
  local retention, id, _, token, record, adoptions, task = unpack(ARGV, at, stop)
  local stub = get_stub(id)
  if stub and stub.wanted == token and is_ripe(unpacked(record), NOW - retention)
    and call('SISMEMBER', P .. 'wanted', id) == 0 then
    bring_back(id, stub, record, '', '', adoptions, task)
    if not runs[id] then put_stub(id, nil) end
    post_commands()
  end
  return writes.expire_run(at, stop)
end

-- The origin of each of these runs: 0 if it has gone, and -1 if only the history store can say.
function reads.origins(at, stop)
  local origins = {}
  for i = at, stop do
    local run = get_run(ARGV[i])
    origins[#origins + 1] = run and (run.origin or 0) or later.may_be_cold(ARGV[i]) and -1 or 0
  end
  return {batch.stored, origins}
end

-- For the entries that follow `after`, up to `through`, packed as `trim_unneeded` takes them.
function writes.trim_cold(at, stop)
  local retention, address, incarnation, after, through, entries = unpack(ARGV, at, stop)
  local actor = get_actor(address)
  if not actor or actor.inc ~= incarnation or (actor.floor or 0) ~= tonumber(after) then return '' end
  local limit, within = math.min(tonumber(through), trim_limit(actor)), {}
  for _, entry in ipairs(unpacked(entries)) do
    if entry[1] <= limit then within[#within + 1] = entry end
  end
  if trim_unneeded(actor, within, limit, NOW - retention) then return 'more' end
  if not is_task(address) then batch.wrote = call('SREM', P .. 'renewed', address) > 0 or batch.wrote end
  return ''
end

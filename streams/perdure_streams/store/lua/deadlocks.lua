-- Following who waits for whom. A probe that comes back to the run that sent it has found a cycle.

local MOST_HOPS = 256

local probed, leads = {}, {}

-- The runs that this one awaits, less the tasks that are known to await nothing. Many may wait for
-- one run with many children, so the answer is cached in `leads`. `batch.cached_waits` has the runs
-- that the cache depends on, and is dropped when one of them starts to await another run.
local function leads_of(run)
  if not batch.cached_waits then leads, batch.cached_waits = {}, {} end
  if leads[run.id] then return leads[run.id] end
  local found, finalizers, cached = {}, finalizers_of(run), batch.cached_waits
  for i = 1, #finalizers, 2 do
    local field, id = finalizers[i], finalizers[i + 1]
    if string.sub(field, 1, 1) == FINALIZER_AWAITED then
      local other = partition_of(id) == PARTITION and get_run(id)
      if other and is_task(other.actor) and not other.owes then cached[id] = true else found[#found + 1] = id end
    end
  end
  leads[run.id], cached[run.id] = found, true
  return found
end

-- `waiter` is the reply address of the call whose wait set the probe off.
function ops.probe(run_id, _, waiter, hops)
  local run = get_run(run_id)
  if not run or FINISHED[run.phase] or hops > MOST_HOPS then return end
  local active = get_actor(run.actor).active
  if active and active ~= run.id then run = get_run(active) end
  if run.id == string.match(waiter, REPLY_RUN_PATTERN) then return answer(waiter, REFUSED_DEADLOCK) end
  if probed[waiter .. run.id] then return end
  probed[waiter .. run.id] = true
  for _, id in ipairs(leads_of(run)) do post({'probe', id, '', waiter, hops + 1}) end
end

-- Following who waits for whom. A probe that comes back to the run that sent it has found a cycle.

local probed, leads = {}, {}

-- The runs that this one awaits, less the tasks that are known to await nothing. Many may wait for
-- one run with many children, so it is worked out once. `batch.weighed` has the runs that this
-- rests on, and is dropped when one of them waits anew.
local function leads_of(run)
  if not batch.weighed then leads, batch.weighed = {}, {} end
  if leads[run.id] then return leads[run.id] end
  local found, owed, weighed = {}, debts(run), batch.weighed
  for i = 1, #owed, 2 do
    if string.byte(owed[i]) == 97 then
      local id = owed[i + 1]
      local other = partition_of(id) == PARTITION and get_run(id)
      if other and is_task(other.actor) and not other.owes then weighed[id] = true else found[#found + 1] = id end
    end
  end
  leads[run.id], weighed[run.id] = found, true
  return found
end

function verbs.probe(letter)
  local run, ticket, hops = get_run(letter[2]), letter[4], letter[5]
  if not run or FINISHED[run.phase] or hops > 256 then return end
  local active = get_actor(run.actor).active
  if active and active ~= run.id then run = get_run(active) end
  if run.id == string.match(ticket, '^r%S+ %S+ %S+ (.*)$') then return answer(ticket, 'deadlock') end
  if probed[ticket .. run.id] then return end
  probed[ticket .. run.id] = true
  for _, id in ipairs(leads_of(run)) do post({'probe', id, '', ticket, hops + 1}) end
end

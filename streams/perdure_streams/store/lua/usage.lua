-- Counting tokens and cost.
--
-- Usage is added to a run and to each of its ancestors, which in a chain would cost the square of its
-- depth. So a deep run may be a `checkpoint`, of a level that messages.py gives it. It collects the usage
-- that comes from below, and passes it on a while later and when it ends. That goes past checkpoints of
-- its own level, up to one of a higher level, which waits four times as long.
--
-- A usage ceiling cannot wait. The run that owns one hears of a deep run's usage at once, as `ahead`,
-- and takes it off again when it reaches their `tree`.

local CHECKPOINT_MS = 1000

local function add_usage(run, scope, sign, input_tokens, output_tokens, cost)
  for kind, amount in pairs({_in = input_tokens, _out = output_tokens, _cost = cost}) do
    set(run, scope .. kind, (run[scope .. kind] or 0) + sign * amount)
  end
end

-- For a `deep` run, the commit has also posted a `forewarn` to the owner of each of its ceilings.
-- `day` is the date in its project's time zone.
function effects.charge(_, _, run_id, input_tokens, output_tokens, cost, deep, day)
  local run = get_run(run_id)
  add_usage(run, 'own', 1, input_tokens, output_tokens, cost)
  if run.project then post({'spend', run.project, '', day, input_tokens, output_tokens, cost}) end
  post({'charge', run_id, '', input_tokens, output_tokens, cost, deep == '1' and 0 or nil})
end

-- Raises the run's own ceiling.
function ops.top_up(run_id, _, tokens, cost)
  local run = get_run(run_id)
  if not run then return REFUSED_MISSING end
  set(run, 'extra_tokens', (run.extra_tokens or 0) + tokens)
  set(run, 'extra_cost', (run.extra_cost or 0) + cost)
  return 'ok'
end

function ops.forewarn(run_id, _, input_tokens, output_tokens, cost)
  local run = get_run(run_id)
  if run then add_usage(run, 'ahead', 1, input_tokens, output_tokens, cost) end
end

-- Only a deep run's usage has a `level`: that of the last checkpoint that has held it.
function ops.charge(run_id, _, input_tokens, output_tokens, cost, level)
  local run = get_run(run_id)
  if not run then return end
  add_usage(run, 'tree', 1, input_tokens, output_tokens, cost)
  if level and run[RUN_UNDER_CEILING] then add_usage(run, 'ahead', -1, input_tokens, output_tokens, cost) end
  if level and tonumber(run.checkpoint or 0) > level then
    if not run.held_in then set_timer(TIMER_USAGE .. run.id, NOW + CHECKPOINT_MS * 4 ^ (run.checkpoint - 1)) end
    add_usage(run, 'held', 1, input_tokens, output_tokens, cost)
  elseif run.parent then
    post({'charge', run.parent, '', input_tokens, output_tokens, cost, level})
  end
end

function later.pass_on_usage(run)
  if not run.held_in then return end
  call('ZREM', P .. 'timers', TIMER_USAGE .. run.id)
  post({'charge', run.parent, '', run.held_in, run.held_out, run.held_cost, tonumber(run.checkpoint)})
  for _, field in ipairs({'held_in', 'held_out', 'held_cost'}) do set(run, field, nil) end
end

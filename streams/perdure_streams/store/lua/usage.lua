-- Counting tokens and cost.

local function add_usage(run, scope, input_tokens, output_tokens, cost)
  for kind, amount in pairs({_in = input_tokens, _out = output_tokens, _cost = cost}) do
    set(run, scope .. kind, (run[scope .. kind] or 0) + amount)
  end
end

function effects.charge(_, at)
  add_usage(get_run(ARGV[at]), 'own', unpack(ARGV, at + 1, at + 3))
  post({'charge', ARGV[at], '', unpack(ARGV, at + 1, at + 3)})
end

-- Adds usage to a run's tree, and passes it on to the parent.
function verbs.charge(letter)
  local run = get_run(letter[2])
  if not run then return end
  add_usage(run, 'tree', unpack(letter, 4, 6))
  if run.parent then post({'charge', run.parent, '', unpack(letter, 4, 6)}) end
end

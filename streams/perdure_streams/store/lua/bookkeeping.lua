-- The rarer effects, by which an owner keeps the records of its actor and runs up to date.

function effects.note(_, at) set(get_run(ARGV[at]), 'note', ARGV[at + 1]) end

local function park(actor, run, reason, commit)
  activate(actor, run, 'parked', reason, commit)
  set(actor, 'parked', '1')
  tell_clients(run, 'parked', reason)
  free_permits(actor, run)
end

function effects.park(actor, at, _, commit) park(actor, get_run(ARGV[at]), ARGV[at + 1], commit) end

function effects.quarantine(actor, at, _, commit)
  local run = actor.active and get_run(actor.active)
  for _, item in ipairs(run and {} or call('XREVRANGE', P .. 's:' .. actor.address, '+', '-', 'COUNT', 1024)) do
    local other = item[2][4] and get_run(item[2][4])
    if other and other.mail and not FINISHED[other.phase] then run = other end
  end
  if run then park(actor, run, ARGV[at], commit) else set(actor, 'waiting', 0) end
  set(actor, 'news', nil)
end

function effects.pin(_, at, _, commit) set(get_run(ARGV[at]), 'plan', commit.first + ARGV[at + 1]) end

function effects.changed(actor, at, _, commit) set(actor, 'changed_at', commit.first + ARGV[at]) end

function effects.renew(actor, at, _, commit)
  local run = get_run(ARGV[at])
  later.settle_all(run)
  set(run, 'mail', commit.first + ARGV[at + 1])
  set(run, 'origin', tonumber(ARGV[at + 2]))
  set(actor, 'active', nil)
  set(actor, 'seen', nil)
end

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

local function trim(actor, through)
  call('XTRIM', P .. 's:' .. actor.address, 'MINID', format('0-%d', through + 1))
  set(actor, 'floor', through)
end

function effects.snapshot(actor, at)
  local base, gaps = tonumber(ARGV[at]), {}
  call('SET', P .. 'z:' .. actor.address, ARGV[at + 1])
  set(actor, 'base', base)
  set(actor, 'needed', tonumber(ARGV[at + 3]))
  if is_task(actor.address) and ARGV[at + 2] == '0' then call('SADD', P .. 'renewed', actor.address) end
  for gap, high in string.gmatch(actor.gaps or '', '(%d+-(%d+) )') do
    if tonumber(high) > base then gaps[#gaps + 1] = gap end
  end
  set(actor, 'gaps', gaps[1] and table.concat(gaps) or nil)
  if ARGV[at + 2] ~= '0' then trim(actor, tonumber(ARGV[at + 2])) end
end

function effects.reached(actor, at)
  if actor.active then set(actor, 'seen', tonumber(ARGV[at])) end
end

function effects.trial(actor) set(actor, 'trial', '1') end

function effects.progress(actor)
  set(actor, 'crashes', nil)
  set(actor, 'trial', nil)
end

-- The rarer effects, by which an owner keeps the records of its actor and runs up to date.

function effects.note(_, at) set(get_run(ARGV[at]), 'note', ARGV[at + 1]) end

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

function effects.reached(actor, at)
  if actor.active then set(actor, 'seen', tonumber(ARGV[at])) end
end

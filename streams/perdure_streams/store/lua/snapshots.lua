-- Storing a snapshot, and removing entries: those that it stands for, or single ones.

-- Takes the entries up to a number out of Redis. The caller then raises `floor` or `cold`.
local function cut(actor, through)
  local key, before = P .. KEY_STREAM .. actor.address, last_gone(actor)
  if through <= before then return end
  local removed = call('XTRIM', key, 'MINID', format('0-%d', through + 1))
  if actor.holes then
    local holes = actor.holes - (through - before - removed)
    set(actor, 'holes', holes > 0 and holes or nil)
  end
  if actor.blanked then
    call('ZREMRANGEBYSCORE', P .. KEY_BLANKED .. actor.address, '-inf', through)
    if call('EXISTS', P .. KEY_BLANKED .. actor.address) == 0 then set(actor, 'blanked', nil) end
  end
end
later.cut = cut

local function trim(actor, through)
  cut(actor, through)
  -- The history store may have entries beyond `cold`, from a turn that was not ended.
  if actor.filed and not actor.deleting then later.order(ORDER_TRIM .. actor.address, through) end
  set(actor, 'floor', through)
end

-- Leaves holes in the stream. The arguments after the commit are the entries' numbers.
function effects.remove(actor, _, ...)
  local ids = {...}
  for i = 1, #ids do ids[i] = '0-' .. ids[i] end
  set(actor, 'holes', (actor.holes or 0) + call('XDEL', P .. KEY_STREAM .. actor.address, unpack(ids)))
end

function effects.retract(actor, commit, position)
  effects.remove(actor, commit, format('%d', commit.first + position))
end

-- The snapshot stands for the entries up to `base`, and unfinished runs need those from `needed` on.
-- Entries up to `trim_through` are removed at once, unless that is '0'.
function effects.snapshot(actor, _, base, snapshot, trim_through, needed)
  base = tonumber(base)
  local gaps = {}
  call('SET', P .. KEY_SNAPSHOT .. actor.address, snapshot)
  if actor.large_snapshot or #snapshot == REFERENCE_BYTES then later.replace_snapshot_value(actor, snapshot) end
  set(actor, 'base', base)
  set(actor, 'needed', tonumber(needed))
  if batch.stored and trim_through == '0' then
    call('ZADD', P .. 'quiet', 'NX', NOW_TEXT, QUIET_PREFIX .. actor.address)
  end
  if is_task(actor.address) and trim_through == '0' then call('SADD', P .. 'renewed', actor.address) end
  for gap, high in string.gmatch(actor.gaps or '', '(%d+-(%d+) )') do
    if tonumber(high) > base then gaps[#gaps + 1] = gap end
  end
  set(actor, 'gaps', gaps[1] and table.concat(gaps) or nil)
  if trim_through ~= '0' then trim(actor, tonumber(trim_through)) end
end

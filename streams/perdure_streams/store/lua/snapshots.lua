-- Storing a snapshot, and trimming the entries that it stands for.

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

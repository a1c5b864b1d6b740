-- Pausing an app, copying its data out, and putting data in. admin/records.py says what a record is.

local ARCHIVE_PAGE = 512

-- Whether the caller still has the app paused.
-- Nobody else can use an app that is being imported, so that pause may run out harmlessly.
local function paused()
  local holder, ends, importing = unpack(call('HMGET', KEYS[1], 'holder', 'until', 'importing'))
  return holder == SESSION and (importing or tonumber(ends) > NOW)
end

function writes.pause(at, stop)
  local milliseconds, prolongs = unpack(ARGV, at, stop)
  if prolongs == '1' and not paused() then return 'lapsed' end
  call('HSET', KEYS[1], 'holder', SESSION, 'until', format('%d', NOW + milliseconds))
  if prolongs ~= '1' then call('HDEL', KEYS[1], 'mover') end -- it cannot end its turn now
  batch.wrote = true
  return call('HEXISTS', KEYS[1], 'importing') == 1 and 'importing' or 'ok'
end

function writes.unpause(at, stop)
  local completes_import = unpack(ARGV, at, stop)
  if not paused() then return 'lapsed' end
  call('HDEL', KEYS[1], 'holder', 'until')
  if completes_import == '1' then call('HDEL', KEYS[1], 'importing') end
  batch.wrote = true
  return 'ok'
end

function writes.unpair()
  call('HDEL', KEYS[1], 'history', 'stored', 'issued', 'mover', 'unlisted')
  batch.stored, batch.wrote = false, true
  return 'ok'
end

function writes.rewrap(at, stop)
  local wrapped_key = unpack(ARGV, at, stop)
  call('HSET', KEYS[1], 'key', wrapped_key)
  batch.wrote = true
  return 'ok'
end

function writes.swap_masks(at, stop)
  local old, new = unpack(ARGV, at, stop)
  local masks = call('HGET', KEYS[1], 'masks') or ''
  if masks ~= old or masks == new then return masks end
  call('HSET', KEYS[1], 'masks', new)
  batch.wrote = true
  return new
end

-- Each of these returns some of a key's content as a flat list, and the cursor of the rest.
local pages = {}

function pages.hash(key) return call('HGETALL', key), '0' end

function pages.string(key) return {call('GET', key)}, '0' end

function pages.large_hash(key, cursor)
  local page = call('HSCAN', key, cursor, 'COUNT', ARCHIVE_PAGE)
  return page[2], page[1]
end

function pages.zset(key, cursor)
  local flat = call('ZRANGE', key, cursor, cursor + ARCHIVE_PAGE - 1, 'WITHSCORES')
  for i = 2, #flat, 2 do flat[i] = format('%d', tonumber(flat[i])) end
  return flat, #flat < 2 * ARCHIVE_PAGE and '0' or format('%d', cursor + ARCHIVE_PAGE)
end

function pages.stream(key, cursor)
  local flat, budget = {}, batch.budget
  local items, more = read_page(key, cursor == '0' and '-' or '(' .. cursor, ARCHIVE_PAGE)
  batch.budget = budget -- `dump` counts every kind of page
  for _, item in ipairs(items) do
    flat[#flat + 1] = item[1]
    for i = 2, #item[2], 2 do flat[#flat + 1] = item[2][i] end
  end
  return flat, more and items[#items][1] or '0'
end

-- A page of a key, which is named without the prefix. `how` names one of `pages`.
function reads.dump(at, stop)
  local how, key, from = unpack(ARGV, at, stop)
  if batch.budget <= 0 then return {{}, from, RETRY_READ} end
  local flat, cursor = pages[how](P .. key, from)
  for i = 1, #flat do batch.budget = batch.budget - #flat[i] - 16 end
  return {flat, cursor, cursor == '0' and '' or 'more'}
end

-- Each of these takes a record's subject, and the first and last place of its items in ARGV. They are
-- named for the kinds of record in an export file, where finalizers are `debts` and a command a `letter`.
--
-- In an app that has a history store, what had moved goes straight there, and records stay as they
-- were. In any other it comes here: first its actor, then the moved entries, and then the rest.
local restore = {}

local function restore_actor(address, actor)
  actor.address, actors[address] = address, actor
  touch(actor)
  if not batch.stored then actor.cold, actor.filed = nil, nil end
  if actor.needed and is_task(address) then call('SADD', P .. 'renewed', address) end
  if actor.user then call('SADD', P .. KEY_TRACES .. actor.user, TRACE_ACTOR .. address) end
  set(actor, 'followed', nil)
  set(actor, 'fence', nil)
  actor.seat, actor.seated_at, actor.capped, actor.counted = nil, nil, nil, nil
  if actor.ready then join_line(actor, actor.line or '', actor.rank or RANK_WOKEN) end
end

function restore.actor(address, at) restore_actor(address, unpacked(ARGV[at])) end

local function restore_run(id, run)
  run.id, run.clients, runs[id] = id, nil, run
  touch(run)
  if not batch.stored and not run.inner then run.filed, run.let_go, run.result, run.pinned = nil, nil, nil, nil end
  if batch.stored then later.list_if_unsealed(run) end
  if is_tombstone(run) then run.indexed = run.phase end -- so that saving does not list it
  if run.user then call('SADD', P .. KEY_TRACES .. run.user, TRACE_TOMBSTONE .. id) end
  local unlisted = run.strayed or (is_tombstone(run) and not is_task(run.actor))
  if unlisted then call('SADD', P .. KEY_TOMBSTONES .. run.actor, id) end
end

function restore.run(id, at) restore_run(id, unpacked(ARGV[at])) end

function restore.stub(id, at)
  if batch.stored then call('SET', P .. KEY_RUN .. id, ARGV[at]) end
end

function restore.moved_run(id, at, stop)
  local record, _, _, adoptions, task = unpack(ARGV, at, stop)
  local run = unpacked(record)
  if batch.stored then
    gather('SADD', P .. 'names', run.name)
    return later.count_moved(run, 1)
  end
  if task ~= '' then
    local actor = unpacked(task)
    actor.holes, actor.largest = nil, 0 -- its entries will tell
    restore_actor(run.actor, actor)
  end
  local actor = get_actor(run.actor)
  if not actor then return end
  -- The entries of an actor that is being deleted are left out, so they do not lead to its runs.
  if actor.deleting then run.strayed = '1' end
  restore_run(id, run)
  adoptions = unpacked(adoptions)
  for i = 1, #adoptions, 2 do call('ZADD', P .. KEY_CHILDREN .. id, adoptions[i + 1], adoptions[i]) end
end

function restore.entries(address, at, stop)
  for i = at, stop, 6 do
    local id, kind, run_id, time, entry_head, payload = unpack(ARGV, i, i + 5)
    call('XADD', P .. KEY_STREAM .. address, id, 'k', kind, 'r', run_id, 't', time, 'h', entry_head, 'p', payload)
  end
end

function restore.snapshot(address, at)
  local snapshot = ARGV[at]
  call('SET', P .. KEY_SNAPSHOT .. address, snapshot)
end

function restore.moved_entries(address, at, stop)
  local actor, first, last = get_actor(address), unpack(ARGV, at + 1, at + 2)
  restore.entries(address, at + 4, stop)
  local holes, largest = last - first + 1, actor.largest
  for i = at + 4, stop, 6 do
    holes, largest = holes - 1, largest and math.max(largest, #ARGV[i + 4] + #ARGV[i + 5])
  end
  if holes > 0 then set(actor, 'holes', (actor.holes or 0) + holes) end
  set(actor, 'largest', largest)
end

function restore.moved_snapshot(address, at) restore.snapshot(address, at + 2) end

function restore.blanked(address, at, stop)
  for i = at, stop, 2 do call('ZADD', P .. KEY_BLANKED .. address, ARGV[i + 1], ARGV[i]) end
end

function restore.debts(id, at, stop)
  for i = at, stop, 2 do
    local field, value = unpack(ARGV, i, i + 1)
    call('HSET', P .. KEY_FINALIZERS .. id, field, value)
  end
end

function restore.children(id, at, stop)
  for i = at, stop, 2 do
    local child, adopted = unpack(ARGV, i, i + 1)
    call('ZADD', P .. KEY_CHILDREN .. id, adopted, child)
  end
end

function restore.project(name, at)
  call('SET', P .. KEY_PROJECT .. name, ARGV[at])
  local project = unpacked(ARGV[at])
  if project.weight then later.spread_settings(name, project) end
end

function restore.waiters(name, at, stop)
  for i = at, stop, 2 do later.add_waiter(name, unpack(ARGV, i, i + 1)) end
end

function restore.users(address, at, stop)
  for i = at, stop, 2 do
    call('ZADD', P .. KEY_USERS .. address, 0, ARGV[i])
    call('SADD', P .. KEY_TRACES .. ARGV[i], TRACE_ACTOR .. address)
  end
end

-- Each partition had one, and they all come to the same.
function restore.erasure(user, at, stop)
  for i = at, stop, 2 do
    local field, value = unpack(ARGV, i, i + 1)
    call((field == 'project' or field == 'beat') and 'HSET' or 'HINCRBY', P .. KEY_ERASURE .. user, field, value)
  end
end

function restore.versions(_, at, stop)
  for i = at, stop, 2 do call('HSET', P .. 'versions', unpack(ARGV, i, i + 1)) end
end

function restore.reminder(id, at) later.store_reminder(id, unpacked(ARGV[at])) end

function restore.timer(_, at, stop)
  local member, due = unpack(ARGV, at, stop)
  call('ZADD', P .. 'timers', due, member)
end

-- These two need all the rest to be in place.
function restore.letter(_, at)
  local command = unpacked(ARGV[at])
  post(command)
end

function restore.orphan(address)
  local actor = get_actor(address)
  if actor then orphan(actor, false) end
end

-- Stores one record. Its items follow.
function writes.restore(at, stop)
  local kind, subject = unpack(ARGV, at, at + 1)
  if batch.full then return REFUSED_FULL end
  batch.wrote = true
  restore[kind](subject, at + 2, stop)
  post_commands()
  return 'ok'
end

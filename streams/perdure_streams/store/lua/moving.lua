-- Moving what has gone quiet to the history store, and having things deleted there.
--
-- Every write to that store is a turn. `begin_turn` gives it the next number and reads its work. The
-- caller does that in one transaction, which the store refuses unless the number is higher than any
-- before, so a mover that was frozen can never write late. `end_turn` then removes from Redis what has
-- not changed meanwhile. A crash between any two of these leaves everything in Redis.
--
-- The server does nothing else while it reads, and a transaction is cheaper the more it holds. So a turn
-- is read in short calls: `extend_turn` adds actors that the turn does not have yet.

-- One call's share of the server's time.
local TURN_ENTRIES, TURN_ORDERS = 4096, 512
-- A reader opens a whole segment to get at one entry.
local SEGMENT_BYTES = 256 * 1024
-- Others wait this long for a mover that still has its connection. That only saves effort.
local TURN_MS = 10000
local LISTING_PAGE = 2000
-- A run that had to stay is looked at again no sooner than this.
local HELD_MS = 500

-- From now on what goes quiet is listed. This also lists a page of the actors from before then, and
-- returns whether there are more.
function writes.enrol()
  if not batch.stored then
    call('HSET', KEYS[1], 'stored', 0, 'issued', 0)
    if call('EXISTS', P .. 'queues', P .. 'names') > 0 then call('HSET', KEYS[1], 'unlisted', '0') end
    batch.stored, batch.wrote, batch.raises_format = 0, true, true
  end
  local cursor = call('HGET', KEYS[1], 'unlisted')
  if not cursor then return '' end
  local following, keys = unpack(call('SCAN', cursor, 'MATCH', P .. KEY_ACTOR .. '*', 'COUNT', LISTING_PAGE))
  for _, key in ipairs(keys) do
    local address = string.sub(key, #P + #KEY_ACTOR + 1)
    call('ZADD', P .. 'quiet', 'NX', NOW_TEXT, QUIET_ACTOR .. address)
  end
  if following == '0' then call('HDEL', KEYS[1], 'unlisted') else call('HSET', KEYS[1], 'unlisted', following) end
  batch.wrote = true
  return following == '0' and '' or 'more'
end

-- Records which history store is the app's, unless one is. Returns the one that is.
function writes.pair(at)
  batch.wrote = call('HSETNX', KEYS[1], 'history', ARGV[at]) == 1 or batch.wrote
  return call('HGET', KEYS[1], 'history')
end

-- Goes on from the history store's own turn, whatever either store has lost.
function writes.accept_turn(at)
  local turn = tonumber(ARGV[at])
  call('HSET', KEYS[1], 'stored', turn, 'issued', math.max(turn, tonumber(call('HGET', KEYS[1], 'issued')) or 0))
  batch.stored, batch.wrote = turn, true
  return 'ok'
end

-- What `Backlog` in operations/moving.py reads.
function reads.history_backlog()
  local paired, issued, ordered = unpack(call('HMGET', KEYS[1], 'history', 'issued', 'ordered'))
  local oldest = call('ZRANGE', P .. 'quiet', 0, 0, 'WITHSCORES')[2]
  return {paired or '', batch.stored or -1, tonumber(issued) or 0, oldest and math.max(NOW - oldest, 0) or -1,
    call('HLEN', P .. 'orders'), call('SCARD', P .. 'wanted'), tonumber(ordered) or 0,
    call('SCARD', P .. 'unsealed')}
end

-- Reading a turn's work.

-- A record without its working fields.
local function stored_form(record)
  local id, indexed, address = record.id, record.indexed, record.address
  record.id, record.indexed, record.address = nil, nil, nil
  local packed = pack(record)
  record.id, record.indexed, record.address = id, indexed, address
  return packed
end

-- The mark is written at once, so that a change later in this call clears it as any other would.
local function mark(key, record, turn)
  record.filed, record.moving = '1', turn
  call('SET', P .. key, stored_form(record))
end

-- A run that holds its descendants' usage stays until its timer has passed that on.
local function read_run(work, actor, run)
  if run.held_in or run.moving == work.turn then return end
  -- For retention, which also trims the earlier generations that a task takes along.
  local sheds = is_task(run.actor) and trim_limit(actor) > (actor.floor or 0)
  run.renewed_at, run.sheds_at = renewed_at(actor, run), sheds and (actor.oldest or 0) or nil
  mark(KEY_RUN .. run.id, run, work.turn)
  local failure = run.phase == PHASE_FAILED and select(2, later.outcome(run)) or ''
  local pinned, adoptions = later.pinned(actor, run), call('ZRANGE', P .. KEY_CHILDREN .. run.id, 0, -1, 'WITHSCORES')
  for i = 2, #adoptions, 2 do adoptions[i] = format('%d', adoptions[i]) end
  local result, kept, strayed, task = run.result, run.pinned, run.strayed, ''
  run.result, run.pinned, run.strayed, run.moving = nil, nil, nil, nil
  if is_task(run.actor) then
    actor.moving = nil
    task, actor.moving = stored_form(actor), work.turn
  end
  work.runs[#work.runs + 1] = {run.id, stored_form(run), failure, pinned, pack(adoptions), task}
  run.result, run.pinned, run.strayed, run.moving = result, kept, strayed, work.turn
  work.entries, batch.budget = work.entries + 1 + #adoptions, batch.budget - #failure - #pinned
end

-- The entries that follow `after`, as segments of {first, last, the last one's time, packed items}.
-- Also returns the last number covered, and the ids of the runs that they name.
local function read_segments(work, actor, after, limit, cutoff)
  local segments, named, ids = {}, {}, {}
  local items, bytes, first, time = {}, 0, after + 1, 0
  local function close(last)
    segments[#segments + 1] = {first, last, time, pack(items)}
    items, bytes, first = {}, 0, last + 1
  end
  while after < limit and batch.budget > 0 and work.entries < TURN_ENTRIES do
    local page = {}
    after = read_range(actor, after + 1, limit, page)
    work.entries = work.entries + #page
    for _, item in ipairs(page) do
      local fields = item[2]
      local id, written = fields[FIELD_RUN], tonumber(fields[FIELD_TIME])
      if #fields ~= FIELD_PAYLOAD or not written then error('the stream is damaged') end
      if written > cutoff then
        after, limit = seq_of(item) - 1, 0
        break
      end
      if not named[id] then named[id], ids[#ids + 1] = true, id end
      items[#items + 1], bytes, time = item, bytes + #fields[FIELD_HEAD] + #fields[FIELD_PAYLOAD] + 64, written
      if bytes > SEGMENT_BYTES then close(seq_of(item)) end
    end
  end
  if after >= first then close(after) end
  return segments, after, ids
end

local function is_finished_task(actor) return is_task(actor.address) and actor.waiting == 0 and not actor.active end

-- perdure's own actors and loops trim themselves, and must go on while the history store is down.
local function stays(actor)
  return actor.deleting or ((home_queue(actor.queue or '') or actor.queue) == SYSTEM_QUEUE and not is_finished_task(actor))
end

-- The entries that no load needs. The last one stays, so that the actor is listed once it is idle.
local function spare_prefix(actor) return math.min(actor.base or 0, (actor.needed or 0) - 1, actor.top - 1) end

-- Returns whether to keep the member listed.
local function read_actor(work, member, cutoff)
  local actor, whole = get_actor(string.sub(member, 2)), string.sub(member, 1, 1) == QUIET_ACTOR
  if not actor or stays(actor) or (whole and actor.ready) then return false end
  local address = actor.address
  if (whole and actor.touched) or work.addresses[address] or work.earlier[address] then return true end
  local after = last_gone(actor)
  local limit = whole and actor.top or spare_prefix(actor)
  if limit <= after and (not whole or actor.cold == actor.top) then return false end
  local was_filed = actor.filed and 1 or 0
  local segments, through, ids = read_segments(work, actor, after, limit, whole and math.huge or cutoff)
  if through == after and through < limit then
    if not whole then call('ZADD', P .. 'quiet', NOW_TEXT, member) end
    return true
  end
  work.addresses[actor.address] = true
  if whole then mark(KEY_ACTOR .. actor.address, actor, work.turn) else set(actor, 'filed', '1') end
  local all, known = whole and through == actor.top, {}
  for _, id in ipairs(ids) do
    local run = get_run(id)
    if run and run.actor == actor.address then
      known[#known + 1] = id
      local over = run.ended and run.ended <= through and (all or not is_task(run.actor))
      if over and not run.touched and not run.inner then read_run(work, actor, run) end
    end
  end
  local snapshot = all and actor.base and call('GET', P .. KEY_SNAPSHOT .. actor.address) or ''
  batch.budget = batch.budget - #snapshot
  work.streams[#work.streams + 1] = {actor.address, actor.inc, was_filed, after, segments, actor.base or 0, snapshot}
  work.plan[#work.plan + 1] = {member, actor.inc, actor.cold or 0, through, known}
  return true
end

local function read_lone_run(work, member)
  local run = get_run(string.sub(member, 2))
  local actor = run and run.result and get_actor(run.actor)
  if not actor or actor.deleting then return false end
  if work.earlier[run.actor] then return true end
  if run.touched or (is_task(run.actor) and (actor.touched or actor.ready or actor.cold ~= actor.top)) then
    call('ZADD', P .. 'quiet', NOW + 1, member)
    return true
  end
  if is_task(run.actor) then mark(KEY_ACTOR .. actor.address, actor, work.turn) end
  read_run(work, actor, run)
  work.plan[#work.plan + 1] = {member}
  return true
end

-- Looks at up to `most` members, after the first `work.passed`, which this turn has left listed.
local function read_quiet(work, cutoff, most)
  local due = call('ZRANGEBYSCORE', P .. 'quiet', '-inf', format('%d', cutoff), 'LIMIT', work.passed, most)
  work.more = #due == tonumber(most)
  for _, member in ipairs(due) do
    if batch.budget <= 0 or work.entries >= TURN_ENTRIES then break end
    -- What is damaged stays in Redis, and must not hold up the rest.
    local ok, listed = pcall(string.sub(member, 1, 1) == QUIET_RUN and read_lone_run or read_actor, work, member, cutoff)
    if ok and listed then work.passed = work.passed + 1 else call('ZREM', P .. 'quiet', member) end
  end
  work.more = work.more or batch.budget <= 0 or work.entries >= TURN_ENTRIES
end

local function read_orders(work)
  for i, name in ipairs(call('ZRANGE', P .. 'ordering', 0, TURN_ORDERS - 1)) do
    work.orders[2 * i - 1], work.orders[2 * i] = name, call('HGET', P .. 'orders', name)
    -- An actor's order may have to wait for those of its runs, so it goes to the back of the line.
    if string.sub(name, 1, 1) == ORDER_ACTOR then
      call('ZADD', P .. 'ordering', call('HGET', KEYS[1], 'ordered') + 0.5, name)
    end
  end
  work.more = #work.orders < 2 * call('HLEN', P .. 'orders')
end

local function another_has_the_turn()
  local holder, ends = string.match(call('HGET', KEYS[1], 'mover') or '', '^(%S+) (%d+)')
  local current = holder and tonumber(ends) > NOW and ends - TURN_MS <= NOW -- the clock may have gone back
  return current and holder ~= SESSION and (publish(CHANNEL_PROCESS .. holder, '') or 1) > 0
end

local function new_work(turn, passed)
  call('HSET', KEYS[1], 'mover', format('%s %d', SESSION, NOW + TURN_MS))
  batch.wrote = true
  batch.work = {turn = turn, passed = passed, entries = 0, orders = {}, streams = {}, runs = {}, plan = {},
    addresses = {}, earlier = {}}
  return batch.work
end

-- Its arguments are for how many milliseconds something must have been quiet, or -1 to move nothing,
-- and at how many members to look.
function writes.begin_turn(at, stop)
  if not batch.stored or another_has_the_turn() then return '' end
  local hot, most = unpack(ARGV, at, stop)
  local turn = call('HINCRBY', KEYS[1], 'issued', 1)
  local work = new_work(turn, 0)
  read_orders(work)
  -- An order that is left for a later turn could delete what this one writes under the same name.
  if tonumber(hot) >= 0 and not work.more then read_quiet(work, NOW - hot, most) end
  return turn
end

-- After those two arguments come the turn's number, its `passed`, and the addresses that it has, packed.
-- To mark one of those actors again would hide that it has changed since it was read.
function writes.extend_turn(at, stop)
  local hot, most, turn, passed, addresses = unpack(ARGV, at, stop)
  if call('HGET', KEYS[1], 'issued') ~= turn then return '' end
  local work = new_work(tonumber(turn), tonumber(passed))
  for _, address in ipairs(unpacked(addresses)) do work.earlier[address] = true end
  work.more = call('EXISTS', P .. 'orders') == 1
  if not work.more then read_quiet(work, NOW - hot, most) end
  return work.turn
end

-- A call that was sent again has not read the work, and so has none.
function reads.begin_turn(_, _, turn)
  if turn == '' then return {} end
  local work = batch.work and batch.work.turn == turn and batch.work
  if not work then return {turn, batch.stored, 1, {}, {}, {}, pack({}), 0} end
  return {turn, batch.stored, work.more and 1 or 0, work.orders, work.streams, work.runs, pack(work.plan), work.passed}
end

-- If the reply was lost, runs bear this turn's mark although it has no rows of them. So it must never end.
function reads.extend_turn(at, stop, turn) return batch.work and reads.begin_turn(at, stop, turn) or {} end

-- Ending a turn.

local function may_go(run, actor, turn, held)
  if run.moving ~= turn or held[run.id] then return false end
  return not is_task(run.actor) or actor.moving == turn
end

local function move_run(run, actor)
  if run.strayed then call('SREM', P .. KEY_TOMBSTONES .. run.actor, run.id) end
  later.remove_run(run)
  count_moved(run, 1)
  if run.digest then
    put_stub(run.id, {cold = '1', name = run.name, digest = run.digest})
  elseif run.parent and not run.let_go then
    put_stub(run.id, {cold = '1'})
  end
  if is_task(run.actor) then later.remove_actor(actor) end
end

-- A run that stays while its entries go keeps the payloads that scripts need of them. The stream
-- may no longer lead to it, so its actor's set of such runs does.
local function leave_run(run, actor, through)
  if run.ended and run.ended <= through then set(run, 'result', (select(2, later.outcome(run)))) end
  if (run[RUN_PINNED] or math.huge) <= through then set(run, 'pinned', later.pinned(actor, run)) end
  set(run, 'renewed_at', renewed_at(actor, run))
  local delayed = not run.mail and not FINISHED[run.phase] and entry_at(actor, run.origin)
  if delayed and run.origin <= through then
    add_finalizer(run, FINALIZER_MESSAGE, pack({delayed[FIELD_HEAD], delayed[FIELD_PAYLOAD]}))
  end
  later.list_if_unsealed(run)
  if not is_task(run.actor) and run.origin then
    set(run, 'strayed', '1')
    call('SADD', P .. KEY_TOMBSTONES .. run.actor, run.id)
  end
end

-- What is left of the record is the actor's stub.
local function empty_actor(actor)
  call('UNLINK', P .. KEY_STREAM .. actor.address, P .. KEY_SNAPSHOT .. actor.address)
  actor.largest, actor.gaps = 0, nil
  if actor.waiting == 0 then actor.queue, actor.news, actor.permit = nil, nil, nil end
end

local function move_stream(turn, held, member, incarnation, cold, through, ids)
  local actor, whole = get_actor(string.sub(member, 2)), string.sub(member, 1, 1) == QUIET_ACTOR
  if not actor or actor.deleting or actor.inc ~= incarnation or (actor.cold or 0) ~= cold then return end
  if whole and actor.moving ~= turn then return end
  for _, id in ipairs(ids) do
    local run = get_run(id)
    if run and may_go(run, actor, turn, held) then
      move_run(run, actor)
    elseif run then
      leave_run(run, actor, through)
    end
  end
  if actor.dropped then return end
  later.cut(actor, through)
  set(actor, 'cold', through)
  local all = whole and through == actor.top
  if all then empty_actor(actor) end
  if all or (not whole and through >= spare_prefix(actor)) then
    call('ZREM', P .. 'quiet', member)
  elseif whole then
    actor.has_more_to_move = true
  end
end

local function move_lone_run(turn, held, member)
  local run = get_run(string.sub(member, 2))
  local actor = run and get_actor(run.actor)
  if actor and may_go(run, actor, turn, held) then
    move_run(run, actor)
  elseif run then
    call('ZADD', P .. 'quiet', NOW + HELD_MS, member)
  end
end

local function end_order(name, value)
  if call('HGET', P .. 'orders', name) ~= value then return end
  call('HDEL', P .. 'orders', name)
  call('ZREM', P .. 'ordering', name)
  local actor = string.sub(name, 1, 1) == ORDER_ACTOR and get_actor(string.sub(name, 2))
  if actor and actor.deleting then
    actor.filed = nil
    later.drop_actor(actor)
  end
end

-- After the turn's number come, packed: the orders that were carried out as names and values, the
-- runs that have to stay for now, and the plan of each call that read for the turn.
function writes.end_turn(at, stop)
  local turn, orders, staying = unpack(ARGV, at, at + 2)
  turn, orders = tonumber(turn), unpacked(orders)
  batch.stored, batch.wrote = math.max(batch.stored, turn), true
  call('HSET', KEYS[1], 'stored', batch.stored)
  for i = 1, #orders, 2 do end_order(orders[i], orders[i + 1]) end
  -- A later turn may be overwriting what this one wrote.
  if tonumber(call('HGET', KEYS[1], 'issued')) == turn then
    call('HDEL', KEYS[1], 'mover')
    local held = {}
    for _, id in ipairs(unpacked(staying)) do held[id] = true end
    for _, plan in ipairs({unpack(ARGV, at + 3, stop)}) do
      for _, move in ipairs(unpacked(plan)) do (move[2] and move_stream or move_lone_run)(turn, held, unpack(move)) end
    end
  end
  post_commands()
  return 'ok'
end

-- For a turn whose transaction failed, so that others need not wait for it.
function writes.give_up_turn(at)
  if tonumber(call('HGET', KEYS[1], 'issued')) == tonumber(ARGV[at]) then call('HDEL', KEYS[1], 'mover') end
  return 'ok'
end

-- Which of these runs have a record in Redis.
function reads.hot_runs(at, stop)
  local found = {}
  for i = at, stop do
    if get_run(ARGV[i]) then found[#found + 1] = ARGV[i] end
  end
  return found
end

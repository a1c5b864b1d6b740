-- Meeting a run that is in the history store, which a script cannot ask.
--
-- Such a run has no record here, and may have a stub: if its id was given, or while its parent is in
-- Redis and so may send it again. A command that needs the record is deferred, and the run's stub is
-- marked `wanted` with a token. Any process then reads the run's row and restores it. The token shows
-- that the run has stayed cold since before that reading.

local WANTED_PAGE = 256

local function get_stub(id)
  local stored = not get_run(id) and call('GET', P .. KEY_RUN .. id)
  return stored and unpacked(stored)
end

-- A stub of nil is removed.
local function put_stub(id, stub)
  if stub then call('SET', P .. KEY_RUN .. id, pack(stub)) else call('DEL', P .. KEY_RUN .. id) end
  batch.has_stubs, batch.wrote = true, true
end

local function announce_work()
  if not batch.announced then notify('work', {'history'}) end
  batch.announced, batch.wrote = true, true
end

-- Has the next turn delete something from the history store. Orders are numbered, to be carried out
-- in turn, and to tell one from a later one about the same thing.
function later.order(name, ...)
  local number = call('HINCRBY', KEYS[1], 'ordered', 1)
  call('HSET', P .. 'orders', name, pack({number, ...}))
  call('ZADD', P .. 'ordering', number, name)
  announce_work()
end

-- The runs that this call has found to be in neither store.
local absent = {}

local function is_being_deleted(id) return call('HEXISTS', P .. 'orders', ORDER_RUN .. id) == 1 end

-- A delete that finds nothing may be the repeat of one that an outage cut short, whose orders, or those
-- for its children, are still pending. The count of orders rises, so that its caller waits for all.
function later.repeat_order()
  call('HINCRBY', KEYS[1], 'ordered', 1)
  batch.wrote = true
end

-- Whether a run that has no record may have a row.
function later.may_be_cold(id, only_with_a_stub)
  if batch.stored == 0 or absent[id] then return false end
  return get_stub(id) and true or (not only_with_a_stub and not is_being_deleted(id))
end

-- For a reader, who goes to the history store without restoring anything.
function later.cold_reply(id)
  return not get_run(id) and later.may_be_cold(id) and format('%s %d', RETRY_COLD, batch.stored)
end

local function token_of(id)
  local stub = get_stub(id) or {cold = '1', let_go = '1'}
  if not stub.wanted then
    stub.wanted = string.sub(redis.sha1hex(SESSION .. CALL .. format(' %d', unique())), 1, 16)
    put_stub(id, stub)
  end
  return stub.wanted
end

local function want(id)
  batch.wrote = call('SADD', P .. 'wanted', id) > 0 or batch.wrote
  return token_of(id)
end

-- What a command does in place of its op. A client that has to wait restores the run itself.
function later.meet_cold(op, run_id, reply, ...)
  local stub = op == 'send' and get_stub(run_id)
  if stub and stub.digest then
    local _, _, _, name, digest, _, flags, revive = ...
    if stub.name ~= name then return REFUSED_TAKEN, stub.name end
    if stub.digest ~= digest and not string.find(flags, SEND_EXISTING) then return REFUSED_CONFLICT end
    if revive ~= REVIVE_AFRESH and (is_client(reply) or not watches(flags)) then return 'ok' end
  end
  if op == 'watch' and is_client(reply) then return 'ok' end
  local token = want(run_id)
  if op == 'erase' then call('HINCRBY', KEYS[1], 'ordered', 1) end -- it will lead to an order
  if is_client(reply) then return RETRY_COLD, format('%d %s', batch.stored, token) end
  call('XADD', P .. KEY_DEFERRED .. run_id, '*', 'c', pack({op, run_id, reply, ...}))
  announce_work()
end

-- The parent has left Redis, so it sends nothing until it has been restored, or ever if it is `gone`.
function ops.let_go(run_id, _, parent, gone)
  local run = get_run(run_id)
  if run then
    if run.parent == parent and not run.digest then set(run, 'let_go', '1') end
    if run.parent == parent and not is_tombstone(run) then set(run, 'orphaned', gone) end
    return
  end
  local stub = get_stub(run_id)
  if not stub or stub.digest then return end
  stub.let_go = '1'
  put_stub(run_id, stub.wanted and stub or nil)
end

-- The parent has been restored. Whatever it goes on to send comes after this.
function ops.keep(run_id)
  local run = get_run(run_id)
  if run then return set(run, 'let_go', nil) end
  if not batch.stored or not later.may_be_cold(run_id) then return end
  local stub = get_stub(run_id) or {cold = '1'}
  stub.let_go = nil
  put_stub(run_id, stub)
end

local function count_moved(run, count)
  local field = run.phase .. ':' .. run.name
  if call('HINCRBY', P .. 'moved', field, count) <= 0 then call('HDEL', P .. 'moved', field) end
end
later.count_moved = count_moved

-- The entries stay in the history store, so the record keeps the payloads that scripts need of them.
local function bring_back(id, stub, record, result, pinned, adoptions, task)
  local run = unpacked(record)
  local actor = get_actor(run.actor)
  if task ~= '' then
    actor = unpacked(task)
    actor.address, actor.cold, actor.largest, actor.followed = run.actor, actor.top, 0, '1'
    actor.holes, actor.gaps, actors[run.actor] = nil, nil, actor
    touch(actor)
    if run.sheds_at then call('SADD', P .. 'renewed', run.actor) end
  elseif not actor then
    return later.order(ORDER_RUN .. id)
  end
  run.id, run.let_go, run.result, run.pinned = id, stub.let_go, result, pinned ~= '' and pinned or nil
  runs[id] = run
  touch(run)
  count_moved(run, -1)
  later.list_if_unsealed(run)
  adoptions = unpacked(adoptions)
  for i = 1, #adoptions, 2 do
    call('ZADD', P .. KEY_CHILDREN .. id, adoptions[i + 1], adoptions[i])
    post({'keep', adoptions[i], ''})
  end
  if actor.deleting then later.erase_run(actor, run) end
end

local RESTORE_WORDS = 7

-- Ends the wait for a run, with what its row holds or with no record if there is no row. A client's
-- own command may follow, and the reply is then that command's.
function writes.restore_run(at, stop)
  local id, token, record, result, pinned, adoptions, task = unpack(ARGV, at, at + RESTORE_WORDS - 1)
  local stub = get_stub(id)
  if stub and stub.wanted == token then
    if record ~= '' then bring_back(id, stub, record, result, pinned, adoptions, task) end
    if not runs[id] then
      put_stub(id, nil)
      absent[id] = true
    end
    for _, item in ipairs(call('XRANGE', P .. KEY_DEFERRED .. id, '-', '+')) do post(unpacked(item[2][2])) end
    call('UNLINK', P .. KEY_DEFERRED .. id)
    call('SREM', P .. 'wanted', id)
    post_commands()
  elseif not (stub and stub.wanted) then
    call('SREM', P .. 'wanted', id)
  end
  local status = at + RESTORE_WORDS <= stop and writes.command(at + RESTORE_WORDS, stop)
  absent[id] = nil
  return status or 'ok'
end

-- Some runs that wait to be restored, each with its token.
function reads.wanted()
  local found = {}
  for _, id in ipairs(call('SRANDMEMBER', P .. 'wanted', WANTED_PAGE)) do
    local stub = get_stub(id)
    found[#found + 1] = {id, stub and stub.wanted or ''}
  end
  return {batch.stored or 0, found}
end

-- The history store has these runs of an actor that is being deleted.
function writes.erase_filed(at, stop)
  for i = at, stop do
    local id = ARGV[i]
    local run = get_run(id)
    local actor = run and get_actor(run.actor)
    if actor and actor.deleting then
      later.erase_run(actor, run)
    elseif not run and later.may_be_cold(id) then
      want(id)
    end
  end
  post_commands()
  return 'ok'
end

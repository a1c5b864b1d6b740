-- Reading an actor's stream.

local PAGE = 1024

-- The names and values of one entry, which the FIELD constants index.
local function entry_at(actor, seq)
  local id = format('0-%d', seq)
  local found = call('XRANGE', P .. KEY_STREAM .. actor.address, id, id)[1]
  return found and found[2]
end

-- How many entries surely fit in what is left of the budget, and at least one. `largest` is the size
-- of the stream's largest entry. That is unknown for the outbox, and for a stream from format 1.
local function fitting(largest)
  return largest and math.max(math.floor(batch.budget / (largest + 1)), 1) or 1
end

-- Takes the last two values of each item off the budget: an entry's head and payload.
local function spend(items)
  for i = 1, #items do
    local fields = items[i][2]
    batch.budget = batch.budget - #(fields[#fields - 2] or '') - #(fields[#fields] or '')
  end
end

-- Up to `most` entries of a stream from `start` on, or with '+' from its end back, while the budget
-- lasts. Also returns whether there may be more.
local function read_page(key, start, most, largest)
  local items, backwards = {}, start == '+'
  repeat
    local count = math.min(most - #items, fitting(largest))
    local found = backwards and call('XREVRANGE', key, start, '-', 'COUNT', count)
      or call('XRANGE', key, start, '+', 'COUNT', count)
    spend(found)
    for i = 1, #found do items[#items + 1] = found[i] end
    if #found < count then return items, false end
    start = '(' .. found[count][1]
  until #items == most or batch.budget <= 0
  return items, true
end

-- An item that XRANGE returns is {id, fields}, and an entry's id is '0-' and its number.
local function seq_of(item) return tonumber(string.match(item[1], '%-(%d+)')) end

-- The last entry that retention has removed or that has moved to the history store.
local function last_gone(actor) return math.max(actor.floor or 0, actor.cold or 0) end

-- Whether the only entries missing from the stream are those that were removed on purpose.
local function is_intact(actor)
  return call('XLEN', P .. KEY_STREAM .. actor.address) + (actor.holes or 0) == actor.top - last_gone(actor)
end

-- Adds entries `low` to `high` to `into`, while the page and the batch's budget last. Returns the
-- last number covered.
local function read_range(actor, low, high, into)
  while low <= high and #into < PAGE and batch.budget > 0 do
    local most = math.min(fitting(actor.largest), PAGE - #into)
    local items = actor.top == 1 and first_entries[actor] and {first_entries[actor]}
      or call('XRANGE', P .. KEY_STREAM .. actor.address, format('0-%d', low), format('0-%d', high), 'COUNT', most)
    local stop = #items < most and high or seq_of(items[most])
    if #items <= stop - low and low > last_gone(actor) and not is_intact(actor) then
      -- An entry with no fields is what readers refuse as damaged.
      items = {{format('0-%d (or one up to 0-%d)', low, stop), {}}}
    elseif actor.blanked then
      items, stop = later.with_blanked(actor, items, low, stop, most)
    end
    spend(items)
    for i = 1, #items do into[#into + 1] = items[i] end
    low = stop + 1
  end
  return low - 1
end

-- In place of a page that starts in the history store: no entries, and where to look for them.
local function cold_page(actor, after)
  return {after, actor.top, {}, 0, {actor.floor or 0, actor.cold, batch.stored}}
end

-- What the owner needs after `seen`: everything but the gaps and its own entries from `first` to
-- `last`. Returns the last number covered, the stream's last number, the entries, and 1 if it may
-- have passed over mail.
local function scan(actor, seen, first, last)
  local top, entries = actor.top, {}
  if actor.cold and seen < actor.cold then return cold_page(actor, seen) end
  if seen == top or (first == seen + 1 and last == top) then return {top, top, entries} end
  if not first and not actor.gaps and top - actor.last <= GAP then
    return {read_range(actor, seen + 1, top, entries), top, entries}
  end
  local skips = {{top + 1, top}}
  if first then skips[2] = {first, last} end
  if top - actor.last > GAP then skips[#skips + 1] = {math.max(actor.last, seen) + GAP, top} end
  for low, high in string.gmatch(actor.gaps or '', '(%d+)-(%d+)') do
    skips[#skips + 1] = {tonumber(low), tonumber(high)}
  end
  table.sort(skips, function(a, b) return a[1] < b[1] end)
  for _, skip in ipairs(skips) do
    local stop = math.min(skip[1] - 1, top)
    if stop > seen then
      seen = read_range(actor, seen + 1, stop, entries)
      if seen < stop then break end
    end
    seen = math.max(seen, skip[2])
  end
  return {seen, top, entries, #skips > (first and 2 or 1) and 1 or 0}
end
later.scan = scan

-- The snapshot, the number it was taken at, and what follows it. The snapshot is empty if it is in
-- the history store, and the last item is for looking there, or -1 if it cannot have moved.
local function load(actor)
  local base = actor.base or 0
  local snapshot = base > 0 and call('GET', P .. KEY_SNAPSHOT .. actor.address) or ''
  local page = scan(actor, base)
  batch.budget = batch.budget - #snapshot
  return {actor.inc, base, snapshot, page, base <= (actor.cold or 0) and batch.stored or -1}
end

-- The reply about an actor that has no record. That of a finished task moves with its run.
local function no_actor(address)
  return batch.stored and is_task(address) and later.cold_reply(string.sub(address, 2)) or {}
end

function reads.load(at, stop)
  local address = unpack(ARGV, at, stop)
  local actor = get_actor(address)
  if not actor then return no_actor(address) end
  if actor.deleting then return {} end
  return batch.budget > 0 and load(actor) or RETRY_READ
end

function reads.scan(at, stop)
  local address, incarnation, after = unpack(ARGV, at, stop)
  local actor = get_actor(address)
  if not actor then return no_actor(address) end
  if actor.deleting or actor.inc ~= incarnation then return {} end
  return scan(actor, tonumber(after))
end

function writes.read(at, stop)
  local address, _, _, follow = unpack(ARGV, at, stop)
  local actor = follow == '1' and get_actor(address)
  if actor and not actor.followed then
    set(actor, 'followed', '1')
    if actor.fence then notify_owner(actor, {'followed', address}) end
  end
  return ''
end

-- Every entry after one number, up to another (0 for the end).
function reads.read(at, stop)
  local address, after, through = unpack(ARGV, at, stop)
  local actor = get_actor(address)
  if not actor then return no_actor(address) end
  if actor.deleting then return {} end
  after, through = tonumber(after), tonumber(through)
  local entries, trimmed = {}, actor.floor or 0
  local high = through > 0 and math.min(through, actor.top) or actor.top
  after = math.max(after, trimmed)
  if after < math.min(actor.cold or 0, high) then return {actor.inc, trimmed, cold_page(actor, after)} end
  return {actor.inc, trimmed, {read_range(actor, after + 1, high, entries), actor.top, entries}}
end

-- Stands in for Redis's cmsgpack, which fakeredis lacks. It has what perdure's scripts use:
-- strings, whole numbers, lists and maps. Keys are sorted, so that a test always stores the same.

local cmsgpack = {}

do
  local char, byte, floor = string.char, string.byte, math.floor

  local function big_endian(number, size)
    local bytes = {}
    for i = size, 1, -1 do bytes[i], number = number % 256, floor(number / 256) end
    return char(unpack(bytes))
  end

  local function header(size, short, most, long)
    return size <= most and char(short + size) or char(long) .. big_endian(size, 4)
  end

  local function write(value, into)
    if type(value) == 'string' then
      into[#into + 1] = header(#value, 0xa0, 31, 0xdb)
      into[#into + 1] = value
    elseif type(value) == 'number' then
      into[#into + 1] = value >= -32 and value < 128 and char(value % 256) or '\211' .. big_endian(value, 8)
    elseif value[1] or not next(value) then
      into[#into + 1] = header(#value, 0x90, 15, 0xdd)
      for i = 1, #value do write(value[i], into) end
    else
      local keys = {}
      for key in pairs(value) do keys[#keys + 1] = key end
      table.sort(keys)
      into[#into + 1] = header(#keys, 0x80, 15, 0xdf)
      for _, key in ipairs(keys) do
        write(key, into)
        write(value[key], into)
      end
    end
  end

  function cmsgpack.pack(...)
    local parts = {}
    for _, value in ipairs({...}) do write(value, parts) end
    return table.concat(parts)
  end

  -- By first byte: the kind, and how many bytes hold its size or value.
  local LONG = {
    [0xcc] = {'number', 1}, [0xcd] = {'number', 2}, [0xce] = {'number', 4}, [0xcf] = {'number', 8},
    [0xd3] = {'number', 8}, [0xd9] = {'string', 1}, [0xda] = {'string', 2}, [0xdb] = {'string', 4},
    [0xdc] = {'list', 2}, [0xdd] = {'list', 4}, [0xde] = {'map', 2}, [0xdf] = {'map', 4},
  }

  local function read(text, at)
    local first, kind, size = byte(text, at), nil, 0
    at = at + 1
    if first < 0x80 or first >= 0xe0 then return first < 0x80 and first or first - 256, at end
    if first < 0xc0 then
      kind, size = first >= 0xa0 and 'string' or first >= 0x90 and 'list' or 'map', first % (first >= 0xa0 and 32 or 16)
    else
      kind = LONG[first][1]
      for _ = 1, LONG[first][2] do size, at = size * 256 + byte(text, at), at + 1 end
    end
    if kind == 'number' then return size, at end
    if kind == 'string' then return string.sub(text, at, at + size - 1), at + size end
    local items = {}
    for i = 1, size do
      local key = i
      if kind == 'map' then key, at = read(text, at) end
      items[key], at = read(text, at)
    end
    return items, at
  end

  function cmsgpack.unpack(text) return (read(text, 1)) end
end

-- A run's tags. Its record has a line `name=value` for each, and each such line has an index.

local TAG_LINE = '(([^=\n]+)=[^\n]*)' -- finds a line and its name

function later.index_tags(run)
  local created = format('%d', run.created)
  for line in string.gmatch(run.tags, TAG_LINE) do call('ZADD', P .. KEY_TAG_INDEX .. line, created, run.id) end
end

function later.unindex_tags(run)
  for line in string.gmatch(run.tags, TAG_LINE) do call('ZREM', P .. KEY_TAG_INDEX .. line, run.id) end
end

-- A run that has started over keeps the tags of its earlier attempts, unless it sets them anew.
function effects.tag(_, _, run_id, tags)
  local run, lines, given = get_run(run_id), {tags}, {}
  if run.inner then return end
  for _, name in string.gmatch(tags, TAG_LINE) do given[name] = true end
  for line, name in string.gmatch(run.tags or '', TAG_LINE) do
    if not given[name] then lines[#lines + 1] = line end
  end
  if run.tags then later.unindex_tags(run) end
  set(run, 'tags', table.concat(lines, '\n'))
  later.index_tags(run)
end

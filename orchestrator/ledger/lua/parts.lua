-- A worker's claim to a rollout covers a part of it: some of its samples, or all. Each unfinished sample is in one part
-- or else unplaced, and the ticket is queued while any is unplaced. All parts append to the one log. The last part to
-- finish becomes the claim to the whole task, and its worker ends the task.

local parts = {}

-- Returns a rollout's parts by claim id, each with its `holder`, `samples` and `number`. One that `is_blank` began
-- with no token saved for its samples, so its worker need not read the log.
function parts.of(id)
  return cjson.decode(field(id, 'parts') or '{}')
end

function parts.store(id, all)
  local key = ticket_key(id)
  if next(all) then call('HSET', key, 'parts', cjson.encode(all)) else call('HDEL', key, 'parts') end
end

function parts.add(id, claim, holder, samples, is_blank)
  local all, number = parts.of(id), call('HINCRBY', ticket_key(id), 'parts_made', 1) - 1
  all[claim] = { holder = holder, samples = samples, number = number, is_blank = is_blank }
  parts.store(id, all)
  call('HSET', ticket_key(id), 'next:' .. claim, call('LLEN', log_key(id)))
  call('SADD', held_key(holder), id)
end

-- Ends a part, if the claim has one, and returns it. The caller says what becomes of its samples.
function parts.remove(id, claim)
  local all = parts.of(id)
  local part, holds_another = all[claim], false
  if not part then return nil end
  all[claim] = nil
  parts.store(id, all)
  call('HDEL', ticket_key(id), 'next:' .. claim)
  for _, other in pairs(all) do holds_another = holds_another or other.holder == part.holder end
  if not holds_another then call('SREM', held_key(part.holder), id) end
  return part
end

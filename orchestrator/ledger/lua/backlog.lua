-- The backlog holds ended rollouts until the archive has them. A rollout that finds no room is counted as missed.

local MAX_BACKLOG, MAX_BACKLOG_BYTES = 50000, 2 ^ 28
local MAX_MISSED_IDS = 10000
local ENTRY_OVERHEAD = 512 -- about the bytes that an entry takes besides its message, its prompt and its log
local TRIM_STEP = 256 -- the most entries that one call gives up; it is more than the archiver takes at once

-- Returns whether a rollout's ticket or its place in the backlog keeps its log from expiring.
local function is_log_held(id)
  return call('EXISTS', ticket_key(id)) == 1 or call('HEXISTS', ended_key(id), 'message') == 1
end

-- A log that is no longer held lasts as long as its caller or its episode may read it.
local function retire_log(id, is_read)
  if is_log_held(id) then return end
  local ttl = math.max(is_read and call('PTTL', record_key(id)) or 0, call('PTTL', kept_key(id)))
  if ttl > 0 then return call('PEXPIRE', log_key(id), ttl) end
  call(is_full and 'DEL' or 'UNLINK', log_key(id)) -- A full Redis needs the memory before its next command.
end

local function backlog_bytes()
  return tonumber(call('GET', BACKLOG_BYTES)) or 0
end

-- Returns the bytes that Redis would have left under its maxmemory if there were no backlog.
local function spare_memory()
  local info = call('INFO', 'memory')
  local function figure(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  if figure('maxmemory') == 0 then return math.huge end
  return figure('maxmemory') - figure('used_memory') + figure('mem_not_counted_for_evict') + backlog_bytes()
end

-- Returns the bytes that the backlog may take now, and the cause of a miss beyond them.
local function backlog_room()
  local share = spare_memory() / 4
  if share < MAX_BACKLOG_BYTES then return share, 'redis_memory' end
  return MAX_BACKLOG_BYTES, 'backlog_full'
end

local function count_miss(cause, id, alias)
  call('HINCRBY', MISSED, cause, 1)
  call('LPUSH', MISSED_IDS, id)
  if alias then call('LPUSH', MISSED_IDS, alias) end
  call('LTRIM', MISSED_IDS, 0, MAX_MISSED_IDS - 1)
end

-- Takes a rollout out of the backlog, as missed if there is a cause. The search begins at the oldest if `direction` is
-- 1, and at the newest if it is -1.
local function leave_backlog(id, direction, cause)
  local entry = call('HMGET', ended_key(id), 'size', 'stream', 'alias', 'given_up')
  if not entry[1] then return end
  call('DEL', ended_key(id))
  call('LREM', BACKLOG, direction, id)
  call('DECRBY', BACKLOG_BYTES, entry[1])
  retire_log(id, entry[2])
  if cause then count_miss(entry[4] or cause, id, entry[3]) end
end

-- Frees a rollout's memory. One that the archiver has taken may be on the disk already, so its entry stays, empty,
-- until the archiver says whether it was missed.
local function give_up(id, cause)
  local entry = call('HMGET', ended_key(id), 'taken', 'size', 'stream')
  if not entry[1] then return leave_backlog(id, -1, cause) end
  call('HDEL', ended_key(id), 'message', 'prompt', 'failure')
  call('HSET', ended_key(id), 'size', 0, 'given_up', cause)
  call('DECRBY', BACKLOG_BYTES, entry[2])
  retire_log(id, entry[3])
end

-- Gives up the newest entries while the backlog is larger than its room, which shrinks as Redis fills.
local function trim_backlog()
  if backlog_bytes() == 0 then return end
  local room, cause = backlog_room()
  local ids = backlog_bytes() > room and call('LRANGE', BACKLOG, -TRIM_STEP, -1) or {}
  for i = #ids, 1, -1 do
    if backlog_bytes() <= math.max(room, 0) then break end
    give_up(ids[i], cause)
  end
end

-- Removes what an archive that has been turned off left in Redis, except for the counts of its misses.
local function clear_backlog()
  for _, id in ipairs(call('LRANGE', BACKLOG, 0, TRIM_STEP - 1)) do leave_backlog(id, 1, 'turned_off') end
  call('DEL', MISSED_IDS, ARCHIVE, POLICY_HEALTH)
end

local ENTRY_FIELDS = { 'message', 'prompt', 'policy', 'alias', 'stream', 'closed', 'arithmetic', 'logprobs_mode',
  'accepted' }

local function enter_backlog(id)
  if limit('archive_bytes') == 0 or field(id, 'unarchived') then return end
  local ticket, failure = call('HMGET', ticket_key(id), unpack(ENTRY_FIELDS)), false
  if status_of(id) ~= 'SUCCESS' then failure = call('GETRANGE', record_key(id), 0, SMALL_RECORD) end
  local size = ENTRY_OVERHEAD + #ticket[1] + #(ticket[2] or '') + #(failure or '')
    + (call('MEMORY', 'USAGE', log_key(id), 'SAMPLES', 0) or 0)
  local room, cause = backlog_room()
  if size > MAX_BACKLOG_BYTES then return count_miss('too_large', id, ticket[4]) end
  if backlog_bytes() + size > room then return count_miss(cause, id, ticket[4]) end
  if call('LLEN', BACKLOG) >= MAX_BACKLOG then return count_miss('backlog_full', id, ticket[4]) end
  leave_backlog(id, 1, 'lost') -- A stock Celery app may have used this id before.
  local entry = { 'size', size, 'ended', now(), 'failure', failure or '' }
  for i, name in ipairs(ENTRY_FIELDS) do
    if ticket[i] then
      table.insert(entry, name)
      table.insert(entry, ticket[i])
    end
  end
  call('HSET', ended_key(id), unpack(entry))
  call('RPUSH', BACKLOG, id)
  call('INCRBY', BACKLOG_BYTES, size)
end

-- Notes that a task's record is terminal. A rollout enters the backlog here, and so only once.
local function mark_ended(id)
  local ticket = call('HMGET', ticket_key(id), 'name', 'closed')
  if ticket[1] == GENERATE and ticket[2] ~= 'ended' then enter_backlog(id) end
  mark_closed(id, 'ended')
end

-- Answers the backlog's length, and for some of its oldest rollouts: the id, the entry, a page of the log, and whether
-- more pages follow.
function commands.read_backlog(request)
  local rows = {}
  for i, id in ipairs(call('LRANGE', BACKLOG, 0, request.count - 1)) do
    local entry = call('HGETALL', ended_key(id))
    call('HSETNX', ended_key(id), 'taken', 1)
    for _, part in ipairs(entry) do spend(#part) end
    rows[i] = { id, entry, page(log_key(id), 0, request.size) }
    if is_spent() then break end
  end
  return { call('LLEN', BACKLOG), rows }
end

-- Each outcome is a rollout's id and, if the archive could not take it, the cause.
function commands.acknowledge(request)
  for _, outcome in ipairs(request.outcomes) do leave_backlog(outcome[1], 1, outcome[2]) end
end

local function is_unfinished(id)
  local ticket = call('HMGET', ticket_key(id), 'name', 'closed')
  return ticket[1] == GENERATE and ticket[2] ~= 'ended'
end

-- Answers whether a rollout with this id or alias, or a turn of the episode with this id, has yet to end.
function commands.is_unfinished(request)
  local id = request.id
  for _, turn in ipairs(call('ZRANGE', turns_key(id), 0, -1)) do
    if is_unfinished(turn) then return true end
  end
  return is_unfinished(id) or call('EXISTS', alias_key(id)) == 1
end

-- Answers whether Redis still knows of a rollout or an episode with this id.
function commands.remembers(request)
  local id = request.id
  local has_record = call('EXISTS', record_key(id)) == 1 and call('EXISTS', operation_key(id)) == 0
  return has_record or call('EXISTS', episode_key(id)) == 1 or call('LPOS', MISSED_IDS, id) ~= false
end

local function backlog_status()
  local oldest = call('LINDEX', BACKLOG, 0)
  local lag = oldest and now() - call('HGET', ended_key(oldest), 'ended') or 0
  return { call('GET', ARCHIVE), call('LLEN', BACKLOG), backlog_bytes(), lag, call('HGETALL', MISSED) }
end

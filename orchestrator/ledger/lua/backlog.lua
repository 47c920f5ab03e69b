-- The backlog holds ended rollouts and episodes until the archive has them. It has no bound but Redis's own, which
-- holds up new work until the archiver has caught up. Only while the archive is stuck does it give way, and count what
-- it misses. Scores wait here too, and never give way.

local STUCK_AFTER = 60000 -- the ms for which a leader must have archived nothing of a backlog
local MAX_STUCK_BYTES = 2 ^ 30 -- the bound of a stuck backlog in a Redis without a maxmemory
local MAX_MISSED_IDS = 10000
local ENTRY_OVERHEAD = 512 -- about the bytes that an entry takes besides its message, its prompt and its log
local TRIM_STEP = 256 -- the most entries that one call gives up; it is more than the archiver takes at once
local ENDED_EPISODE_TTL = 60
local EPISODE_ENTRY = '\6episode:' -- With the episode's id, this names its entry.

local function episode_of(name)
  return string.match(name, '^' .. EPISODE_ENTRY .. '(.*)')
end

local function episode_keys(id)
  return { episode_key(id), episode_log_key(id), turns_key(id) }
end

local function entry_log_key(name)
  return episode_of(name) and episode_log_key(episode_of(name)) or log_key(name)
end

-- Returns whether a rollout's ticket or its place in the backlog keeps its log from expiring.
local function is_log_held(id)
  return call('EXISTS', ticket_key(id)) == 1 or call('HEXISTS', ended_key(id), 'message') == 1
end

-- A log that is no longer held lasts as long as its caller or its episode may read it. An ended episode goes with its
-- log, so it can be read for as long as it waits for the archive.
local function retire_log(id, is_read)
  if is_log_held(id) then return end
  local ttl = math.max(is_read and call('PTTL', record_key(id)) or 0, call('PTTL', kept_key(id)))
  for _, key in ipairs(episode_of(id) and episode_keys(episode_of(id)) or { log_key(id) }) do
    -- A full Redis needs the memory before its next command.
    if ttl > 0 then call('PEXPIRE', key, ttl) else call(is_full and 'DEL' or 'UNLINK', key) end
  end
end

local function backlog_bytes()
  return tonumber(call('GET', BACKLOG_BYTES)) or 0
end

-- A new leader gets a new chance to catch up, and so does one whose Redis has been away.
local function archiver_term()
  local term = call('MGET', LEADER, SERVER)
  return term[1] and term[1] .. (term[2] or '')
end

local function is_stuck()
  local wait = call('HMGET', 'regatta:backlog_wait', 'term', 'since')
  return wait[1] and wait[1] == archiver_term() and now() - wait[2] >= STUCK_AFTER
end

-- Returns the bytes that Redis would have left under its maxmemory if a stuck backlog gave way.
local function spare_memory()
  local info = call('INFO', 'memory')
  local function figure(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  if figure('maxmemory') == 0 then return math.huge end
  local spare = figure('maxmemory') - figure('used_memory') + figure('mem_not_counted_for_evict')
  return is_stuck() and spare + backlog_bytes() or math.min(spare, 0)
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
  local entry = call('HMGET', ended_key(id), 'size', 'stream', 'alias', 'given_up', 'id')
  if not entry[1] then return end
  call('DEL', ended_key(id))
  call('LREM', BACKLOG, direction, id)
  call('DECRBY', BACKLOG_BYTES, entry[1])
  retire_log(id, entry[2])
  if cause then count_miss(entry[4] or cause, entry[5] or id, entry[3]) end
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

-- Notes since when this leader has archived nothing. A stuck backlog gives up its newest entries while it takes more
-- than a quarter of the spare memory.
local function trim_backlog()
  local leader = backlog_bytes() > 0 and archiver_term()
  if leader and leader ~= call('HGET', 'regatta:backlog_wait', 'term') then
    call('HSET', 'regatta:backlog_wait', 'term', leader, 'since', now())
  end
  if not leader or not is_stuck() then return end
  local room = math.max(spare_memory() / 4, 0)
  local ids = backlog_bytes() > room and call('LRANGE', BACKLOG, -TRIM_STEP, -1) or {}
  for i = #ids, 1, -1 do
    if backlog_bytes() <= room then break end
    give_up(ids[i], 'redis_memory')
  end
end

-- Removes what an archive that has been turned off left in Redis, except for the counts of its misses.
local function clear_backlog()
  for _, id in ipairs(call('LRANGE', BACKLOG, 0, TRIM_STEP - 1)) do leave_backlog(id, 1, 'turned_off') end
  call('DEL', MISSED_IDS, ARCHIVE, POLICY_HEALTH, 'regatta:backlog_wait')
end

-- `entry` is a list of its other fields' names and values.
local function add_to_backlog(name, alias, size, entry)
  if is_stuck() and backlog_bytes() > 0 then
    local room, cause = spare_memory() / 4, 'redis_memory'
    if room == math.huge then room, cause = MAX_STUCK_BYTES, 'backlog_full' end
    if backlog_bytes() + size > room then return count_miss(cause, name, alias) end
  end
  leave_backlog(name, 1, 'lost') -- A continued rollout sets no earlier one with its id aside.
  call('HSET', ended_key(name), 'size', size, 'ended', now(), unpack(entry))
  call('RPUSH', BACKLOG, name)
  call('INCRBY', BACKLOG_BYTES, size)
end

local ENTRY_FIELDS = { 'message', 'prompt', 'policy', 'alias', 'stream', 'closed', 'arithmetic', 'accepted' }

local function enter_backlog(id)
  if limit('archive_bytes') == 0 or field(id, 'unarchived') then return end
  local ticket, failure = call('HMGET', ticket_key(id), unpack(ENTRY_FIELDS)), false
  if status_of(id) ~= 'SUCCESS' then failure = call('GETRANGE', record_key(id), 0, SMALL_RECORD) end
  local size = ENTRY_OVERHEAD + #ticket[1] + #(ticket[2] or '') + #(failure or '')
    + (call('MEMORY', 'USAGE', log_key(id), 'SAMPLES', 0) or 0)
  local entry = { 'failure', failure or '' }
  for i, name in ipairs(ENTRY_FIELDS) do
    if ticket[i] then
      table.insert(entry, name)
      table.insert(entry, ticket[i])
    end
  end
  add_to_backlog(id, ticket[4], size, entry)
end

-- Hands over an episode that has ended and has all its turns' tokens. Its entry's `message` is its settings.
local function retire_episode(id)
  if call('ZREM', EPISODES, id) == 0 then return end
  local name, episode = EPISODE_ENTRY .. id, call('HMGET', episode_key(id), 'settings', 'bytes', 'expired')
  call('SET', kept_key(name), '', 'EX', ENDED_EPISODE_TTL)
  for _, key in ipairs(episode_keys(id)) do call('PERSIST', key) end
  if limit('archive_bytes') > 0 then
    local entries = call('LLEN', episode_log_key(id))
    local entry = { 'message', episode[1], 'alias', id, 'entries', entries, 'expired', episode[3] or '' }
    add_to_backlog(name, id, ENTRY_OVERHEAD + episode[2], entry)
  end
  retire_log(name)
end

-- Answers some of the episodes whose time is up. They take no more turns, and the caller must end them.
function commands.overdue_episodes(request)
  local ids = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', EPISODES, '-inf', now(), 'LIMIT', 0, request.count)) do
    if call('EXISTS', episode_key(id)) == 0 then
      call('ZREM', EPISODES, id)
    else
      if call('HSETNX', episode_key(id), 'ended', 1) == 1 then call('HSET', episode_key(id), 'expired', 1) end
      ids[#ids + 1] = id
    end
  end
  return ids
end

-- Notes that a task's record is terminal. A rollout enters the backlog here, and so only once.
local function mark_ended(id)
  if unended_task(id) == GENERATE then enter_backlog(id) end
  mark_closed(id, 'ended')
end

-- Answers the backlog's length, and for some of its oldest rollouts: the id, the entry, a page of the log, and whether
-- more pages follow. The archiver knows a rollout only by its id. So no id comes twice, and a log that has been set
-- aside comes whole.
function commands.read_backlog(request)
  local rows, seen = {}, {}
  for i, name in ipairs(call('LRANGE', BACKLOG, 0, request.count - 1)) do
    local id = call('HGET', ended_key(name), 'id') or name
    if seen[id] then break end
    local entry = call('HGETALL', ended_key(name))
    call('HSETNX', ended_key(name), 'taken', 1)
    for _, part in ipairs(entry) do spend(#part) end
    rows[i], seen[id] = { id, entry, page(entry_log_key(name), 0, id == name and request.size or math.huge) }, true
    if is_spent() then break end
  end
  if #rows == 0 then call('DEL', 'regatta:backlog_wait') end
  return { call('LLEN', BACKLOG), rows }
end

function commands.read_entry_log(request)
  local entries, more = page(entry_log_key(request.id), request.start, request.size)
  return { entries, more }
end

-- Returns the name of the entry that the archiver took for this id. Any other is a later rollout with the same id.
local function taken_as(id)
  if call('HEXISTS', ended_key(id), 'taken') == 1 then return id end
  for _, name in ipairs(call('LRANGE', BACKLOG, 0, TRIM_STEP - 1)) do
    local is_set_aside = string.sub(name, 1, #id + 2) == id .. '\6\22'
    if is_set_aside and call('HEXISTS', ended_key(name), 'taken') == 1 then return name end
  end
end

-- Each outcome is a rollout's id and, if the archive could not take it, the cause.
function commands.acknowledge(request)
  call('DEL', 'regatta:backlog_wait')
  for _, outcome in ipairs(request.outcomes) do
    local name = taken_as(outcome[1])
    if name then leave_backlog(name, 1, outcome[2]) end
  end
end

-- Returns whether a rollout with this id or alias, or a turn of the episode with this id, has yet to end.
local function is_awaited(id)
  local turns = call('ZRANGE', turns_key(id), 0, -1)
  spend((1 + #turns) * SCAN_COST * 8)
  for _, turn in ipairs(turns) do
    if unended_task(turn) == GENERATE then return true end
  end
  return unended_task(id) == GENERATE or call('EXISTS', alias_key(id)) == 1
end

-- Keeps a claimed task's scores until the archiver has settled them. If it has, this answers the task's record.
function commands.keep_scores(task)
  local ticket = call('HMGET', ticket_key(task.id), 'claim', 'effect', 'order', 'message', 'closed')
  if ticket[5] == 'revoked' then return call('GET', record_key(task.id)) end
  if ticket[1] ~= task.claim or ticket[2] then return ticket[2] end
  -- A turn's stage is 2 once it has been answered. An ended episode's list lasts longer than its turns.
  local unanswered = call('GET', 'regatta:unanswered:' .. task.target)
    or cjson.encode(call('ZRANGEBYSCORE', turns_key(task.target), 0, 1))
  if call('ZADD', 'regatta:waiting_scores', 'NX', ticket[3], task.id) == 1 then
    call('HSET', 'regatta:scores:' .. task.id, 'target', task.target, 'message', ticket[4], 'unanswered', unanswered)
    local settings = call('HGET', episode_key(task.target), 'settings')
    local group = settings and cjson.decode(settings).group
    if type(group) == 'string' then call('HSET', 'regatta:scores:' .. task.id, 'group', group) end
  end
  return false
end

-- Answers how many calls wait, and for some of them: the task's id and order, the id that it scores, its message
-- unless that rollout has yet to end, and the episode's unanswered turns and group.
function commands.read_scores(request)
  local rows, last = {}, request.start + request.count - 1
  local calls = call('ZRANGE', 'regatta:waiting_scores', request.start, last, 'WITHSCORES')
  for i = 1, #calls, 2 do
    local kept = call('HMGET', 'regatta:scores:' .. calls[i], 'target', 'message', 'unanswered', 'group')
    rows[#rows + 1] = { calls[i], calls[i + 1], kept[1], not is_awaited(kept[1]) and kept[2], kept[3], kept[4] }
    spend(#kept[2])
    if is_spent() then break end
  end
  return { call('ZCARD', 'regatta:waiting_scores'), rows }
end

function commands.settle_scores(request)
  for _, ending in ipairs(request.endings) do
    local id = ending[1]
    call('ZREM', 'regatta:waiting_scores', id)
    call('DEL', 'regatta:scores:' .. id)
    if field(id, 'name') then call('HSET', ticket_key(id), 'effect', ending[2]) end
  end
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

-- Whether this Redis can hold a fleet. That is checked before every command, because Redis does not undo a script that
-- it stops half-way. script.py derives the names that are needed from these files.

-- Returns whether the ACL allows a command. One that has been renamed makes the check raise, and counts as forbidden.
local function may(...)
  local is_known, is_allowed = pcall(redis.acl_check_cmd, ...)
  return is_known and is_allowed
end

local function add_refused_names(command, names, kind, refused)
  if may(command, unpack(names)) then return end
  for _, name in ipairs(names) do
    if not may(command, name) then table.insert(refused, command .. ' of the ' .. kind .. ' ' .. cjson.encode(name)) end
  end
end

-- Returns a message that names what the ACL forbids, if anything. With a `database`, it also checks the commands that
-- run outside the script, and Celery's channels, which are named after the database.
local function lack_of_rights(database)
  if not database and select(2, pcall(has_script_rights, redis.acl_check_cmd)) == true then return end
  local refused, examples, keys, channels = {}, needed_rights()
  add_refused_names('DEL', keys, 'key', refused)
  add_refused_names('EXISTS', keys, 'key', refused)
  add_refused_names('SUBSCRIBE', channels, 'channel', refused)
  for _, words in ipairs(refused[1] and {} or examples) do
    if not may(unpack(words)) then refused[#refused + 1] = words[1] end
  end
  if database then
    local prefix = '/' .. database .. '.celery'
    add_refused_names('PSUBSCRIBE', { prefix .. '.pidbox', prefix .. 'ev/*' }, 'pattern', refused)
  end
  return refused[1] and 'it forbids ' .. table.concat(refused, ', ', 1, math.min(#refused, 4))
    .. "; allow that in the user's ACL (~* &* for keys and channels), and rename no command that Regatta needs"
end

local function figure_in(info, name)
  local _, last = string.find(info, name, 1, true)
  return last and string.match(info, '^[^\r]*', last + 1)
end

-- Returns whether this database must hold a count of evictions, so that a missing count was itself evicted. Formats
-- before 5 and a new database have none. If the format was evicted too, a coordinator's other keys show that it ran.
local function is_count_expected()
  local format = tonumber(call('HGET', CONFIG, 'format'))
  if format then return format >= 5 end
  return call('EXISTS', STATE, TERM, SERVER) > 0
end

-- Redis counts its evictions only since it started, so the count that was last seen is kept with the data. The deletion
-- lets a full Redis take the two writes.
local function note_evictions(info)
  local evicted = tonumber(figure_in(info, '\nevicted_keys:')) or 0
  local seen = tonumber(call('GET', EVICTED))
  if evicted == (seen or 0) then return end
  redis.pcall('DEL', PROBE)
  if evicted > (seen or is_count_expected() and 0 or evicted) then redis.pcall('SET', DAMAGED, 0) end
  redis.pcall('SET', EVICTED, evicted)
end

-- Returns why no command can run, if that is so.
local function unfitness(command, database)
  local lack = lack_of_rights(database)
  if lack then return lack end
  local info = call('INFO', 'memory', 'stats')
  note_evictions(info)
  local policy = figure_in(info, '\nmaxmemory_policy:')
  if policy and policy ~= 'noeviction' then
    return 'it evicts keys (maxmemory-policy ' .. policy .. '), which loses tasks; set maxmemory-policy to noeviction'
  end
  if command ~= 'check' and command ~= 'repair' and call('EXISTS', DAMAGED) == 1 then
    return 'it has evicted keys, and no coordinator has cleared away what is incomplete yet'
  end
end

-- Answers Redis's reason for refusing writes, unless it is only full.
function commands.check()
  return not is_full and write_refusal
end

local function is_whole_episode(id)
  local episode = call('HMGET', episode_key(id), 'settings', 'bytes')
  local parts = episode[1] and tonumber(episode[2]) > #episode[1] and 2 or 0
  return episode[1] and call('EXISTS', episode_log_key(id), turns_key(id)) == parts
end

-- Stores `failure` as a task's record. That JSON ends with an empty task id, which is filled in here.
local function fail_unfinished(id, failure)
  if is_terminal(id) then return end
  local record = string.sub(failure, 1, -4) .. cjson.encode(id) .. '}'
  call('SET', record_key(id), record, 'EX', limit('result_ttl'))
  call('PUBLISH', record_key(id), record)
end

-- A repair keeps these keys, since none of them depends on another.
local KEPT_KEYS = { [EVICTED] = true, [DAMAGED] = true, [MISSED] = true, [MISSED_IDS] = true, [METRICS] = true,
  [HISTORY] = true, [EPISODES] = true }

local function repair_key(key, failure)
  local kind, id = string.match(key, '^regatta:([%l_]+):(.*)$')
  local task = string.match(key, '^celery%-task%-meta%-(.*)$')
  if task then
    local start = call('GETRANGE', key, 0, 18) -- The records of the user's own tasks have a space after the colon.
    if start == '{"status":"PENDING"' or start == '{"status":"STARTED"' then fail_unfinished(task, failure) end
  elseif kind == 'log' then
    if call('TTL', key) < 0 then call('EXPIRE', key, limit('result_ttl')) end
  elseif kind == 'episode' or kind == 'episode_log' or kind == 'turns' then
    if not is_whole_episode(id) then return call('DEL', unpack(episode_keys(id))) end
    if call('TTL', episode_key(id)) < 0 then -- The archive lacks it, so the coordinator must come across it again.
      local life = call('HEXISTS', episode_key(id), 'ended') == 1 and 0 or limit('episode_ttl')
      call('ZADD', EPISODES, 'NX', now() + life * 1000, id)
    end
  elseif kind ~= 'operation' and kind ~= 'kept' and not KEPT_KEYS[key] then
    if kind == 'ticket' then fail_unfinished(id, failure) end
    if kind == 'ended' and not (episode_of(id) and is_whole_episode(episode_of(id))) then count_miss('lost', id) end
    if string.find(key, '^regatta:') or string.find(key, '\6\22accepted', 1, true) then call('UNLINK', key) end
  end
end

-- After an eviction, any index may lack any entry. So results and whole episodes stay, unfinished tasks fail, and the
-- rest goes, as if Redis had come back empty. Answers whether there was anything to do.
function commands.repair(_, failure)
  local cursor = call('GET', DAMAGED)
  if not cursor then return false end
  local found = call('SCAN', cursor, 'COUNT', 200)
  for _, key in ipairs(found[2]) do repair_key(key, failure) end
  if found[1] == '0' then call('DEL', DAMAGED) else call('SET', DAMAGED, found[1]) end
  return true
end

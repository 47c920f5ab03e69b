-- Which weights draw a rollout, and whether its policy is paused.
-- LANES is written together with the fleet state. The words of a field's name are joined by newlines:
--   policy, <name>                     the policy's id
--   pin, <policy id>, <run>, <label>   the pin's id. The run is empty in the field that the label alone names
--   line, <id>                         present while that lane is loaded, even if its policy or pin has been dropped.
--                                      It is 'held' for an implicit pin whose policy has moved on
--   admits, <policy id>                'continued' or 'none', while that policy is paused
-- The default policy's id is empty.

local UNKNOWN_POLICY = '?' -- the `policy` of a ticket that names weights which the fleet did not serve when it came
local PARKED_QUEUE = 'parked:' -- followed by a policy's or a lane's id. Such a queue has only its zset, and no messages

local function lookup(...)
  return call('HGET', LANES, table.concat({ ... }, '\n'))
end

-- Between its rollouts, an episode or a call of `score` keeps a lane in use by holding it for `ttl` seconds.
local function hold(lane, holder, ttl)
  local key = holds_key(lane)
  if ttl > 0 then call('ZADD', key, now() + ttl * 1000, holder) else call('ZREM', key, holder) end
  local last_expiry = call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
  if last_expiry then call('EXPIRE', key, math.ceil((last_expiry - now()) / 1000)) end
end

local function is_in_use(lane)
  return call('HEXISTS', OPEN_BY_LANE, lane) == 1 or call('EXISTS', holds_key(lane)) == 1
end

-- Returns the ids of a rollout's policy and of its lane, or else nil and the reason why it has none.
local function resolve(task)
  local policy = ''
  if task.policy and task.policy ~= call('HGET', CONFIG, 'name') then policy = lookup('policy', task.policy) end
  if not policy then return nil, 'no policy' end
  local lane = policy
  if task.version then lane = lookup('pin', policy, task.run, task.version) end
  -- A held version cannot come back into use, so the coordinator may unload it as soon as it finds it idle.
  if not lane or task.version and lookup('line', lane) == 'held' and not is_in_use(lane) then
    return nil, 'not pinned'
  end
  return policy, lane
end

-- Begins, renews or ends a hold. Answers false if the lane is no longer to be had.
function commands.hold(request)
  local lane = request.lane
  local kind = lookup('line', lane)
  if request.ttl > 0 and (not kind or kind == 'held' and not is_in_use(lane)) then return false end
  hold(lane, request.holder, request.ttl)
  return true
end

function commands.lanes_in_use(request)
  local found = {}
  for _, lane in ipairs(request.lanes) do
    if is_in_use(lane) then found[#found + 1] = lane end
  end
  return found
end

-- Ties a rollout's ticket to its lane, which then stays loaded until the ticket is closed. Returns why it could not.
local function bind(task)
  local key, policy, lane = ticket_key(task.id), resolve(task)
  if policy == '' then call('HDEL', key, 'policy') else call('HSET', key, 'policy', policy or UNKNOWN_POLICY) end
  if not policy then return lane end
  if lane ~= '' then
    call('HSET', key, 'line', lane)
    call('HINCRBY', OPEN_BY_LANE, lane, 1)
  end
end

local function unbind(id)
  local lane = call('HGET', ticket_key(id), 'line')
  if lane and call('HINCRBY', OPEN_BY_LANE, lane, -1) <= 0 then call('HDEL', OPEN_BY_LANE, lane) end
end

local function policy_of(id)
  return call('HGET', ticket_key(id), 'policy') or ''
end

-- Returns why a worker cannot be given this rollout, if that is so. Its lane can be gone only if Redis has come back
-- with older data than the version store has.
local function lacks_weights(task)
  if policy_of(task.id) == UNKNOWN_POLICY then return bind(task) end
  local lane = call('HGET', ticket_key(task.id), 'line')
  return lane and not lookup('line', lane) and (task.version and 'not pinned' or 'no policy')
end

local function policy_admits(policy, queue)
  local admits = lookup('admits', policy)
  return not admits or admits == 'continued' and queue == CONTINUED
end

local function is_unloaded(lane)
  return lane and call('HEXISTS', UNLOADED, lane) == 1
end

-- Notes the held lanes that a worker lacks, given as JSON or nil. Returns whether that gives some lane to all workers.
local function note_unloaded(worker, lanes)
  local before, is_any_back = call('HGET', UNLOADED_BY, worker) or nil, false
  if before == lanes then return false end
  if lanes then call('HSET', UNLOADED_BY, worker, lanes) else call('HDEL', UNLOADED_BY, worker) end
  for _, lane in ipairs(cjson.decode(lanes or '{}')) do call('HINCRBY', UNLOADED, lane, 1) end
  for _, lane in ipairs(cjson.decode(before or '{}')) do
    if call('HINCRBY', UNLOADED, lane, -1) <= 0 then is_any_back = call('HDEL', UNLOADED, lane) == 1 end
  end
  return is_any_back
end

-- Returns the id of the paused policy or the unloaded lane that a rollout in this queue must wait for, if any.
local function awaited_by(id, queue)
  local policy, lane = policy_of(id), field(id, 'line')
  return not policy_admits(policy, queue) and policy or is_unloaded(lane) and lane
end

local function is_parking(queue)
  return string.sub(queue, 1, #PARKED_QUEUE) == PARKED_QUEUE
end

local function count_parked()
  local count = 0
  for _, awaited in ipairs(call('SMEMBERS', PARKED)) do
    count = count + call('ZCARD', queued_key(PARKED_QUEUE .. awaited))
  end
  return count
end

-- The life of a task: accept, claim, finish, release. A ticket is always in one queue or with one holder.

local MAX_QUEUED_OPERATIONS = 1000
local SUSPECT_STRIKES, FATAL_STRIKES = 2, 4
local MARK = '"regatta_accepted"' -- a header of every message that has a ticket

local function field(id, name)
  return call('HGET', ticket_key(id), name)
end

local function is_terminal(id)
  local status = string.match(call('GETRANGE', record_key(id), 0, 40), '"status":%s*"(%u+)"')
  return status == 'SUCCESS' or status == 'FAILURE' or status == 'REVOKED'
end

local function shorten(keys, ttl)
  for _, key in ipairs(keys) do
    if call('TTL', key) > ttl then call('EXPIRE', key, ttl) end
  end
end

local function open_ticket(task, message, pending)
  local id, rollout = task.id, task.name == GENERATE
  local timeout = task.timeout or limit('rollout_timeout')
  local ttl = math.ceil(timeout + (rollout and limit('result_ttl') or OPERATION_TTL))
  local order = call('INCR', ORDER)
  call('SET', record_key(id), pending, 'NX', 'EX', ttl)
  call('DEL', log_key(id))
  call('HSET', ticket_key(id), 'name', task.name, 'message', message, 'order', order, 'accepted', now())
  call('ZADD', DEADLINES, now() + math.ceil(timeout * 1000), id)
  if rollout then
    call('ZADD', OPEN, order, id)
    if task.stream then call('HSET', ticket_key(id), 'stream', 1) end
    if task.alias then
      call('HSET', ticket_key(id), 'alias', task.alias)
      call('SADD', alias_key(task.alias), id)
    end
  else
    call('HSET', operation_key(id), 'name', task.name, 'arguments', task.arguments, 'digest', task.digest,
      'accepted', now())
    call('EXPIRE', operation_key(id), ttl)
    local oldest = call('LPUSH', HISTORY, id) > HISTORY_LENGTH and call('RPOP', HISTORY)
    if oldest and is_terminal(oldest) then shorten({ record_key(oldest), operation_key(oldest) }, limit('result_ttl')) end
  end
end

-- Consumers pop from the right, so LPUSH joins the back of the queue and RPUSH its front.
local function enqueue(id, queue, push)
  local ticket = call('HMGET', ticket_key(id), 'order', 'message')
  call('HSET', ticket_key(id), 'queue', queue)
  call('ZADD', queued_key(queue), ticket[1], id)
  call(push, queue, ticket[2])
end

local function take_back(id)
  local ticket = call('HMGET', ticket_key(id), 'holder', 'claim', 'queue')
  local holder, claim, queue = ticket[1], ticket[2], ticket[3]
  if queue then
    call('ZREM', queued_key(queue), id)
    call('LREM', queue, -1, field(id, 'message'))
  elseif holder then
    call('SREM', held_key(holder), id)
    if call('ZSCORE', LEASES, holder) and call('RPUSH', lost_key(holder), claim) == 1 then
      call('PUBLISH', WAKE .. ':' .. holder, '')
    end
  end
  call('HDEL', ticket_key(id), 'holder', 'claim', 'queue')
end

local function seal(id, reason)
  local alias = field(id, 'alias')
  if alias then call('SREM', alias_key(alias), id) end
  call('HSET', ticket_key(id), 'closed', reason)
  call('ZREM', OPEN, id)
  call('ZREM', DEADLINES, id)
  call('SREM', BEGUN, id)
end

-- Ends a task from outside. It needs no help from the holder, whose later writes are refused.
local function close(id, reason)
  local ticket = call('HMGET', ticket_key(id), 'name', 'closed', 'effect')
  if not ticket[1] or ticket[2] or ticket[3] then return false end
  take_back(id)
  seal(id, reason)
  enqueue(id, ENDED, 'LPUSH')
  return true
end

local function requeue(id)
  take_back(id)
  local ticket = call('HMGET', ticket_key(id), 'name', 'closed')
  enqueue(id, ticket[2] and ENDED or ticket[1] == GENERATE and CONTINUED or CONTROL, 'RPUSH')
end

-- Latest first, so that pushing each to the front of a queue restores the order of acceptance.
local function held_by(holder)
  local ids, order = call('SMEMBERS', held_key(holder)), {}
  for _, id in ipairs(ids) do order[id] = tonumber(field(id, 'order')) end
  table.sort(ids, function(a, b) return order[a] > order[b] end)
  return ids
end

local function home_of(task)
  return task.name == GENERATE and ROLLOUTS or CONTROL
end

-- The record and the message are written together, the record first.
function commands.accept(task, message, pending)
  if call('EXISTS', record_key(task.id), ticket_key(task.id)) > 0 then
    local digest = call('HGET', operation_key(task.id), 'digest')
    return digest and digest ~= task.digest and 'different' or 'repeated'
  end
  local queue = home_of(task)
  if task.bounded and call('LLEN', queue) >= (queue == ROLLOUTS and limit('max_queued') or MAX_QUEUED_OPERATIONS) then
    return 'full'
  end
  open_ticket(task, message, pending)
  enqueue(task.id, queue, 'LPUSH')
  return 'accepted'
end

-- Messages in the rollout queue that a stock Celery app sent, so that they have no ticket yet.
function commands.strays()
  local found = {}
  for _, list in ipairs(lists_of(ROLLOUTS)) do
    for last = -1, -call('LLEN', list), -200 do
      local page = call('LRANGE', list, last - 199, last)
      for i = #page, 1, -1 do
        if not string.find(page[i], MARK, 1, true) then found[#found + 1] = { list, page[i] } end
      end
    end
  end
  return found
end

-- Accepts a stock app's message where it lies, unless a consumer has taken it meanwhile.
function commands.adopt(task, message, pending, original)
  if call('LREM', task.list, -1, original) == 0 then return false end
  if call('EXISTS', ticket_key(task.id)) == 1 or is_terminal(task.id) then return false end
  open_ticket(task, message, pending)
  if task.reason and task.name == GENERATE then return close(task.id, task.reason) end
  enqueue(task.id, home_of(task), 'LPUSH')
  return false
end

local function may_take(task, queue)
  if task.holder == COORDINATOR then return call('GET', LEADER) == task.term end
  local admits = call('HGET', STATE, 'admits')
  return call('ZSCORE', LEASES, task.holder) and (admits == 'all' or admits == 'continued' and queue == CONTINUED)
end

local function granted(task)
  local ticket = call('HMGET', ticket_key(task.id), 'order', 'closed', 'effect', 'strikes')
  local crowded = false
  if task.holder ~= COORDINATOR then
    local load = call('ZADD', LOADS, 'XX', 'INCR', task.sequences, task.holder)
    crowded = load and tonumber(load) > tonumber(call('ZRANGE', LOADS, 0, 0, 'WITHSCORES')[2])
  end
  local suspect = (tonumber(ticket[4]) or 0) >= SUSPECT_STRIKES
  return { 'granted', ticket[1], ticket[2], ticket[3], suspect, crowded, call('LRANGE', log_key(task.id), 0, -1) }
end

-- A consumer has popped this message. Duplicates end here, and so does the lack of a stock app's ticket.
function commands.claim(task, message, pending)
  local id = task.id
  local ticket = call('HMGET', ticket_key(id), 'name', 'claim', 'queue')
  if ticket[2] == task.claim then return granted(task) end
  local fresh, queue = not ticket[1], ticket[3]
  if fresh then
    if task.marked or is_terminal(id) then return { 'dropped' } end
    open_ticket(task, message, pending)
    queue = home_of(task)
  elseif not queue then
    return { 'dropped' }
  elseif queue ~= ENDED and is_terminal(id) and close(id, 'revoked') then
    return { 'dropped' }
  end
  if (queue == CONTROL or queue == ENDED) ~= (task.holder == COORDINATOR) then
    if fresh then enqueue(id, queue, 'LPUSH') end
    return { 'dropped' }
  end
  if not may_take(task, queue) then
    enqueue(id, queue, 'RPUSH')
    return { 'returned' }
  end
  call('ZREM', queued_key(queue), id)
  call('HDEL', ticket_key(id), 'queue')
  call('HSET', ticket_key(id), 'holder', task.holder, 'claim', task.claim)
  call('SADD', held_key(task.holder), id)
  if queue == ROLLOUTS then call('SADD', BEGUN, id) end
  if queue ~= ENDED and not is_terminal(id) then
    call('SET', record_key(id), (string.gsub(pending, 'PENDING', 'STARTED', 1)), 'XX', 'KEEPTTL')
  end
  return granted(task)
end

-- Writes a record unless it is terminal: the first ending wins. With a claim, only its holder may.
-- Answers 'stored', 'kept' (an earlier ending stands) or 'refused'.
function commands.finish(task, record)
  local id = task.id
  local ticket = call('HMGET', ticket_key(id), 'name', 'claim', 'closed', 'accepted')
  local name = ticket[1]
  if task.claim then
    if ticket[2] ~= task.claim then return 'refused' end
  elseif name and task.terminal and not ticket[3] and not close(id, 'revoked') then
    return 'refused'
  end
  if name and task.terminal then seal(id, 'ended') end
  if is_terminal(id) then return 'kept' end
  local operation = name and name ~= GENERATE
  local ttl = operation and OPERATION_TTL or limit('result_ttl')
  call('SET', record_key(id), record, 'EX', ttl)
  call('PUBLISH', record_key(id), record)
  call('PUBLISH', CHANGED, id)
  if name and task.terminal then
    local status = string.match(record, '"status":%s*"(%u+)"')
    call('HINCRBY', METRICS, 'tasks|' .. name .. '|' .. status, 1)
    observe('task_seconds|' .. name, (now() - ticket[4]) / 1000)
    for _, sample in ipairs(task.observations or {}) do observe(sample[1] .. '|', sample[2]) end
    if operation and call('EXPIRE', operation_key(id), ttl) == 1 then
      call('HSET', operation_key(id), 'ended', now())
    end
  end
  return 'stored'
end

-- The holder is done with a task, callbacks included. One that has not ended goes back to a queue.
function commands.release(task)
  local id = task.id
  local ticket = call('HMGET', ticket_key(id), 'claim', 'holder', 'closed', 'stream')
  if ticket[1] ~= task.claim then return end
  if ticket[3] ~= 'ended' and not is_terminal(id) then return requeue(id) end
  seal(id, 'ended')
  call('SREM', held_key(ticket[2]), id)
  call('DEL', ticket_key(id))
  -- A follower may still be reading the log, so it lasts as long as the record.
  call('PEXPIRE', log_key(id), ticket[4] and call('PTTL', record_key(id)) or 0)
end

-- Takes task ids and aliases. Answers the ids of the rollouts that it closed, and how many had begun.
function commands.abort(request)
  local closed, begun = {}, 0
  for _, name in ipairs(request.ids) do
    local ids = request.aliases and call('SMEMBERS', alias_key(name)) or {}
    ids[#ids + 1] = name
    for _, id in ipairs(ids) do
      if call('ZSCORE', OPEN, id) then
        begun = begun + call('SISMEMBER', BEGUN, id)
        close(id, 'abort')
        closed[#closed + 1] = id
      end
    end
  end
  return { closed, begun }
end

function commands.open_rollouts(request)
  return { call('ZRANGEBYSCORE', OPEN, '-inf', request.before), call('SMEMBERS', BEGUN) }
end

-- Closes what is past its deadline: one task, or any.
function commands.expire(request)
  local closed = {}
  local ids = request.id and { request.id } or call('ZRANGEBYSCORE', DEADLINES, '-inf', now(), 'LIMIT', 0, 500)
  for _, id in ipairs(ids) do
    if (tonumber(call('ZSCORE', DEADLINES, id)) or math.huge) <= now() and close(id, 'timeout') then
      closed[#closed + 1] = id
    end
  end
  return closed
end

function commands.read_closed(request)
  local found = {}
  for _, id in ipairs(request.ids) do
    local ticket = call('HMGET', ticket_key(id), 'closed', 'message')
    if ticket[1] and ticket[1] ~= 'ended' then
      found[#found + 1] = { ticket[1], ticket[2], call('LRANGE', log_key(id), 0, -1) }
    end
  end
  return found
end

-- A message is lost when its consumer dies between popping and claiming it. Queues are served in order, so the lost
-- are among the oldest tickets. One may only be on its way: it is sent again if the last sweep missed it too.
function commands.resend_lost(request)
  local missed, missing = {}, {}
  for _, id in ipairs(request.missed) do missed[id] = true end
  for _, queue in ipairs({ CONTROL, CONTINUED, ROLLOUTS, ENDED }) do
    local oldest = call('ZRANGE', queued_key(queue), 0, 31)
    for i = #oldest, 1, -1 do
      local id = oldest[i]
      if not call('LPOS', queue, field(id, 'message'), 'RANK', -1) then
        if missed[id] or request.at_once then enqueue(id, queue, 'RPUSH') else missing[#missing + 1] = id end
      end
    end
  end
  return missing
end

-- The caller has its answer, so the record need not take up memory for long.
function commands.delivered(request)
  shorten({ record_key(request.id), log_key(request.id) }, request.ttl)
end

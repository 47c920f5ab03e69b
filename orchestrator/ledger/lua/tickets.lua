-- Accepting and queueing tasks. A ticket is in one queue or with one holder, except that a rollout may have parts.

local MAX_QUEUED_OPERATIONS, MAX_QUEUED_SCORES = 1000, 20000
local ISOLATE_AFTER_CRASHES, FAIL_AFTER_CRASHES = 2, 4
local TICKET_OVERHEAD = 1024 -- about the bytes that a queued rollout takes besides its prompt and its messages

local function status_of(id)
  return string.match(call('GETRANGE', record_key(id), 0, 40), '"status":%s*"(%u+)"')
end

local function is_terminal(id)
  local status = status_of(id)
  return status == 'SUCCESS' or status == 'FAILURE' or status == 'REVOKED'
end

-- Only operations enter the history, and only their records last for OPERATION_TTL.
local function is_operation(name)
  return queue_for(name) == CONTROL
end

local function cap_ttl(keys, ttl)
  for _, key in ipairs(keys) do
    if call('TTL', key) > ttl then call('EXPIRE', key, ttl) end
  end
end

-- The ticket and the queue each hold the message. A continued rollout also brings its log.
local function size_of(task, message, prompt)
  return 2 * #message + #prompt + (task.log_bytes or 0) + TICKET_OVERHEAD
end

-- An id may be used again once its record is forgotten. The earlier rollout then waits for the archive under another
-- name. An archiver that is reading its log just now must read it again.
local function set_aside(id, name)
  local place = call('EXISTS', ended_key(id)) == 1 and call('LPOS', BACKLOG, id, 'RANK', -1)
  if not place then return end
  call('LSET', BACKLOG, place, name)
  call('RENAME', ended_key(id), ended_key(name))
  call('HSET', ended_key(name), 'id', id)
  call('HDEL', ended_key(name), 'taken')
  if call('EXISTS', log_key(id)) == 1 then call('RENAME', log_key(id), log_key(name)) end
end

-- `pending` is the task's first record. A `log_length` means that the sender has filled the log with earlier tokens.
local function open_ticket(task, message, pending, prompt)
  local id, rollout = task.id, task.name == GENERATE
  local timeout = task.timeout or limit('rollout_timeout')
  local ttl = math.ceil(timeout + (is_operation(task.name) and OPERATION_TTL or limit('result_ttl')))
  local order = call('INCR', ORDER)
  call('SET', record_key(id), pending, 'NX', 'EX', ttl)
  if not task.log_length then set_aside(id, id .. '\6\22' .. order) end
  call(task.log_length and 'PERSIST' or 'UNLINK', log_key(id))
  call('HSET', ticket_key(id), 'name', task.name, 'message', message, 'order', order, 'accepted', now())
  call('ZADD', DEADLINES, now() + math.ceil(timeout * 1000), id)
  if rollout then
    call('ZADD', OPEN, order, id)
    call('HSET', ticket_key(id), 'prompt', prompt, 'size', size_of(task, message, prompt))
    if task.earlier_arithmetic then call('HSET', ticket_key(id), 'arithmetic', task.earlier_arithmetic) end
    bind(task)
    local digest = task.salt and redis.sha1hex(policy_of(id) .. task.salt .. prompt)
    if digest then call('HSET', ticket_key(id), 'digest', digest) end
    call('HSET', ticket_key(id), 'rank', task.rank)
    subqueues.place_last(id, digest)
    if task.stream then call('HSET', ticket_key(id), 'stream', 1) end
    if task.tags then call('HSET', ticket_key(id), 'tags', task.tags) end
    if task.unarchived then call('HSET', ticket_key(id), 'unarchived', 1) end
    if task.alias then
      call('HSET', ticket_key(id), 'alias', task.alias)
      call('SADD', alias_key(task.alias), id)
    end
  elseif is_operation(task.name) then
    call('HSET', operation_key(id), 'name', task.name, 'arguments', task.arguments, 'digest', task.digest,
      'accepted', now())
    call('EXPIRE', operation_key(id), ttl)
    local oldest = call('LPUSH', HISTORY, id) > HISTORY_LENGTH and call('RPOP', HISTORY)
    if oldest and is_terminal(oldest) then
      cap_ttl({ record_key(oldest), operation_key(oldest) }, limit('result_ttl'))
    end
  end
end

local function count_bytes(id, queue, sign)
  local size = (queue == ROLLOUTS or is_parking(queue)) and field(id, 'size')
  if size then call('INCRBY', QUEUED_BYTES, sign * size) end
end

-- The priority of an operation's message applies only in the queue that it was sent to, and not once it is closed.
local function priority_in(queue, id)
  local priority, name = fields(id, 'priority', 'name')
  return name ~= GENERATE and queue == queue_for(name) and priority or '0'
end

local function list_of(queue, id)
  return accepted_key(queue, priority_in(queue, id))
end

-- Consumers pop from the right, so LPUSH joins the back of the queue and RPUSH its front. A rollout has its place
-- in a subqueue instead, unless an offer names a `list` for its message.
local function enqueue(id, queue, push, list)
  local order, message = fields(id, 'order', 'message')
  call('HSET', ticket_key(id), 'queue', queue)
  local priority = priority_in(queue, id)
  -- The score sorts by priority first, and then by the order of acceptance.
  if call('ZADD', queued_key(queue), priority * 2 ^ 42 + order, id) == 1 then count_bytes(id, queue, 1) end
  if subqueues.exist_in(queue) and not list then
    subqueues.add(id, queue)
  elseif not is_parking(queue) then
    call(push, list or accepted_key(queue, priority), message)
  end
  spend(TICKET_COST + 4 * #message)
end

local function mark_dequeued(id, queue)
  if call('ZREM', queued_key(queue), id) == 1 then count_bytes(id, queue, -1) end
  subqueues.remove(id, queue)
  call('HDEL', ticket_key(id), 'queue')
end

-- Returns -1 or 1 if a message is near the front or the back of a list, which is where most searches end. Otherwise
-- the caller must search the whole list, and that is charged here.
local function nearest_end(list, message)
  for _, direction in ipairs({ -1, 1 }) do
    if call('LPOS', list, message, 'RANK', direction, 'MAXLEN', 64) then return direction end
  end
  spend(call('LLEN', list) * SCAN_COST)
end

local function remove_message(list, message)
  return call('LREM', list, nearest_end(list, message) or -1, message) == 1
end

local function notify_lost(holder, claim)
  if call('ZSCORE', LEASES, holder) and call('RPUSH', lost_key(holder), claim) == 1 then
    call('PUBLISH', WAKE .. ':' .. holder, '')
  end
end

-- Removes a ticket from its queue and from all who have claimed it. A worker is notified that it has lost its claim.
local function unassign(id)
  local holder, claim, queue = fields(id, 'holder', 'claim', 'queue')
  if queue then
    mark_dequeued(id, queue)
    if subqueues.exist_in(queue) then
      withdraw_offer(id)
    elseif not is_parking(queue) then
      remove_message(list_of(queue, id), field(id, 'message'))
    end
  elseif holder then
    call('SREM', held_key(holder), id)
    notify_lost(holder, claim)
  end
  for part_claim, part in pairs(parts.of(id)) do
    call('HDEL', ticket_key(id), 'next:' .. part_claim)
    call('SREM', held_key(part.holder), id)
    notify_lost(part.holder, part_claim)
    spend(TICKET_COST / 4)
  end
  call('HDEL', ticket_key(id), 'holder', 'claim', 'parts', 'unplaced', 'blank')
end

local function set_holder(id, holder, claim)
  call('HSET', ticket_key(id), 'holder', holder, 'claim', claim)
  call('SADD', held_key(holder), id)
end

-- Makes a part's claim the claim to its whole rollout, and voids the other parts.
local function take_whole(id, claim)
  local part = parts.remove(id, claim)
  if not part then return end
  unassign(id)
  set_holder(id, part.holder, claim)
end

-- Queues some of a rollout's samples, beside any that wait already. `is_blank` says that none of them has a token.
local function unplace(id, samples, is_blank)
  local waiting, was_blank = fields(id, 'unplaced', 'blank')
  for _, index in ipairs(cjson.decode(waiting or '{}')) do samples[#samples + 1] = index end
  table.sort(samples)
  call('HSET', ticket_key(id), 'unplaced', cjson.encode(samples), 'blank', 1)
  if not is_blank or waiting and not was_blank then call('HDEL', ticket_key(id), 'blank') end
  if not field(id, 'queue') then enqueue(id, CONTINUED, 'RPUSH') end
end

-- Ends a part whose samples may be unfinished. Returns whether the claim had one.
local function requeue_part(id, claim)
  local part = parts.remove(id, claim)
  if part then unplace(id, part.samples, false) end
  return part ~= nil
end

local function mark_closed(id, reason)
  local alias = field(id, 'alias')
  if alias then call('SREM', alias_key(alias), id) end
  call('HSET', ticket_key(id), 'closed', reason)
  if call('ZREM', OPEN, id) == 1 then unbind(id) end
  call('ZREM', DEADLINES, id)
  call('SREM', BEGUN, id)
end

-- Ends a task without its holder's help, and refuses the holder's later writes. An operation that has taken effect
-- cannot be closed. The coordinator writes the record afterwards, and takes operations before rollouts.
local function close(id, reason)
  local name, closed, effect = fields(id, 'name', 'closed', 'effect')
  if not name or closed or effect then return false end
  unassign(id)
  mark_closed(id, reason)
  if is_short_of_memory() then call('HSET', ticket_key(id), 'lean', 1) end
  enqueue(id, ENDED, is_operation(name) and 'RPUSH' or 'LPUSH')
  return true
end

local function requeue(id)
  unassign(id)
  local name, closed = fields(id, 'name', 'closed')
  enqueue(id, closed and ENDED or name == GENERATE and CONTINUED or queue_for(name), 'RPUSH')
end

-- Sets aside a whole rollout. A `wait` pause of the fleet does not wait for it.
local function park(id, awaited, from)
  unassign(id)
  call('HSET', ticket_key(id), 'parked_from', from)
  call('SREM', BEGUN, id)
  call('SADD', PARKED, awaited)
  enqueue(id, PARKED_QUEUE .. awaited)
end

-- Returns the offers that were not taken in time to their places. Both the workers and the coordinator call this, so it
-- needs neither the worker in question nor a leader.
local function expire_offers()
  for _, id in ipairs(call('ZRANGEBYSCORE', OFFERS, '-inf', now(), 'LIMIT', 0, MAX_OFFERS)) do
    withdraw_offer(id)
    enqueue(id, field(id, 'queue'), 'RPUSH')
  end
end

local function count_queued(queue)
  return call('ZCARD', queued_key(queue))
end

-- Returns a holder's tasks, latest first, so that pushing each to the front of a queue restores their order.
local function held_by(holder)
  local ids, order = call('SMEMBERS', held_key(holder)), {}
  for _, id in ipairs(ids) do order[id] = tonumber(field(id, 'order')) end
  table.sort(ids, function(a, b) return order[a] > order[b] end)
  return ids
end

-- Returns why a queue cannot take another task of this size, or false if it can.
local function exceeded_limit(queue, size)
  if queue == CONTROL then return count_queued(queue) >= MAX_QUEUED_OPERATIONS and 'full' end
  if queue == SCORES then
    local kept = is_full and call('ZCARD', 'regatta:waiting_scores') or 0
    return count_queued(queue) + kept >= MAX_QUEUED_SCORES and 'full'
  end
  if is_full then return 'out of memory' end
  if count_queued(queue) + count_parked() >= limit('max_queued') then return 'full' end
  -- An empty queue takes a rollout of any size, since waiting would not help that one.
  local queued = tonumber(call('GET', QUEUED_BYTES)) or 0
  return queued > 0 and queued + size > limit('max_queued_bytes') and 'too many bytes'
end

-- Returns the name of the task with this id, unless that has ended.
local function unended_task(id)
  local name, closed = fields(id, 'name', 'closed')
  return closed ~= 'ended' and name
end

-- Gives a task its ticket and queues it. A rollout with a `reason` is closed instead, and only then is true returned.
-- If an ended task with this id is still running its callbacks, its release admits the new one.
local function admit(task, message, pending, prompt)
  local key = ticket_key(task.id)
  if call('EXISTS', key) == 1 then
    call('HSET', key, 'next_task', cjson.encode(task), 'next_message', message, 'next_pending', pending,
      'next_prompt', prompt)
    return false
  end
  open_ticket(task, message, pending, prompt)
  if task.priority then call('HSET', key, 'priority', task.priority) end
  if task.reason and task.name == GENERATE then return close(task.id, task.reason) end
  enqueue(task.id, queue_for(task.name), 'LPUSH')
  return false
end

-- Operations and scores take effect in the order of acceptance, so those that a stock Celery app has sent must be
-- accepted first. An operation may also be in Celery's default queue. That queue can be long, and scores are too
-- frequent to search it for each.
local function may_overtake_intake(queue)
  if queue == ROLLOUTS then return false end
  return call('EXISTS', unpack(intake_of(queue))) > 0
    or queue == CONTROL and call('EXISTS', unpack(intake_of('celery'))) > 0
end

-- Accepts a task from Regatta's own app. Its record is written before its message, in the same atomic step.
function commands.accept(task, message, pending, prompt)
  if call('EXISTS', record_key(task.id)) == 1 or unended_task(task.id) then
    local digest = call('HGET', operation_key(task.id), 'digest')
    return digest and digest ~= task.digest and 'different' or 'repeated'
  end
  if task.log_length and call('LLEN', log_key(task.id)) ~= task.log_length then return 'log lost' end
  local queue = queue_for(task.name)
  local refusal = task.bounded and exceeded_limit(queue, size_of(task, message, prompt))
  if refusal then return refusal end
  if not task.is_in_turn and may_overtake_intake(queue) then return 'intake first' end
  if task.bounded and queue == ROLLOUTS and call('EXISTS', STATE) == 1 then
    local policy, reason = resolve(task)
    if not policy then return reason end
  end
  admit(task, message, pending, prompt)
  return 'accepted'
end

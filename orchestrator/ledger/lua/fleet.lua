-- Leadership, the fleet state, and the workers' leases and progress.

-- Fences a worker: its claims are void from here on, and its rollouts wait for another.
local function evict(worker, crashed)
  if call('ZREM', LEASES, worker) == 0 then return false end
  local isolated = call('HGET', ISOLATED, worker)
  for _, id in ipairs(held_by(worker)) do
    -- Crashes in a shared batch raise a rollout's count only as far as isolation. Beyond that, a crash counts only if
    -- the rollout was running alone, so a rollout never fails for its batchmate's fault.
    local crashes = tonumber(field(id, 'strikes')) or 0
    if crashed and (isolated == id or not isolated and crashes < ISOLATE_AFTER_CRASHES) then
      crashes = call('HINCRBY', ticket_key(id), 'strikes', 1)
    end
    if not (crashes >= FAIL_AFTER_CRASHES and close(id, 'poisoned')) then requeue(id) end
  end
  for name, count in pairs(cjson.decode(call('HGET', WORKERS, worker)).counters) do
    call('HINCRBY', METRICS, 'retired|' .. name, count)
  end
  call('HDEL', WORKERS, worker)
  call('HDEL', ISOLATED, worker)
  call('ZREM', LOADS, worker)
  call('DEL', lost_key(worker))
  call('PUBLISH', ACKS, '')
  call('PUBLISH', WAKE, '')
  return true
end

function commands.evict(request)
  return evict(request.worker, request.crashed)
end

function commands.evict_expired()
  local expired = call('ZRANGEBYSCORE', LEASES, '-inf', now())
  for _, worker in ipairs(expired) do evict(worker, true) end
  return expired
end

function commands.renew(request)
  call('ZADD', LEASES, 'XX', now() + limit('lease') * 1000, request.worker)
end

-- Renews a worker's lease and stores its report and new tokens. Returns the fleet state, if that has changed, the
-- claims that the worker has lost, and whether Redis is full.
function commands.sync(request, report)
  local worker = request.worker
  if not request.join and not call('ZSCORE', LEASES, worker) then return { 'fenced' } end
  local lease = limit('lease')
  call('ZADD', LEASES, now() + lease * 1000, worker)
  call('HSET', WORKERS, worker, report)
  if request.load then call('ZADD', LOADS, request.load, worker) else call('ZREM', LOADS, worker) end
  if request.isolated then call('HSET', ISOLATED, worker, request.isolated) else call('HDEL', ISOLATED, worker) end
  if request.announce then call('PUBLISH', ACKS, '') end
  local lost = call('LRANGE', lost_key(worker), 0, -1)
  if #lost > 0 then call('DEL', lost_key(worker)) end
  save_all(request.writes, 4, lost)
  expire_offers()
  local state = call('HMGET', STATE, 'stamp', 'admits')
  local changed_state = state[1] and state[1] ~= request.stamp and call('HGET', STATE, 'json')
  local num_continued = state[2] == 'continued' and count_queued(CONTINUED) or 0
  return { state[1] and 'synced' or 'stateless', changed_state, lost, num_continued, tostring(lease), is_full }
end

-- Takes or renews the leadership. A new leader first requeues the tasks that the previous one had claimed.
function commands.lead(request)
  local leader = call('GET', LEADER)
  if leader and leader ~= request.term then return 'standby' end
  call('SET', LEADER, request.term, 'PX', math.ceil(request.lease * 1000))
  -- A restarted Redis may have lost its last writes, and so may list claims that their holders have given up. Every
  -- worker is therefore evicted.
  local server = call('GET', SERVER)
  local restarted = server and server ~= request.server
  if server ~= request.server then call('SET', SERVER, request.server) end
  if leader and not restarted then return 'kept' end
  for _, worker in ipairs(restarted and call('ZRANGE', LEASES, 0, -1) or {}) do evict(worker, false) end
  for _, id in ipairs(held_by(COORDINATOR)) do requeue(id) end
  return 'taken'
end

function commands.release_leadership(request)
  if call('GET', LEADER) == request.term then call('DEL', LEADER) end
end

local function is_overdue(id)
  return (tonumber(call('ZSCORE', DEADLINES, id)) or 0) <= now()
end

-- This is the only command that changes the fleet state. It checks an operation's claim and deadline and stores its
-- effect in the same atomic step. So a later leader can tell whether the operation took effect, and an operation that
-- has timed out never does.
function commands.write_state(request, json)
  if call('GET', LEADER) ~= request.term then return 'deposed' end
  local id = request.id
  if id and field(id, 'claim') ~= request.claim then return 'deposed' end
  local stamp = call('HGET', STATE, 'stamp')
  if stamp == request.stamp and call('HGET', STATE, 'json') == json then return 'written' end
  if (stamp or '') ~= request.expected then return 'changed' end
  if request.effect then
    if is_terminal(id) then return 'deposed' end
    if is_overdue(id) then return 'overdue' end
    call('HSET', ticket_key(id), 'effect', request.effect)
    call('HSET', operation_key(id), 'effect', request.effect)
  end
  call('HSET', STATE, 'json', json, 'stamp', request.stamp, 'admits', request.admits)
  call('DEL', LINES)
  for name, value in pairs(request.lines) do call('HSET', LINES, name, value) end
  call('PUBLISH', WAKE, '')
  return 'written'
end

-- Returns what an operation reads while it waits. A worker whose lease has expired is listed until it is fenced.
function commands.view(request)
  if field(request.id, 'claim') ~= request.claim then return { 'deposed' } end
  return { is_overdue(request.id) and 'overdue' or 'on time', call('HGET', STATE, 'json'), call('HVALS', WORKERS),
    call('SCARD', BEGUN) }
end

function commands.status()
  local queued = count_waiting(ROLLOUTS) + count_queued(CONTINUED) + count_parked()
  return { call('HGET', STATE, 'json'), call('HGETALL', CONFIG), call('EXISTS', LEADER), call('HVALS', WORKERS),
    call('ZRANGEBYSCORE', LEASES, '-inf', now()), queued, count_waiting(CONTROL), call('HGETALL', METRICS),
    write_refusal, backlog_status() }
end

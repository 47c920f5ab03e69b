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
    if not (crashes >= FAIL_AFTER_CRASHES and close(id, 'poisoned')) then
      call('HDEL', ticket_key(id), 'announcer')
      if field(id, 'holder') then requeue(id) end
      for claim, part in pairs(parts.of(id)) do
        if part.holder == worker then requeue_part(id, claim) end
      end
    end
  end
  for name, count in pairs(cjson.decode(call('HGET', WORKERS, worker)).counters) do
    call('HINCRBY', METRICS, 'retired|' .. name, count)
  end
  call('HDEL', WORKERS, worker)
  call('HDEL', ISOLATED, worker)
  call('ZREM', ROOMS, worker)
  call('ZREM', CROWDED, worker)
  note_unloaded(worker, nil)
  call('DEL', lost_key(worker))
  call('PUBLISH', ACKS, '')
  call('PUBLISH', WAKE, '')
  return true
end

function commands.evict(request)
  return evict(request.worker, request.crashed)
end

function commands.renew(request)
  call('ZADD', LEASES, 'XX', now() + limit('lease') * 1000, request.worker)
end

-- Renews a worker's lease and stores its report and new tokens. Returns the fleet state, if that has changed, the
-- claims that the worker has lost, whether Redis is full, and for a crowded worker, what else wants a slot.
function commands.sync(request, report)
  local worker = request.worker
  if not request.join and not call('ZSCORE', LEASES, worker) then return { 'fenced' } end
  local lease = limit('lease')
  call('ZADD', LEASES, now() + lease * 1000, worker)
  call('HSET', WORKERS, worker, report)
  if request.room then call('ZADD', ROOMS, request.room, worker) else call('ZREM', ROOMS, worker) end
  if request.crowded then call('ZADD', CROWDED, request.crowded, worker) else call('ZREM', CROWDED, worker) end
  if request.isolated then call('HSET', ISOLATED, worker, request.isolated) else call('HDEL', ISOLATED, worker) end
  if request.announce then call('PUBLISH', ACKS, '') end
  local lost = call('LRANGE', lost_key(worker), 0, -1)
  if #lost > 0 then call('DEL', lost_key(worker)) end
  save_all(request.writes, 4, lost)
  for _, given in ipairs(request.given_back) do placement.give_back(unpack(given)) end
  if note_unloaded(worker, request.unloaded) then commands.unpark() end
  expire_offers()
  local state = call('HMGET', STATE, 'stamp', 'admits')
  local changed_state = state[1] and state[1] ~= request.stamp and call('HGET', STATE, 'json')
  local num_continued = state[2] == 'continued' and count_queued(CONTINUED) or 0
  return { state[1] and 'synced' or 'stateless', changed_state, lost, num_continued, tostring(lease), is_full,
    request.crowded and placement.demand(worker) or { {}, {} } }
end

local GRACE_MS = 1500 -- the time that a lease gets for its renewal after a stall

-- Nobody can renew a lease while Redis is stalled or away. So a coordinator that finds a gap between its own calls
-- gives the workers, and perhaps the leader, time to renew theirs.
local function grant_grace(leader)
  for _, worker in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', now() + GRACE_MS)) do
    call('ZADD', LEASES, now() + GRACE_MS, worker)
  end
  if leader and call('PTTL', LEADER) < GRACE_MS then call('SET', LEADER, leader, 'PX', GRACE_MS) end
end

-- Takes or renews the leadership, and fences the workers whose lease has run out. Answers the caller's role, the time,
-- which its next call passes as `last`, and those workers. A new leader requeues what the previous one had claimed.
function commands.lead(request)
  local leader, lease = call('GET', TERM), math.ceil(request.lease * 1000)
  if request.last and now() - request.last > request.interval * 1000 + lease / 5 then grant_grace(leader) end
  if leader ~= request.term and call('EXISTS', LEADER) == 1 then return { 'standby', now(), {} } end
  -- Redis syncs its disk after each write, so a lease that is nearly whole is left as it is.
  if call('PTTL', LEADER) < 0.85 * lease then call('SET', LEADER, request.term, 'PX', lease) end
  -- A restarted Redis may have lost its last writes, and so may list claims that their holders have given up. Every
  -- worker is therefore evicted.
  local server = call('GET', SERVER)
  local restarted = server and server ~= request.server
  if server ~= request.server then call('SET', SERVER, request.server) end
  if leader == request.term and not restarted then
    local expired = call('ZRANGEBYSCORE', LEASES, '-inf', now())
    for _, worker in ipairs(expired) do evict(worker, true) end
    return { 'kept', now(), expired }
  end
  call('SET', TERM, request.term)
  grant_grace()
  for _, worker in ipairs(restarted and call('ZRANGE', LEASES, 0, -1) or {}) do evict(worker, false) end
  for _, id in ipairs(held_by(COORDINATOR)) do requeue(id) end
  return { 'taken', now(), {} }
end

function commands.release_leadership(request)
  if call('GET', TERM) == request.term then call('DEL', TERM, LEADER) end
end

local function is_overdue(id)
  return (tonumber(call('ZSCORE', DEADLINES, id)) or 0) <= now()
end

-- This is the only command that changes the fleet state. It checks an operation's claim and deadline and stores its
-- effect in the same atomic step. So a later leader can tell whether the operation took effect, and an operation that
-- has timed out never does. The new state must not leave out an implicit pin that is in use. The answer lists any such.
function commands.write_state(request, json)
  if call('GET', TERM) ~= request.term then return 'deposed' end
  local id = request.id
  if id and field(id, 'claim') ~= request.claim then return 'deposed' end
  local stamp = call('HGET', STATE, 'stamp')
  if stamp == request.stamp and call('HGET', STATE, 'json') == json then return 'written' end
  if (stamp or '') ~= request.expected then return 'changed' end
  local in_use = commands.lanes_in_use({ lanes = request.left_out })
  if in_use[1] then return in_use end
  if request.effect then
    if is_terminal(id) then return 'deposed' end
    if is_overdue(id) then return 'overdue' end
    call('HSET', ticket_key(id), 'effect', request.effect)
    call('HSET', operation_key(id), 'effect', request.effect)
  end
  call('HSET', STATE, 'json', json, 'stamp', request.stamp, 'admits', request.admits)
  call('DEL', LANES)
  for name, value in pairs(request.lanes) do call('HSET', LANES, name, value) end
  call('PUBLISH', WAKE, '')
  return 'written'
end

-- Returns what an operation reads while it waits. A worker whose lease has expired is listed until it is fenced.
function commands.view(request)
  local is_held = field(request.id, 'claim') == request.claim
  return { is_held, call('HGET', STATE, 'json'), call('HVALS', WORKERS), is_overdue(request.id) }
end

function commands.status()
  local queued = count_waiting(ROLLOUTS) + count_queued(CONTINUED) + count_parked()
  return { call('HGET', STATE, 'json'), call('HGETALL', CONFIG), call('EXISTS', LEADER), call('HVALS', WORKERS),
    call('ZRANGEBYSCORE', LEASES, '-inf', now()), queued, count_waiting(CONTROL), call('HGETALL', METRICS),
    write_refusal, backlog_status() }
end

-- Affinity: a session's rollouts go to the worker that served it last, which may still have their prefix.
-- Such a rollout waits its turn in `rollouts` like any other. If another worker pops it, the claim offers it to the
-- session's worker, by moving its message to a list that only that worker reads. The ticket stays in `rollouts`
-- meanwhile. An offer that is not taken in time goes back to the front of the queue, and is never made again.

local OFFER_MS = 1000
local MAX_OFFERS = 32 -- A worker with this many open offers counts as busy, and gets no more.
local SESSION_TTL, MAX_SESSIONS = 3600, 65536

-- Returns the worker to which a rollout that was just popped should be offered, if there is one.
local function worker_to_offer(task)
  if not task.session or call('HEXISTS', ticket_key(task.id), 'offered_to') == 1 then return nil end
  local worker = call('HGET', SESSIONS, task.session)
  if not worker or worker == task.holder then return nil end
  local is_alive = (tonumber(call('ZSCORE', LEASES, worker)) or 0) > now()
  return is_alive and call('LLEN', offers_key(worker)) < MAX_OFFERS and worker
end

-- Notes an offer, and returns the list for its message.
local function open_offer(id, worker)
  call('HSET', ticket_key(id), 'offered_to', worker)
  call('ZADD', OFFERS, now() + OFFER_MS, id)
  return offers_key(worker)
end

-- Ends a rollout's offer and removes its message. Returns whether it was on offer.
local function withdraw_offer(id)
  if call('ZREM', OFFERS, id) == 0 then return false end
  local ticket = call('HMGET', ticket_key(id), 'offered_to', 'message')
  if ticket[1] then call('LREM', offers_key(ticket[1]), -1, ticket[2]) end
  return true
end

-- Notes a session's worker. Each call also forgets up to two old sessions, so no sweep is needed.
local function remember_session(session, worker)
  call('HSET', SESSIONS, session, worker)
  call('ZADD', SESSION_USES, now(), session)
  local oldest = call('ZRANGE', SESSION_USES, 0, 1, 'WITHSCORES')
  for i = 1, #oldest, 2 do
    if call('ZCARD', SESSION_USES) > MAX_SESSIONS or now() - oldest[i + 1] > SESSION_TTL * 1000 then
      call('ZREM', SESSION_USES, oldest[i])
      call('HDEL', SESSIONS, oldest[i])
    end
  end
  call('EXPIRE', SESSIONS, SESSION_TTL)
  call('EXPIRE', SESSION_USES, SESSION_TTL)
end

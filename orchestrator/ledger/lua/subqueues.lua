-- The order in which rollouts start. Each of their two queues has a subqueue for each priority and policy, named
-- '<priority>:<policy id>'. The queue's list holds no messages, only a few signals that wake workers with free slots.
-- A worker that pops a signal asks for the next rollout (placement.lua).

local subqueues = {}

local MAX_SIGNALS, MAX_WOKEN = 32, 32
local PATIENCE_MS, TURN_EVERY = 5000, 8 -- Once the oldest has been outranked for so long, it gets one start in so many.
local HEAD_START = 1e6 -- the microseconds by which a prompt moves forward for each doubling of its last length
local MAX_LENGTHS, MEAN_OVER = 65536, 256

function subqueues.exist_in(queue)
  return queue == ROLLOUTS or queue == CONTINUED
end

function subqueues.signal(queue)
  if call('EXISTS', subqueues_key(queue)) == 1 and call('LLEN', accepted_key(queue)) < MAX_SIGNALS then
    call('LPUSH', accepted_key(queue), '{}')
  end
end

-- Gives a rollout the last place, which is the time in microseconds. A prompt that has run before then moves forward
-- or back by a few seconds, so only rollouts that come within those seconds can overtake one another.
function subqueues.place_last(id, digest)
  local place = math.max(now() * 1000, (tonumber(call('HGET', ORDERING, 'place')) or 0) + 1)
  call('HSET', ORDERING, 'place', place)
  local doublings = digest and tonumber(call('HGET', LENGTHS, digest))
  if doublings then
    -- Rounding keeps equal prompts in their order while the mean drifts.
    local above_mean = math.floor(8 * (doublings - (tonumber(call('HGET', ORDERING, 'mean')) or doublings)) + 0.5) / 8
    place = place - HEAD_START * above_mean
  end
  call('HSET', ticket_key(id), 'place', place)
end

-- Notes the length of a prompt's longest sample, and forgets the prompt that has not run for longest.
function subqueues.note_length(digest, length)
  local doublings, mean = math.log(length) / math.log(2), tonumber(call('HGET', ORDERING, 'mean')) or 0
  local count = call('HINCRBY', ORDERING, 'lengths', 1)
  call('HSET', ORDERING, 'mean', mean + (doublings - mean) / math.min(count, MEAN_OVER))
  call('HSET', LENGTHS, digest, doublings)
  call('ZADD', LENGTH_USES, count, digest)
  if call('ZCARD', LENGTH_USES) > MAX_LENGTHS then call('HDEL', LENGTHS, call('ZPOPMIN', LENGTH_USES)[1]) end
end

-- A stock app's ticket from before format 8 has only its message's priority.
function subqueues.priority_of(id)
  local rank, priority = fields(id, 'rank', 'priority')
  return rank or priority or '0'
end

local function note_turn(name)
  call('HSET', ORDERING, name, call('HINCRBY', ORDERING, 'turns', 1))
end

function subqueues.add(id, queue)
  local priority, place, order = subqueues.priority_of(id), fields(id, 'place', 'order')
  local name = priority .. ':' .. policy_of(id)
  call('HSET', ticket_key(id), 'subqueue', name)
  call('ZADD', subqueue_key(queue, name), place or order, id)
  if call('ZADD', subqueues_key(queue), priority, name) == 1 then
    if call('HEXISTS', ORDERING, name) == 0 then note_turn(name) end
    -- These workers hold less urgent samples, and must give back those that wait before a slot is free.
    for _, worker in ipairs(call('ZRANGEBYSCORE', CROWDED, '(' .. priority, '+inf', 'LIMIT', 0, MAX_WOKEN)) do
      call('PUBLISH', WAKE .. ':' .. worker, '')
    end
  end
  subqueues.signal(queue)
end

function subqueues.remove(id, queue)
  local name = field(id, 'subqueue')
  if not name then return end
  call('HDEL', ticket_key(id), 'subqueue')
  call('ZREM', subqueue_key(queue, name), id)
  if call('EXISTS', subqueue_key(queue, name)) == 1 then return end
  call('ZREM', subqueues_key(queue), name)
  if call('EXISTS', subqueues_key(queue)) == 0 then call('DEL', accepted_key(queue)) end
  if call('EXISTS', subqueue_key(ROLLOUTS, name), subqueue_key(CONTINUED, name)) == 0 then
    call('HDEL', ORDERING, name)
  end
end

-- Returns the lowest priority that waits in these queues, as a number, and its subqueues as { queue, name }.
function subqueues.most_urgent(queues)
  local lowest, found = math.huge, {}
  for _, queue in ipairs(queues) do
    local priority = call('ZRANGE', subqueues_key(queue), 0, 0, 'WITHSCORES')[2]
    if priority and tonumber(priority) < lowest then lowest, found = tonumber(priority), {} end
    if priority and tonumber(priority) == lowest then
      for _, name in ipairs(call('ZRANGEBYSCORE', subqueues_key(queue), priority, priority)) do
        found[#found + 1] = { queue, name }
      end
    end
  end
  return lowest, found
end

-- Returns the oldest rollout of these queues, if more urgent ones have kept it waiting for too long.
local function starved(queues, priority)
  local oldest, order = nil, math.huge
  for _, queue in ipairs(queues) do
    local first = call('ZRANGE', queued_key(queue), 0, 0, 'WITHSCORES')
    if first[1] and tonumber(first[2]) < order then oldest, order = first[1], tonumber(first[2]) end
  end
  if tonumber(subqueues.priority_of(oldest)) <= priority then
    call('HDEL', ORDERING, 'outranked_since', 'outranked')
    return nil
  end
  call('HSETNX', ORDERING, 'outranked_since', now())
  local is_due = call('HINCRBY', ORDERING, 'outranked', 1) >= TURN_EVERY
    and now() - call('HGET', ORDERING, 'outranked_since') >= PATIENCE_MS
  if not (is_due and field(oldest, 'subqueue')) then return nil end
  call('HSET', ORDERING, 'outranked', 0)
  return oldest
end

-- Returns the rollout that a worker should take next. `held` counts that worker's sequences by subqueue. Of the most
-- urgent subqueues, the one with the fewest goes first, and of equal ones, that which has waited longest for a turn.
function subqueues.choose(queues, held)
  local priority, candidates = subqueues.most_urgent(queues)
  local best, fewest, earliest
  for _, candidate in ipairs(candidates) do
    local count, turn = held[candidate[2]] or 0, tonumber(call('HGET', ORDERING, candidate[2])) or 0
    if not best or count < fewest or count == fewest and turn < earliest then
      best, fewest, earliest = candidate, count, turn
    end
  end
  spend(#candidates * 8 * SCAN_COST)
  if not best then return nil end
  local id = call('ZRANGE', subqueue_key(best[1], best[2]), 0, 0)[1]
  local oldest = starved(queues, priority)
  if oldest then -- It takes the priority that it passes, or its worker would give it back at once.
    call('HSET', ticket_key(oldest), 'rank', subqueues.priority_of(id))
    return oldest
  end
  note_turn(best[2])
  return id
end

-- Which samples go to which worker. A group stays whole unless that would leave a sample waiting beside a free slot.
-- A worker gives back the samples that it cannot start, if a peer has room for them or a more urgent rollout waits.

local placement = {}

local PASS_MS = 100 -- A group waits this long at most for a peer that has room for all of it.
local MAX_PEERS = 4

-- Returns the other workers that have the most free slots, as { id, slots }.
local function roomy_peers(worker)
  local peers, found = {}, call('ZREVRANGEBYSCORE', ROOMS, '+inf', 1, 'WITHSCORES', 'LIMIT', 0, MAX_PEERS + 1)
  for i = 1, #found, 2 do
    if found[i] ~= worker then peers[#peers + 1] = { found[i], tonumber(found[i + 1]) } end
  end
  return peers
end

local function most_room_beside(worker)
  local peer = roomy_peers(worker)[1]
  return peer and peer[2] or 0
end

local function needs_isolation(id)
  return (tonumber(field(id, 'strikes')) or 0) >= ISOLATE_AFTER_CRASHES
end

local function may_take(task, queue)
  if task.holder == COORDINATOR then return call('GET', TERM) == task.term end
  local admits = call('HGET', STATE, 'admits')
  return call('ZSCORE', LEASES, task.holder) and (admits == 'all' or admits == 'continued' and queue == CONTINUED)
end

-- Answers the message of the rollout that a worker should claim next. The rollout is on offer to the worker until
-- then, so it comes back by itself if the worker dies.
function commands.pop(request)
  local queues, message = {}, false
  for _, queue in ipairs(request.queues) do
    if may_take(request, queue) then queues[#queues + 1] = queue end
  end
  while not (message or is_spent()) do
    local id = subqueues.choose(queues, request.held)
    if not id then break end
    local queue = field(id, 'queue')
    local awaited = awaited_by(id, queue)
    if awaited then
      park(id, awaited, queue)
    else
      subqueues.remove(id, queue)
      call('ZADD', OFFERS, now() + OFFER_MS, id)
      message = field(id, 'message')
    end
  end
  subqueues.signal(CONTINUED)
  subqueues.signal(ROLLOUTS)
  return message
end

-- Returns how many of a rollout's unplaced samples a worker takes, or nil if it should leave them all to a peer.
-- Those beyond its free slots wait in its engine, unless other workers would start them sooner.
local function count_to_take(task, wanted)
  local id, room = task.id, task.room or wanted
  if wanted <= room or needs_isolation(id) then return wanted end
  local peer_room = most_room_beside(task.holder)
  if peer_room >= wanted and not task.session then
    call('HSETNX', ticket_key(id), 'passed', now())
    if now() - field(id, 'passed') < PASS_MS then return nil end
  end
  local next_priority = subqueues.most_urgent({ CONTINUED, ROLLOUTS })
  if next_priority <= tonumber(subqueues.priority_of(id)) then return wanted end
  local has_takers = peer_room > 0 or next_priority < math.huge and call('ZCARD', LEASES) > 1
  return has_takers and math.max(room, 1) or wanted
end

local function unplaced_samples(task)
  local stored, all = field(task.id, 'unplaced'), {}
  if stored then return cjson.decode(stored) end
  for index = 1, task.samples do all[index] = index - 1 end
  return all
end

-- Gives a worker a part of a rollout that has just left its queue. Returns false if the rollout goes back instead.
local function place(task, queue)
  local id, key, samples = task.id, ticket_key(task.id), unplaced_samples(task)
  local count = count_to_take(task, #samples)
  if not count then
    enqueue(id, queue, 'RPUSH')
    return false
  end
  local is_blank, is_alone = call('LLEN', log_key(id)) == 0, not field(id, 'parts')
  -- This worker sets the compute dtype if nobody has drawn in another, or if a continuation did not ask for one.
  if is_blank and is_alone or task.log_length and not field(id, 'arithmetic') then
    call('HSET', key, 'arithmetic', task.compute_dtype or '')
  end
  is_blank = is_blank or field(id, 'blank') ~= false
  call('HDEL', key, 'unplaced', 'blank', 'passed')
  parts.add(id, task.claim, task.holder, { unpack(samples, 1, count) }, is_blank)
  if count < #samples then unplace(id, { unpack(samples, count + 1) }, is_blank) end
  call('ZADD', ROOMS, 'XX', 'INCR', -count, task.holder)
  if task.session then remember_session(task.session, task.holder) end
  if queue == ROLLOUTS then call('SADD', BEGUN, id) end
  return true
end

local function granted(task)
  local id = task.id
  local order, closed, effect, prompt, dtype, lane =
    fields(id, 'order', 'closed', 'effect', 'prompt', 'arithmetic', 'line')
  local part, log_length = parts.of(id)[task.claim], call('LLEN', log_key(id))
  local started, announcer = fields(id, 'started', 'announcer')
  local age = { now() - (started or now()), announcer and announcer ~= task.claim }
  if not part then return { 'granted', order, closed, effect, prompt, lane, age, log_length, false } end
  local own_room = tonumber(call('ZSCORE', ROOMS, task.holder))
  local peer_has_more_room = own_room ~= nil and most_room_beside(task.holder) > math.max(own_room, 0)
  return { 'granted', order, closed, effect, prompt, lane, age, tonumber(field(id, 'next:' .. task.claim)),
    { part.samples, part.number, part.is_blank, subqueues.priority_of(id), policy_of(id), needs_isolation(id),
      peer_has_more_room, dtype } }
end

-- Claims the task of a message that a consumer has popped. A duplicate message is dropped.
function commands.claim(task, pending)
  local id = task.id
  local claim, queue, has_part = fields(id, 'claim', 'queue', 'next:' .. task.claim)
  if claim == task.claim or has_part then return granted(task) end
  if not queue or is_parking(queue) then return { 'dropped' } end
  if queue ~= ENDED and is_terminal(id) and close(id, 'revoked') then return { 'dropped' } end
  if subqueues.exist_in(queue) == (task.holder == COORDINATOR) then return { 'dropped' } end
  withdraw_offer(id)
  if not may_take(task, queue) then
    enqueue(id, queue, 'RPUSH')
    return { 'returned' }
  end
  mark_dequeued(id, queue)
  if task.holder == COORDINATOR then
    set_holder(id, task.holder, task.claim)
  else
    local refusal = lacks_weights(task)
    if refusal then
      close(id, refusal)
      return { 'dropped' }
    end
    local awaited = awaited_by(id, queue)
    if awaited then
      park(id, awaited, queue)
      return { 'dropped' }
    end
    local worker = queue == ROLLOUTS and worker_to_offer(task)
    if worker then
      enqueue(id, queue, 'LPUSH', open_offer(id, worker))
      return { 'dropped' }
    end
    if not place(task, queue) then return { 'returned' } end
  end
  if queue ~= ENDED and not is_terminal(id) then
    call('SET', record_key(id), (string.gsub(pending, 'PENDING', 'STARTED', 1)), 'XX', 'KEEPTTL')
  end
  if task.name == GENERATE then
    call('HSETNX', ticket_key(id), 'started', now())
    call('HSETNX', ticket_key(id), 'announcer', task.claim)
  end
  return granted(task)
end

-- Takes samples out of a part, once their tokens are saved. A call that is repeated finds them gone.
function placement.give_back(id, claim, samples, is_blank)
  local all, is_given, kept, given = parts.of(id), {}, {}, {}
  if not all[claim] then return end
  for _, index in ipairs(samples) do is_given[index] = true end
  for _, index in ipairs(all[claim].samples) do table.insert(is_given[index] and given or kept, index) end
  all[claim].samples = kept
  parts.store(id, all)
  if given[1] then unplace(id, given, is_blank) end
end

-- Returns what a worker without a free slot must know: the names of the most urgent subqueues, and if there are
-- none, the free slots and the reports of a few peers.
function placement.demand(worker)
  local names, peers = {}, {}
  for i, subqueue in ipairs(select(2, subqueues.most_urgent({ CONTINUED, ROLLOUTS }))) do names[i] = subqueue[2] end
  for i, peer in ipairs(names[1] and {} or roomy_peers(worker)) do
    peers[i] = { peer[2], call('HGET', WORKERS, peer[1]) }
  end
  return { names, peers }
end

-- Puts a page of the rollouts that an earlier format has queued into their subqueues. Answers whether more are left.
function commands.sort_queued(request)
  local ids = call('ZRANGE', queued_key(request.queue), request.start, request.start + request.count - 1)
  for _, id in ipairs(ids) do
    if not call('ZSCORE', OFFERS, id) then subqueues.add(id, request.queue) end
  end
  return #ids == request.count
end

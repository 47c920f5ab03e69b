-- Pausing one policy. Its rollouts are parked in Redis with their saved tokens, so they hold no slot meanwhile.

local function begun_of(policy)
  local ids = {}
  for _, id in ipairs(call('SMEMBERS', BEGUN)) do
    if policy_of(id) == policy then ids[#ids + 1] = id end
  end
  return ids
end

function commands.count_begun(request)
  return request.policy and #begun_of(request.policy) or call('SCARD', BEGUN)
end

-- Takes a paused policy's rollouts from the workers, whose later writes are refused. Answers whether more are left.
function commands.park(request)
  if policy_admits(request.policy, CONTINUED) then return false end
  for _, id in ipairs(begun_of(request.policy)) do
    if is_spent() then return true end
    park(id, request.policy, CONTINUED)
  end
  return false
end

-- Returns to their places the rollouts whose policy runs and whose lane is loaded. Answers whether more are left. They
-- stay while the fleet is paused or asleep, because a `wait` pause that has returned would let them go on.
function commands.unpark()
  if call('HGET', STATE, 'admits') ~= 'all' then return false end
  for _, awaited in ipairs(call('SMEMBERS', PARKED)) do
    local parking = PARKED_QUEUE .. awaited
    while not is_unloaded(awaited) do
      if is_spent() then return true end
      local id = call('ZRANGE', queued_key(parking), 0, 0)[1]
      if not id then call('SREM', PARKED, awaited) end
      if not (id and policy_admits(policy_of(id), ROLLOUTS)) then break end
      local queue = field(id, 'parked_from')
      mark_dequeued(id, parking)
      if queue == CONTINUED then call('SADD', BEGUN, id) end
      enqueue(id, queue, 'RPUSH')
    end
  end
  return false
end

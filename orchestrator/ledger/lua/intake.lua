-- The intake: the lists to which a stock Celery app pushes. Nothing pops them. A message leaves only in the call that
-- gives it a ticket or ends it, so no crash can lose it.

local INTAKE_PAGE = 64

-- Answers some of the oldest messages for which their queues have room, each with its list.
function commands.read_intake()
  local found = {}
  for _, queue in ipairs({ CONTROL, ENDED, SCORES, CONTINUED, ROLLOUTS }) do
    for _, list in ipairs(intake_of(queue)) do
      local is_wanted = not is_spent() and call('EXISTS', list) == 1 and not exceeded_limit(queue, 0)
      local messages = is_wanted and call('LRANGE', list, -INTAKE_PAGE, -1) or {}
      for i = #messages, 1, -1 do
        if is_spent() then break end
        found[#found + 1] = { list, messages[i] }
        spend(#messages[i])
      end
    end
  end
  return found
end

-- Reads a list from its oldest message on, or `from_newest`, after skipping `start` of them. Answers the messages that
-- may be Regatta's tasks, and the number to skip next time, if any are left.
function commands.search_intake(request)
  local found, skipped = {}, request.start
  while not is_spent() do
    local first = request.from_newest and skipped or -skipped - 16
    local messages = call('LRANGE', request.list, first, first + 15)
    for place = 1, #messages do
      local i = request.from_newest and place or #messages + 1 - place
      if string.find(messages[i], '"regatta.', 1, true) then found[#found + 1] = messages[i] end
      spend(#messages[i] + 16 * SCAN_COST)
      skipped = skipped + 1
      if is_spent() then return { found, skipped } end
    end
    if #messages < 16 then break end
  end
  return { found, false }
end

local function is_known(id)
  return unended_task(id) or is_terminal(id)
end

-- Removes a message, and returns false if another process has done so. A message that was read among the `oldest` can
-- only be at that end of the list, so the rest is not searched.
local function take_message(request, original)
  if request.oldest and not call('LPOS', request.list, original, 'RANK', -1, 'MAXLEN', INTAKE_PAGE) then
    return false
  end
  return remove_message(request.list, original)
end

-- Admits messages, each of which has five strings in ARGV. For as many as the allowance covers, the answer says whether
-- the task was closed.
function commands.adopt()
  local closed = {}
  for first = 3, #ARGV, 5 do
    local task, original = cjson.decode(ARGV[first]), ARGV[first + 1]
    closed[#closed + 1] = take_message(task, original) and not is_known(task.id)
      and admit(task, unpack(ARGV, first + 2, first + 4))
    if is_spent() then break end
  end
  return closed
end

-- Removes a message that no consumer could run. If it has an id, its sender gets the failure's record.
function commands.turn_away(request, record, original)
  if not take_message(request, original) then return false end
  if request.id and not is_known(request.id) then finish({ id = request.id }, record) end
  return true
end

-- Counts the tasks that wait in a queue or in its intake.
local function count_waiting(queue)
  local count = count_queued(queue)
  for _, list in ipairs(intake_of(queue)) do count = count + call('LLEN', list) end
  return count
end

function commands.count_waiting(request)
  return count_waiting(request.queue)
end

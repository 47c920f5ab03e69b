-- Ending tasks: closing tickets from outside, writing records, and releasing tickets.

local DRAFT_TTL = 120

-- Counts an attempt to build a rollout's result. Returns the count, why the ticket is closed, whether the ending must
-- free memory, the record's size and the policy's id. The count is 0 if the record is terminal already, and the answer
-- is nil if the claim is lost. It is nil too for a part that is not the last, which ends here.
function commands.begin_ending(task)
  local key, all = ticket_key(task.id), parts.of(task.id)
  all[task.claim] = nil
  if next(all) or field(task.id, 'queue') then
    parts.remove(task.id, task.claim)
    return false
  end
  take_whole(task.id, task.claim)
  local claim, closed, is_lean, counted_claim, endings =
    fields(task.id, 'claim', 'closed', 'lean', 'ending_claim', 'endings')
  if claim ~= task.claim then return false end
  local attempt = is_terminal(task.id) and 0 or counted_claim == task.claim and tonumber(endings)
  if not attempt then
    attempt = call('HINCRBY', key, 'endings', 1)
    call('HSET', key, 'ending_claim', task.claim)
  end
  local lean = closed and (is_lean or is_short_of_memory())
  return { attempt, closed, lean, call('STRLEN', record_key(task.id)), policy_of(task.id) }
end

-- Stores one piece of a record that is too large for one call. Returns false if the pieces before it have been lost.
function commands.draft(request, piece)
  local key = draft_key(request.name)
  if call('STRLEN', key) < request.offset then return false end
  call('SETRANGE', key, request.offset, piece)
  call('EXPIRE', key, DRAFT_TTL)
  return true
end

local function finish(task, record, last_entry)
  local id = task.id
  if task.claim then take_whole(id, task.claim) end -- One part's failure is the whole rollout's.
  local name, claim, closed, accepted, digest = fields(id, 'name', 'claim', 'closed', 'accepted', 'digest')
  -- A batch of endings may come late, when a rollout's record has been read and has expired. It must not end it again.
  if task.in_batch and closed ~= 'abort' then return 'refused' end
  if task.claim then
    if claim ~= task.claim then return 'refused' end
  elseif name and task.terminal and not closed and not close(id, 'revoked') then
    return 'refused'
  end
  if task.draft and call('STRLEN', draft_key(task.draft)) ~= task.size and not is_terminal(id) then return 'refused' end
  if is_terminal(id) then
    if name and task.terminal then mark_ended(id) end
    return 'kept'
  end
  local operation = name and is_operation(name)
  local ttl = operation and OPERATION_TTL or math.min(limit('result_ttl'), task.ttl or 1e9)
  if task.draft then
    call('RENAME', draft_key(task.draft), record_key(id))
    call('EXPIRE', record_key(id), ttl)
  else
    call('SET', record_key(id), record, 'EX', ttl)
    call('PUBLISH', record_key(id), record)
  end
  call('PUBLISH', CHANGED, id)
  if name and task.terminal then
    if last_entry and last_entry ~= '' then call('RPUSH', log_key(id), last_entry) end
    if task.keep_log then call('HSET', ticket_key(id), 'stream', 1) end
    if digest and task.longest then subqueues.note_length(digest, task.longest) end
    mark_ended(id)
    call('HINCRBY', METRICS, 'tasks|' .. name .. '|' .. status_of(id), 1)
    observe('task_seconds|' .. name, (now() - accepted) / 1000)
    for _, sample in ipairs(task.observations or {}) do observe(sample[1] .. '|', sample[2]) end
    if operation and call('EXPIRE', operation_key(id), ttl) == 1 then
      call('HSET', operation_key(id), 'ended', now())
    end
  end
  return 'stored'
end

-- Writes a record unless it is terminal: the first terminal record wins. A write under a lost claim is refused.
-- `last_entry` ends the samples that a rollout's log leaves unfinished.
-- Answers 'stored', 'kept' (an earlier ending stands) or 'refused'.
function commands.finish(task, record, last_entry)
  local answer = finish(task, record, last_entry)
  if task.draft then call('UNLINK', draft_key(task.draft)) end
  return answer
end

-- Deletes the ticket once the holder has run the task's callbacks. A task that has not ended is requeued instead.
function commands.release(task)
  local id = task.id
  if is_terminal(id) then take_whole(id, task.claim) elseif requeue_part(id, task.claim) then return end
  local claim, holder, closed, is_streamed, ttl = fields(id, 'claim', 'holder', 'closed', 'stream', 'ttl')
  if claim ~= task.claim then return end
  if closed ~= 'ended' and not is_terminal(id) then return requeue(id) end
  mark_ended(id)
  call('SREM', held_key(holder), id)
  local next_task, message, pending, prompt = fields(id, 'next_task', 'next_message', 'next_pending', 'next_prompt')
  call('DEL', ticket_key(id))
  if ttl then cap_ttl({ record_key(id) }, tonumber(ttl)) end
  retire_log(id, is_streamed)
  if not next_task then return end
  call('DEL', record_key(id)) -- The sender forgot this record, but a later holder may have written it again.
  admit(cjson.decode(next_task), message, pending, prompt)
end

-- Shortens the life of records and their logs once the caller has received them, or has left. The shorter life
-- begins when the ticket is released, since a holder that finds a ticket without a record ends the task again.
function commands.delivered(request)
  local ttl = is_short_of_memory() and 1 or request.ttl
  for _, id in ipairs(request.ids) do
    if field(id, 'name') then
      call('HSET', ticket_key(id), 'ttl', ttl)
    elseif is_terminal(id) then
      cap_ttl({ record_key(id), call('EXISTS', kept_key(id)) == 0 and log_key(id) or nil }, ttl)
    end
  end
end

-- Gives up a part that its holder cannot run, and puts its rollout at the back of its subqueue. `reason` is set if
-- no other worker can run it either. A worker that restarts is absent for a moment, so the rollout is closed only when
-- that has lasted for STRANDED_LEASES. Answers whether it was closed.
function commands.hand_back(task)
  local id = task.id
  local has_part, stranded_at = fields(id, 'next:' .. task.claim, 'stranded')
  if not has_part then return false end
  if not task.reason then
    call('HDEL', ticket_key(id), 'stranded')
  elseif not stranded_at then
    call('HSET', ticket_key(id), 'stranded', now())
  elseif now() - stranded_at >= STRANDED_LEASES * limit('lease') * 1000 then
    return close(id, task.reason)
  end
  subqueues.place_last(id)
  requeue_part(id, task.claim)
  return false
end

-- Reads the next open rollouts after position `after`. Answers those that were accepted up to position `before`, with
-- any later ones of stock apps if `adopted` is set, and then the last position that it read.
function commands.read_open(request)
  local ids, last = {}, request.adopted and '+inf' or request.before
  local open = call('ZRANGEBYSCORE', OPEN, '(' .. request.after, last, 'WITHSCORES', 'LIMIT', 0, 1000)
  for i = 1, #open, 2 do
    if tonumber(open[i + 1]) <= request.before or field(open[i], 'priority') then ids[#ids + 1] = open[i] end
  end
  return { ids, open[#open] or false }
end

-- Aborts rollouts by their task ids or aliases. A `policy` and `tags` narrow the choice. Answers the ids that it
-- closed, how many of those had begun, and how many of the given names it has dealt with.
function commands.abort(request)
  local closed, begun = {}, 0
  local function is_chosen(id)
    for _, tag in ipairs(request.tags or {}) do
      if not string.find(field(id, 'tags') or '', tag, 1, true) then return false end
    end
    return not request.policy or policy_of(id) == request.policy
  end
  for done, name in ipairs(request.ids) do
    -- Rollouts that are not chosen stay in an alias's set. So a narrowed abort reads the whole set, not a part.
    local most = (request.policy or request.tags) and call('SCARD', alias_key(name)) + 1 or 256
    local ids = request.aliases and call('SRANDMEMBER', alias_key(name), most) or {}
    local has_more = #ids == most
    ids[#ids + 1] = name
    for _, id in ipairs(ids) do
      if is_spent() then return { closed, begun, done - 1 } end
      if call('ZSCORE', OPEN, id) and is_chosen(id) then
        begun = begun + call('SISMEMBER', BEGUN, id)
        close(id, 'abort')
        closed[#closed + 1] = id
      end
    end
    if has_more then return { closed, begun, done - 1 } end
  end
  return { closed, begun, #request.ids }
end

-- Closes tasks that are past their deadlines, and answers whether more may be left.
function commands.expire()
  expire_offers()
  if limit('archive_bytes') == 0 then clear_backlog() else trim_backlog() end
  local ids, any_closed = call('ZRANGEBYSCORE', DEADLINES, '-inf', now(), 'LIMIT', 0, 500), false
  for _, id in ipairs(ids) do
    if is_spent() then break end
    any_closed = close(id, 'timeout') or any_closed
  end
  return any_closed
end

-- Returns what it takes to write a closed task's record without a claim.
local function closed_ticket(id)
  return { id, fields(id, 'closed', 'message', 'prompt', 'lean', 'policy') }
end

-- Closes one task if it is past its deadline. If its record is still to be written, the answer says by whom: the
-- coordinator, or else the caller, who then gets what it needs for that.
function commands.expire_one(request)
  local id = request.id
  if (tonumber(call('ZSCORE', DEADLINES, id)) or math.huge) <= now() then close(id, 'timeout') end
  if not field(id, 'closed') or is_terminal(id) then return false end
  return call('EXISTS', LEADER) == 1 and 'coordinator' or closed_ticket(id)
end

-- Answers what it takes to write the records of those aborted rollouts that have no tokens and no record yet, and how
-- many of the ids it has dealt with.
function commands.read_tokenless(request)
  local rows = {}
  for done, id in ipairs(request.ids) do
    if is_spent() then return { rows, done - 1 } end
    local ticket = closed_ticket(id)
    if ticket[2] == 'abort' and not is_terminal(id) and call('EXISTS', log_key(id)) == 0 then
      rows[#rows + 1] = ticket
      spend(#ticket[3] + 4 * #(ticket[4] or '')) -- An id takes several times its packed size in the record.
    end
  end
  return { rows, #request.ids }
end

-- A message is lost when its consumer dies between popping and claiming it. Queues are served in order, so only the
-- oldest tickets are checked. A live consumer may be about to claim a missing message, so it is resent only if the
-- previous sweep missed it too. A rollout comes back by itself when its offer ends, and needs only a new signal.
function commands.resend_lost(request)
  local missed, missing, lost, queue = {}, {}, {}, request.queue
  if subqueues.exist_in(queue) then
    subqueues.signal(queue)
    return {}
  end
  for _, id in ipairs(request.missed) do missed[id] = true end
  for _, id in ipairs(call('ZRANGE', queued_key(queue), 0, 31)) do
    if is_spent() then break end
    local message, list = field(id, 'message'), list_of(queue, id)
    spend(#message)
    if not nearest_end(list, message) and not call('LPOS', list, message, 'RANK', -1) then
      table.insert((missed[id] or request.at_once) and lost or missing, id)
    end
  end
  for i = #lost, 1, -1 do enqueue(lost[i], queue, 'RPUSH') end
  return missing
end

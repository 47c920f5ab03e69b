-- Writing and reading rollouts' logs, always a bounded amount in one call.

local SMALL_RECORD = 2 ^ 16
local PREFILL_TTL = 120

-- Appends an entry to a rollout's log, and returns false if the claim is lost. Each part counts its own entries, so one
-- that is sent again after a lost reply is not saved twice. `masks` has the room for ids in sampling masks that the
-- writer found in the log, and the number that it adds.
local function save(entry, id, claim, log_index, masks)
  local expected, strikes, stream, accepted, stranded =
    fields(id, 'next:' .. claim, 'strikes', 'stream', 'accepted', 'stranded')
  if not expected then return false end
  if tonumber(expected) < log_index then
    requeue(id) -- Redis has lost the entries before this one.
    return false
  elseif tonumber(expected) == log_index then
    call('HSET', ticket_key(id), 'next:' .. claim, log_index + 1)
    if strikes or stranded then call('HDEL', ticket_key(id), 'strikes', 'stranded') end
    if call('RPUSH', log_key(id), entry) == 1 then
      observe('time_to_first_token_seconds|', (now() - accepted) / 1000)
      if stream then call('PUBLISH', CHANGED, id) end
    end
    if masks then
      call('HSETNX', ticket_key(id), 'mask_room', masks[1])
      if call('HINCRBY', ticket_key(id), 'mask_room', -masks[2]) < 0 then return not close(id, 'sampling_mask') end
    end
  end
  return true
end

-- Saves the entries that start at ARGV[first], and adds the claims that turn out to be lost to `lost`.
local function save_all(writes, first, lost)
  for i, write in ipairs(writes) do
    if not save(ARGV[first + i - 1], unpack(write)) then lost[#lost + 1] = write[2] end
  end
  return lost
end

function commands.save(request)
  return save_all(request.writes, 3, {})
end

-- Fills the log of a task that is yet to be sent, with the earlier tokens of the rollout that it continues. The log
-- expires unless that task is accepted. Answers false if Redis is full.
function commands.prefill(request)
  if is_full then return false end
  local key = log_key(request.id)
  if call('LLEN', key) == request.start then call('RPUSH', key, unpack(ARGV, 3)) end
  return call('EXPIRE', key, PREFILL_TTL)
end

function commands.drop_prefill(request)
  if call('EXISTS', ticket_key(request.id), record_key(request.id)) == 0 then call('UNLINK', log_key(request.id)) end
end

-- Returns a list's entries from index `start` on, until they reach `size` bytes, and whether more follow.
local function page(key, start, size)
  local entries, count = {}, 1
  local length = call('LLEN', key)
  while size > 0 and start + #entries < length do
    local first, largest = start + #entries, 1
    for _, entry in ipairs(call('LRANGE', key, first, first + count - 1)) do
      entries[#entries + 1] = entry
      size, largest = size - #entry, math.max(largest, #entry)
      spend(#entry + SCAN_COST)
    end
    count = math.max(1, math.min(16, math.floor(size / largest)))
  end
  return entries, start + #entries < length
end

function commands.read_log(request)
  local entries, more = page(log_key(request.id), request.start, request.size)
  return { entries, more }
end

-- Each watch is a task id and, if its log is followed, the index of the next entry. The answer has a row for as many
-- watches as the allowance covers: the status, the record if it is terminal and small, a page, and whether more follow.
function commands.poll(request)
  local rows = {}
  for i, watch in ipairs(request.watches) do
    local id, entries, more, record = watch[1], {}, false, false
    local status = status_of(id)
    if watch[2] then entries, more = page(log_key(id), watch[2], request.size) end
    if status ~= 'PENDING' and status ~= 'STARTED' and call('STRLEN', record_key(id)) <= SMALL_RECORD then
      record = call('GET', record_key(id))
      spend(record and #record or 0)
    end
    rows[i] = { status or record and 'UNKNOWN' or false, record, entries, more }
    if is_spent() then break end
  end
  return rows
end

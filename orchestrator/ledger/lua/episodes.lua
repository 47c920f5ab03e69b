-- Episodes. A turn is a rollout, whose log is kept until some process has copied its tokens into the episode.

do -- Lua allows the script 200 locals at once, and no other file needs these.

local MAX_RUNNING_TURNS = 64
local UNCOPIED, COPIED, ANSWERED = 0, 1, 2

local function uncopied_turns(id)
  return call('ZRANGEBYSCORE', turns_key(id), UNCOPIED, UNCOPIED)
end

local function has_ended(id)
  return call('HEXISTS', episode_key(id), 'ended') == 1
end

-- An episode's life counts from its last turn, so it must first outlast any turn that may still be running. The
-- coordinator ends it when that is over, and it goes to the archive once it has all its turns' tokens.
local function renew_episode(id)
  local uncopied, lane = uncopied_turns(id), call('HGET', episode_key(id), 'line')
  local ttl = has_ended(id) and 0 or math.ceil(limit('episode_ttl') + (uncopied[1] and limit('rollout_timeout') or 0))
  if lane then hold(lane, id, ttl) end
  if has_ended(id) and not uncopied[1] then return retire_episode(id) end
  call('ZADD', EPISODES, now() + ttl * 1000, id)
  -- In Redis format 5 these keys expired by themselves.
  for _, key in ipairs({ episode_key(id), episode_log_key(id), turns_key(id) }) do call('PERSIST', key) end
  for _, turn in ipairs(uncopied) do
    call('SET', kept_key(turn), '', 'EX', ttl + OPERATION_TTL)
    if not is_log_held(turn) then call('EXPIRE', log_key(turn), ttl + OPERATION_TTL) end
  end
end

local function add_entry(id, entry)
  call('RPUSH', episode_log_key(id), entry)
  call('HINCRBY', episode_key(id), 'bytes', #entry)
end

-- The episode is refused unless there is `room` for it and for the rest of its group.
function commands.create_episode(request, settings)
  if call('EXISTS', episode_key(request.id)) == 1 then return 'done' end
  if is_full then return 'out of memory' end
  local open = call('ZCOUNT', EPISODES, now() + 1, '+inf')
  if open + request.room > limit('max_episodes') then return 'too many episodes' end
  call('HSET', episode_key(request.id), 'settings', settings, 'bytes', #settings)
  if request.lane then call('HSET', episode_key(request.id), 'line', request.lane) end
  renew_episode(request.id)
  return 'done'
end

-- A caller that has `start` entries gives the SHA-1 of its last one, since a restarted Redis may have lost entries
-- and gained others.
local function has_same_log(request)
  local start = request.start
  return start == 0 or redis.sha1hex(call('LINDEX', episode_log_key(request.id), start - 1) or '') == request.last
end

-- Answers the settings, whether the episode has ended, the index of a page of its log, that page, whether more follow,
-- and the turns that wait to be copied. A reader whose log differs is sent back to the beginning.
function commands.read_episode(request)
  local id, start = request.id, request.start
  if call('EXISTS', episode_key(id)) == 0 then return false end
  if not has_same_log(request) then start = 0 end
  local entries, more = page(episode_log_key(id), start, request.size)
  local finished = {}
  for _, turn in ipairs(uncopied_turns(id)) do
    if not call('ZSCORE', OPEN, turn) then finished[#finished + 1] = turn end
  end
  return { start == 0 and call('HGET', episode_key(id), 'settings'), has_ended(id), start, entries, more, finished }
end

-- The entry copies from earlier turns, so its caller must know them all.
function commands.open_turn(request, entry)
  local id = request.id
  if call('EXISTS', episode_key(id)) == 0 then return 'unknown' end
  if call('ZSCORE', turns_key(id), request.turn) then return 'done' end
  if has_ended(id) then return 'ended' end
  if request.parent and tonumber(call('ZSCORE', turns_key(id), request.parent)) ~= ANSWERED then return 'lost' end
  if not has_same_log(request) then return 'lost' end
  if call('ZCARD', turns_key(id)) > request.turns then return 'behind' end
  if call('HGET', episode_key(id), 'bytes') + #entry > limit('max_episode_bytes') then return 'too many bytes' end
  if #uncopied_turns(id) >= MAX_RUNNING_TURNS then return 'too many turns' end
  call('ZADD', turns_key(id), UNCOPIED, request.turn)
  add_entry(id, entry)
  renew_episode(id)
  return 'done'
end

local function pieces_stored(request)
  return tonumber(call('HGET', episode_key(request.id), 'pieces:' .. request.turn)) or 0
end

-- Stores the next piece of a turn's tokens. Every process cuts the same pieces, so one may go on where another died.
function commands.add_piece(request, piece)
  local stage = tonumber(call('ZSCORE', turns_key(request.id), request.turn))
  if stage ~= UNCOPIED or request.index ~= pieces_stored(request) then return end
  call('HINCRBY', episode_key(request.id), 'pieces:' .. request.turn, 1)
  add_entry(request.id, piece)
end

-- Stores the rest of a turn's tokens, unless another process has. Only the process that serves the agent has an `answer`.
function commands.close_turn(request, drawn, answer)
  local id, turn = request.id, request.turn
  if call('EXISTS', episode_key(id)) == 0 then return 'unknown' end
  local stage = tonumber(call('ZSCORE', turns_key(id), turn))
  if not stage then return 'lost' end
  if stage == UNCOPIED then
    if pieces_stored(request) < request.pieces then return 'lost' end
    call('HDEL', episode_key(id), 'pieces:' .. turn)
    call('ZADD', turns_key(id), COPIED, turn)
    add_entry(id, drawn)
    call('DEL', kept_key(turn))
    retire_log(turn, true)
  end
  if answer and stage ~= ANSWERED and not has_ended(id) then
    call('ZADD', turns_key(id), ANSWERED, turn)
    add_entry(id, answer)
  end
  renew_episode(id)
  return 'done'
end

-- Takes back the answer of a turn whose reply could not be sent. An ended episode stays as its trainer has read it.
function commands.unanswer_turn(request, entry)
  local id, turn = request.id, request.turn
  if tonumber(call('ZSCORE', turns_key(id), turn)) == ANSWERED and not has_ended(id) then
    call('ZADD', turns_key(id), COPIED, turn)
    add_entry(id, entry)
  end
  return 'done'
end

-- Answers the running turns that it has aborted.
function commands.end_episode(request)
  local id, closed = request.id, {}
  if call('EXISTS', episode_key(id)) == 0 then return closed end
  call('HSET', episode_key(id), 'ended', 1)
  local unanswered = call('ZRANGEBYSCORE', turns_key(id), UNCOPIED, COPIED)
  if unanswered[1] then call('SET', 'regatta:unanswered:' .. id, cjson.encode(unanswered), 'EX', OPERATION_TTL) end
  for _, turn in ipairs(uncopied_turns(id)) do
    if call('ZSCORE', OPEN, turn) and close(turn, 'abort') then closed[#closed + 1] = turn end
  end
  renew_episode(id)
  return closed
end

end

-- Every key of Redis format 1, and the helpers that the other files share.
-- The files of this folder are joined into one script. ARGV[1] names a command, ARGV[2] holds its small arguments
-- as JSON, and large strings follow so that they are never escaped.

local function record_key(id) return 'celery-task-meta-' .. id end -- Celery's result record: the truth about a task
local function ticket_key(id) return 'regatta:ticket:' .. id end -- hash, from acceptance until callbacks have run:
--   name, message    the task's name and its Celery message, which is sent again if it gets lost
--   order, accepted  its place in the order of acceptance, and the time of that in ms
--   queue            where it waits, or
--   holder, claim    who has it, and the token without which nothing can be written for it
--   closed           why it may make no more progress: abort, timeout, poisoned, revoked or ended
--   strikes          engines that died with it since it last saved progress
--   effect           what an operation wrote to the fleet state
--   alias, stream    a rollout's request_id, and whether somebody follows its progress
local function log_key(id) return 'regatta:log:' .. id end -- list: a rollout's saved chunks
local function queued_key(queue) return 'regatta:queued:' .. queue end -- zset by order: tickets that wait there
local function held_key(holder) return 'regatta:held:' .. holder end -- set: tickets that it has claimed
local function lost_key(holder) return 'regatta:lost:' .. holder end -- list: claims taken from it since its last sync
local function alias_key(alias) return 'regatta:alias:' .. alias end -- set: open rollouts with that request_id
local function operation_key(id) return 'regatta:operation:' .. id end -- hash: an operation's line in the history

local ORDER = 'regatta:order' -- counter of acceptances
local OPEN = 'regatta:open' -- zset by order: rollouts that are not closed
local BEGUN = 'regatta:begun' -- set: those of them that a worker has taken
local DEADLINES = 'regatta:deadlines' -- zset by ms: tickets that are not closed
local HISTORY = 'regatta:history' -- list of operation ids, newest first
local STATE = 'regatta:state' -- hash: json (a FleetState), and its stamp and admits
local CONFIG = 'regatta:config' -- hash from the coordinator: format, model (a ModelInfo) and the limits below
--    regatta:files, a hash from the coordinator too: the model's configuration, tokenizer and chat template
local LEADER = 'regatta:leader' -- the leading coordinator's term; expires with its lease
local SERVER = 'regatta:server' -- the run_id of the Redis process that the leader last saw
local LEASES = 'regatta:leases' -- zset by expiry in ms: workers that are not fenced
local WORKERS = 'regatta:workers' -- hash: each one's WorkerReport
local TRIALS = 'regatta:trials' -- hash: the suspect rollout that a worker is running alone
local LOADS = 'regatta:loads' -- zset by sequences: workers that have room
local METRICS = 'regatta:metrics' -- hash: counters and histogram buckets

local CHANGED = 'regatta:changed' -- channel: a task id whose record ended or whose followed log grew
local WAKE = 'regatta:wake' -- channel: the state changed. With ':<worker>', that worker lost a claim
local ACKS = 'regatta:acks' -- channel: a worker's report changed in a way that operations wait for

local ROLLOUTS, CONTINUED, CONTROL, ENDED = 'rollouts', 'rollouts.continued', 'control', 'control.ended'
local GENERATE = 'regatta.generate'
local COORDINATOR = 'coordinator' -- the holder of whatever the leader has claimed
local HISTORY_LENGTH = 200
local OPERATION_TTL = 86400

-- These hold until a coordinator has published its own.
local LIMITS = { lease = 5, max_queued = 20000, result_ttl = 3600, rollout_timeout = 21600 }

local call = redis.call
local commands = {}

local function limit(name)
  return tonumber(call('HGET', CONFIG, name)) or LIMITS[name]
end

local clock
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

-- Kombu keeps a list for each priority, which a stock Celery app may use.
local function lists_of(queue)
  return { queue, queue .. '\6\22' .. 3, queue .. '\6\22' .. 6, queue .. '\6\22' .. 9 }
end

-- Counts a value in the first bucket of 1, 2.5, 5, 10, 25... thousandths that holds it.
local function observe(name, value)
  local bound = 0
  for step = 0, 29 do
    if value <= bound then break end
    bound = ({ 1, 2.5, 5 })[step % 3 + 1] * 10 ^ math.floor(step / 3) / 1000
  end
  call('HINCRBY', METRICS, name .. '|' .. bound, 1)
  call('HINCRBYFLOAT', METRICS, name .. '|sum', value)
end

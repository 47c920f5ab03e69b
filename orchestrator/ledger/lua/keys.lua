-- Every key of Redis format 8, and the helpers that the other files share.
-- Some stored names are older than the code's words: `line` is a lane, and `arithmetic` is a compute dtype.
-- The files of this folder are joined into one script. ARGV[1] names a command, ARGV[2] holds its small arguments
-- as JSON, and large strings follow so that they are never escaped.
-- formats.py describes the earlier formats.

local function record_key(id) return 'celery-task-meta-' .. id end -- Celery's result record: the truth about a task
local function ticket_key(id) return 'regatta:ticket:' .. id end -- hash, from acceptance until callbacks have run:
--   name, message    the task's name and its Celery message, which is sent again if it gets lost
--   prompt, size     a rollout's packed prompt, which its message leaves out, and the bytes that it takes while queued
--   order, accepted  its position in the order of acceptance, and the time of acceptance in ms
--   queue            the queue that it waits in; absent while all of it is claimed
--   priority         only on a stock Celery app's task: 0, 3, 6 or 9, which is served last
--   rank, place      a rollout's own priority, and its score in its subqueue; see subqueues.lua
--   subqueue         the name of that subqueue, while it is in it
--   digest           identifies a rollout's policy, salt and prompt in LENGTHS
--   holder, claim    the worker or coordinator that may end it, and the claim id that its writes must carry
--   parts            JSON: the claims of the workers that draw a rollout's samples; see parts.lua
--   started          when in ms a worker or the coordinator first claimed a rollout
--   announcer        the claim whose holder has sent Celery's events for its start; a holder's death clears this
--   parts_made       how many parts it has had
--   next:<claim>     the index that a part's next log entry carries
--   unplaced, blank  JSON: the samples that wait in the queue, unless all do; and whether none of those has a token
--   passed           when in ms a worker first left it to a peer with more room
--   mask_room        how many more ids its sampling masks may hold
--   closed           why it may make no more progress: abort, timeout, revoked, ended (its record is terminal),
--                    poisoned (engines kept crashing while it ran alone), unfit (no worker can hold it any more)
--                    or arithmetic (no worker has the compute dtype that drew its tokens), 'no policy', 'not pinned'
--                    or sampling_mask
--   policy, line     the ids of a rollout's policy, and of its lane; absent for the default
--   parked_from      the queue that it returns to when its policy resumes, or its lane is loaded again
--   offered_to       the worker that a session's rollout is or was offered to; see sessions.lua
--   arithmetic       the compute dtype that drew a rollout's saved tokens; release 0.1 stored none
--   unarchived       set on a rollout that stays out of the backlog
--   stranded         since when no worker has been able to continue it; saving a token clears this
--   lean             set if it was closed while Redis was short of memory, so that its ending must free some
--   endings          how many times a holder has begun to build its result
--   ending_claim     the claim that `endings` counted last, so that a call repeated after a lost reply counts once
--   strikes          its crash count: how many engines died while they held it, since it last saved a token
--   effect           JSON that an operation stores when it changes the fleet state, so that it does so only once
--   tags             a digest of each of a rollout's tags, by which an abort finds it
--   alias, stream    a rollout's request_id, and whether a caller reads its log, which then outlives the ticket
--   ttl              the seconds that its record lasts after the release, if its caller has read it or has left
--   next_task, next_message, next_pending, next_prompt: a task that uses the id again, and waits for the release
local function log_key(id) return 'regatta:log:' .. id end -- list: a rollout's tokens; see protocol/log_format.py
local function ended_key(id) return 'regatta:ended:' .. id end -- hash for a rollout in the backlog: some fields of
--   its ticket, its `size` with the log, when it `ended` in ms, the record of its `failure`, whether the archiver
--   has `taken` it, and why it was `given_up` after that; see backlog.lua. If its id is used again, it and its log move
--   to another name, and it keeps the `id`. An episode's entry is named '\6episode:<id>', and has its settings as
--   `message`, its id as `alias`, the number of its log's `entries`, and whether it `expired`
local function draft_key(name) return 'regatta:draft:' .. name end -- a large record while it arrives in pieces
local function queued_key(queue) return 'regatta:queued:' .. queue end -- zset by priority and order: its tickets
local function subqueues_key(queue) return 'regatta:subqueues:' .. queue end -- zset by priority: their names
local function subqueue_key(queue, name) return 'regatta:subqueue:' .. queue .. ':' .. name end -- zset by place
local function held_key(holder) return 'regatta:held:' .. holder end -- set: a holder's claimed task ids
local function lost_key(holder) return 'regatta:lost:' .. holder end -- list: claim ids lost since a worker's last sync
-- Kombu takes each of the next two names for one of a queue's priorities, and so delivers its messages as that queue's.
local function accepted_key(queue, priority) -- list: a queue's messages, or its signals that rollouts wait
  return queue .. '\6\22accepted' .. (priority and priority ~= '0' and '.' .. priority or '')
end
local function offers_key(worker) return 'rollouts\6\22' .. worker end -- list: the messages on offer to a worker
local function alias_key(alias) return 'regatta:alias:' .. alias end -- set: open rollouts with that request_id
local function operation_key(id) return 'regatta:operation:' .. id end -- hash: an operation's history entry
local function episode_key(id) return 'regatta:episode:' .. id end -- hash: settings, bytes, ended, expired, pieces:<turn>,
--   and the `line` that it holds
local function episode_log_key(id) return 'regatta:episode_log:' .. id end -- list; see protocol/episodes.py
local function turns_key(id) return 'regatta:turns:' .. id end -- zset by stage: the task ids of an episode's turns
local function holds_key(lane) return 'regatta:holds:' .. lane end -- zset by expiry in ms: who holds it; see lanes.lua
local function kept_key(id) return 'regatta:kept:' .. id end -- while this lives, an episode needs that log

local ORDER = 'regatta:order' -- counter of acceptances
local OPEN = 'regatta:open' -- zset by order: rollouts that are not closed
local BEGUN = 'regatta:begun' -- set: open rollouts that a worker has claimed at some point
local OPEN_BY_LANE = 'regatta:open_by_line' -- hash: the number of open rollouts of each lane but the default policy's
local PARKED = 'regatta:parked' -- set: the ids of the policies and the held lanes that may have parked rollouts
local UNLOADED_BY = 'regatta:unloaded_by' -- hash: by worker, as JSON, the held lanes that it has yet to load again
local UNLOADED = 'regatta:unloaded' -- hash: by lane, the number of those workers
local OFFERS = 'regatta:offers' -- zset by the offer's end in ms: rollouts that one worker is expected to claim
local SESSIONS = 'regatta:sessions' -- hash: by the digest of a session's id, the worker that served it last
local SESSION_USES = 'regatta:session_uses' -- zset by the time of their last claim in ms: the same digests
local ORDERING = 'regatta:ordering' -- hash: the last `place`; a count of `turns`, and by subqueue its last one; since
--   when and how often the oldest has been `outranked`; the count of `lengths` so far, and their logarithms' `mean`
local LENGTHS = 'regatta:lengths' -- hash: by a prompt's digest, the base-2 logarithm of its last longest sample
local LENGTH_USES = 'regatta:length_uses' -- zset, oldest first: the same digests
local DEADLINES = 'regatta:deadlines' -- zset by deadline in ms: tickets that are not closed
local QUEUED_BYTES = 'regatta:queued_bytes' -- the sum of `size` over the tickets that are in `rollouts` or parked
local WAS_FULL = 'regatta:was_full' -- exists for a while after Redis was last seen at its maxmemory
local PROBE = 'regatta:probe' -- never exists; a write to it shows whether Redis accepts writes
local EVICTED = 'regatta:evicted' -- the number of keys that this Redis process had evicted when it was last asked
local DAMAGED = 'regatta:damaged' -- exists from an eviction until its repair, whose cursor it holds; see fitness.lua
local EPISODES = 'regatta:episodes' -- zset by expiry in ms: episodes that the backlog has not been given
local BACKLOG = 'regatta:backlog' -- list, oldest first: the ended rollouts and episodes that the archive lacks
local BACKLOG_BYTES = 'regatta:backlog_bytes' -- the sum of their sizes
--    regatta:backlog_wait, a hash: the leader's `term`, and `since` when in ms it has archived nothing of the backlog
--    regatta:waiting_scores, a zset by order: the tasks whose scores the archive does not have yet
--    regatta:scores:<task>, a hash for each of those: its `message` and `target`, and an episode's `unanswered`, `group`
--    regatta:unanswered:<episode>, JSON for a day: the turns that an ended episode never answered, if it has any
local MISSED = 'regatta:missed' -- hash: by cause, the number of rollouts that the archive has missed
local MISSED_IDS = 'regatta:missed_ids' -- list, newest first: the ids and aliases of the latest of them
local ARCHIVE = 'regatta:archive' -- JSON from the coordinator: the archive's size, and its fault if it has one
local POLICY_HEALTH = 'regatta:policy_health' -- JSON from the coordinator: the figures of the newest versions
local HISTORY = 'regatta:history' -- list of operation ids, newest first
local STATE = 'regatta:state' -- hash: json (a FleetState), with copies of its stamp and admits for the script
local LANES = 'regatta:lines' -- hash: what the script needs to know of the state's policies; see lanes.lua
local CONFIG = 'regatta:config' -- hash from the coordinator: format, model (a ModelInfo), its name, the limits below
--    regatta:files, a hash from the coordinator too: the model's configuration, tokenizer and chat template
--    regatta:progress, a hash that expires: the phase and bytes of each long start, upload or update (progress.py)
--    regatta:pulled:<hash>, strings that expire: the folder that slime's /pull_weights named (pulls.py)
local TERM = 'regatta:term' -- the random id of the last coordinator to take the lead, which its writes must carry
local LEADER = 'regatta:leader' -- that coordinator's lease. Once it has expired, another may take the lead
local SERVER = 'regatta:server' -- the run_id of the Redis process that the leader last saw
local LEASES = 'regatta:leases' -- zset by expiry in ms: workers that are not fenced
local WORKERS = 'regatta:workers' -- hash: each worker's WorkerReport
local ISOLATED = 'regatta:trials' -- hash: by worker, the rollout that it runs alone after crashes
local ROOMS = 'regatta:rooms' -- zset by their number: workers that have free slots
local CROWDED = 'regatta:crowded' -- zset by their least urgent priority: workers that have no free slot
local METRICS = 'regatta:metrics' -- hash: counters and histogram buckets; 'retired|' sums workers that left

local CHANGED = 'regatta:changed' -- channel: a task id whose record ended or whose streamed log began
local WAKE = 'regatta:wake' -- channel: the state changed. With ':<worker>', that worker lost a claim, and
--   with ':archiver', a reader waits for the backlog
local ACKS = 'regatta:acks' -- channel: a worker's report changed in a way that operations wait for
--    regatta:api:<database>:<host> <URL>, channels that carry nothing: one for each running API (addresses.py)

-- script.py puts the queues' names, GENERATE, queue_for and DEFAULT_LIMITS before this file.
local COORDINATOR = 'coordinator' -- the holder of whatever the leader has claimed
local HISTORY_LENGTH = 200
local OPERATION_TTL = 86400
local STRANDED_LEASES = 3 -- how long a rollout waits for a worker that can continue it

local call = redis.call
local commands = {}

local function field(id, name)
  return call('HGET', ticket_key(id), name)
end

local function fields(id, ...)
  return unpack(call('HMGET', ticket_key(id), ...))
end

local function limit(name)
  return tonumber(call('HGET', CONFIG, name)) or DEFAULT_LIMITS[name]
end

-- Redis serves nobody else during a call. So a command that works through a list counts its cost, in bytes read or the
-- equivalent, and stops when this allowance is spent. Its caller then calls again.
local allowance = 2 ^ 21
local TICKET_COST, SCAN_COST = 2 ^ 14, 64 -- for changing one ticket, and for passing one message in a queue

local function spend(cost)
  allowance = allowance - cost
end

local function is_spent()
  return allowance <= 0
end

-- Redis's reason for refusing writes, if it has one. main.lua sets both before it runs a command.
local write_refusal, is_full = false, false

local function is_short_of_memory()
  return call('EXISTS', WAS_FULL) == 1
end

local clock = nil
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

-- A stock Celery app pushes to a list for each priority; see intake.lua.
local function intake_of(queue)
  return { queue, queue .. '\6\22' .. 3, queue .. '\6\22' .. 6, queue .. '\6\22' .. 9 }
end

-- Adds a value to a histogram, whose buckets have the upper bounds 0, 0.001, 0.0025, 0.005, 0.01 and so on.
local function observe(name, value)
  local bound = 0
  for step = 0, 29 do
    if value <= bound then break end
    bound = ({ 1, 2.5, 5 })[step % 3 + 1] * 10 ^ math.floor(step / 3) / 1000
  end
  call('HINCRBY', METRICS, name .. '|' .. bound, 1)
  call('HINCRBYFLOAT', METRICS, name .. '|sum', value)
end

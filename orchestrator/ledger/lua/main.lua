-- Runs the command that ARGV[1] names.

-- Runs the plain commands of `Connection.write`. Their words follow in ARGV, and `sizes` says how many each has.
function commands.write(request)
  local first = 3
  for _, size in ipairs(request.sizes) do
    call(unpack(ARGV, first, first + size - 1))
    first = first + size
  end
end

local request = cjson.decode(ARGV[2])
local unfit = unfitness(ARGV[1], request.database)
if unfit then return redis.error_reply('UNFIT ' .. unfit) end

-- At its maxmemory Redis refuses a script's first write if that could take memory, and none of the later ones. Leases,
-- operations and endings must go on, since only they can free memory. So the script then begins with a deletion, and
-- its commands limit growth themselves: no rollout is accepted, and engines stop drawing tokens.
-- A stuck backlog of the archive is trimmed first. Redis does not count as full if only that backlog fills it.
local probed = redis.pcall('SET', PROBE, '', 'XX')
write_refusal = type(probed) == 'table' and probed.err or false
is_full = write_refusal and string.find(write_refusal, 'OOM', 1, true) ~= nil
if is_full and type(redis.pcall('DEL', PROBE)) == 'number' then
  local is_backlog_to_blame = backlog_bytes() > 0 and spare_memory() > 0
  if call('EXISTS', DAMAGED) == 0 then trim_backlog() end
  if is_backlog_to_blame then write_refusal, is_full = false, false else call('SET', WAS_FULL, 1, 'EX', 30) end
end

return commands[ARGV[1]](request, ARGV[3], ARGV[4], ARGV[5], ARGV[6])

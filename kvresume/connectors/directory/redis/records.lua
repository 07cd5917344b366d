-- The directory is two keys: a hash of records, and a sorted set that indexes them by name order.
-- A record's index entries follow from the record alone, so put() keeps the two in step.
-- docs/format.md describes both.

local RECORDS, INDEX = KEYS[1], KEYS[2]
local request = cmsgpack.unpack(ARGV[1])
local INFINITY = math.huge

-- Every engine waits while a script runs. So a script counts its work, and each loop that can be
-- long ends once that is spent. It then sets has_more, and the caller goes on in another script.
-- A unit of work is a few microseconds: about what one index entry takes to write.
local MAX_WORK = 2500
local work, has_more = 0, false

local function is_spent() return work >= MAX_WORK end

local function digits(count) return string.format("%012d", count) end
local function size_digits(bytes) return string.format("%020d", bytes) end
local function stamp(seconds) return string.format("%020.6f", math.max(math.min(seconds, 1e12), 0)) end
local function short(key) return string.sub(key, 1, 32) end
local function id_in(entry) return string.sub(entry, -32) end

local function tokens_in(entry) return tonumber(string.sub(entry, -44, -33)) end

-- A tenant is named by half of its salt's digest. Its own entries repeat those for eviction.
local UNSALTED = string.rep("-", 32)
local function tenant_of(head) return head.salt and short(head.salt) or UNSALTED end
local function of(tenant) return tenant and "of:" .. tenant or "" end
local counts_tenants = true  -- false only for a tool that changes a directory of format 1

local function server_time()
  local time = redis.call("TIME")
  return time[1] + time[2] / 1e6
end

local function range(command, from, to, limit)
  local entries = redis.call(command, INDEX, from, to, "LIMIT", 0, limit)
  work = work + 2 + #entries / 4
  return entries
end

local function first(prefix, limit, from)
  return range("ZRANGEBYLEX", from or "[" .. prefix, "(" .. prefix .. "~", limit)
end

local function last(prefix, limit)
  return range("ZREVRANGEBYLEX", "(" .. prefix .. "~", "[" .. prefix, limit)
end

-- Entries that start with a stamp, up to a time.
local function before(prefix, seconds, limit)
  return range("ZRANGEBYLEX", "[" .. prefix, "(" .. prefix .. stamp(seconds), limit)
end

local function after_stamp(entry) return string.sub(entry, string.find(entry, ":") + 21) end

local function get(kind, name)
  local packed = redis.call("HGET", RECORDS, kind .. ":" .. name)
  work = work + 2 + (packed and #packed / 128 or 0)
  return packed and cmsgpack.unpack(packed) or nil
end

-- A long checkpoint's parts are in several records, which parts.py cuts. head.last_chunk is the
-- number of the last one.
local function chunk_name(id, number) return number > 0 and id .. ":" .. number or id end

-- Whether a checkpoint has pages that its children don't need, and nobody is reading or writing it.
local function is_free(head)
  return (head.kept > head.shared or head.has_state) and not head.writer and head.leases == 0
end

local ENTRIES = {}

function ENTRIES.head(id, head, add)
  if head.parent then add("child:" .. head.parent .. digits(head.start) .. id) end
  if head.writer then
    add("writing:" .. head.writer .. id)
  elseif head.kept == head.tokens then
    add("end:" .. short(head.anchor) .. digits(head.tokens) .. short(head.key) .. tostring(head.has_state) .. id)
  end
  local own = head.is_counted and of(tenant_of(head))
  if own then add(own .. "length:" .. digits(head.kept) .. id) end
  if not is_free(head) then return end
  local function add_for_eviction(entry)
    add(entry)
    if own then add(own .. entry) end
  end
  add("age:" .. stamp(head.used) .. id)
  if next(head.claims) == nil then
    add_for_eviction((head.is_dead and "dead:" or "unclaimed:") .. stamp(head.used) .. id)
    return
  end
  -- An eviction score is the greater of due + doubt and, if idle, 2 * now - (due - doubt). Neither order
  -- changes with time, so the checkpoint with the highest score is at the end of one of them.
  local due, late, is_idle = INFINITY, -INFINITY, true
  for _, claim in pairs(head.claims) do
    due = math.min(due, claim.due + claim.doubt)
    late = math.max(late, claim.due - claim.doubt)
    is_idle = is_idle and claim.is_idle
  end
  add_for_eviction("due:" .. stamp(due) .. id)
  if is_idle then add_for_eviction("late:" .. stamp(late) .. id) end
end

function ENTRIES.parts(name, parts, add)
  local id = string.sub(name, 1, 32)
  for _, boundary in ipairs(parts.boundaries) do add("boundary:" .. short(boundary[1]) .. id) end
end

function ENTRIES.standing(who, expected, add)
  add("standing:" .. who)
  add("until:" .. stamp(expected.until_) .. who)
end

function ENTRIES.tenant(tenant, use, add) add("use:" .. size_digits(use.bytes) .. tenant) end
function ENTRIES.lease(who, _, add) add("lease:" .. who) end
function ENTRIES.engine(owner, engine, add) add("engine:" .. stamp(engine.expires) .. owner) end
function ENTRIES.trash(name, trash, add) add("trash:" .. stamp(trash.due) .. name) end

local function in_batches(command, words)
  for from = 1, #words, 2000 do
    redis.call(command, INDEX, unpack(words, from, math.min(from + 1999, #words)))
  end
end

local function replace(kind, name, record)
  local old, stale, added, removed = get(kind, name), {}, {}, {}
  if old then ENTRIES[kind](name, old, function(entry) stale[entry] = true end) end
  if record then
    ENTRIES[kind](name, record, function(entry)
      if not stale[entry] then added[#added + 1], added[#added + 2] = 0, entry end
      stale[entry] = nil
    end)
    redis.call("HSET", RECORDS, kind .. ":" .. name, cmsgpack.pack(record))
  else
    redis.call("HDEL", RECORDS, kind .. ":" .. name)
  end
  for entry in pairs(stale) do removed[#removed + 1] = entry end
  work = work + 4 + #removed + #added / 2
  in_batches("ZREM", removed)
  in_batches("ZADD", added)
  return old
end

-- What a head adds to its tenant's record: bytes, tokens and checkpoints.
local function counted(head)
  if not (head and head.is_counted) then return 0, 0, 0 end
  return head.bytes, head.kept - head.start, 1
end

local function count_for_tenant(old, new)
  local old_bytes, old_tokens, old_count = counted(old)
  local bytes, tokens, count = counted(new)
  if bytes == old_bytes and tokens == old_tokens and count == old_count then return end
  local tenant = tenant_of(new or old)
  local use = get("tenant", tenant) or {bytes = 0, tokens = 0, checkpoints = 0}
  use.bytes, use.tokens = use.bytes + bytes - old_bytes, use.tokens + tokens - old_tokens
  use.checkpoints = use.checkpoints + count - old_count
  replace("tenant", tenant, use.checkpoints > 0 and use or nil)
end

-- The sums follow from the heads, so undoing a write undoes them too.
local function write(kind, name, record)
  if kind ~= "head" then return replace(kind, name, record) end
  if record then record.is_counted = counts_tenants or nil end
  local old = replace(kind, name, record)
  local gain = (record and record.bytes or 0) - (old and old.bytes or 0)
  if gain ~= 0 then redis.call("HINCRBY", RECORDS, "bytes", string.format("%d", gain)) end
  count_for_tenant(old, record)
  return old
end

-- Redis has no rollback, so a call keeps what it overwrote.
local journal, unlisted_manifests, unlisted_objects = {}, {}, {}

local function put(kind, name, record)
  journal[#journal + 1] = {kind, name, write(kind, name, record)}
end

local function roll_back(to)
  for index = #journal, to + 1, -1 do
    write(journal[index][1], journal[index][2], journal[index][3])
    journal[index] = nil
  end
  unlisted_manifests, unlisted_objects = {}, {}
end

local function used_bytes() return tonumber(redis.call("HGET", RECORDS, "bytes")) end

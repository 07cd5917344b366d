-- The calls that change the tree. Each is atomic, leaves a valid tree even if it has more to do,
-- and is safe to repeat if its reply was lost.

local WRITES = {}

-- The objects of an engine that died before deleting them are deleted by another.
local function discard(name, trash)
  trash.due = server_time() + request.trash_seconds
  put("trash", name, trash)
end

-- Takes due trash, and returns its index entries. It doesn't read their records, which can be large.
function WRITES.take_trash()
  local taken, due = {}, stamp(server_time() + request.trash_seconds)
  for index, entry in ipairs(before("trash:", request.is_all and INFINITY or server_time(), request.limit)) do
    taken[index] = {after_stamp(entry), "trash:" .. due .. after_stamp(entry)}
    redis.call("ZREM", INDEX, entry)
    redis.call("ZADD", INDEX, 0, taken[index][2])  -- it comes back unless it is settled
  end
  return taken
end

function WRITES.settle_trash()
  for _, entry in ipairs(request.entries) do
    redis.call("ZREM", INDEX, entry)
    redis.call("HDEL", RECORDS, "trash:" .. after_stamp(entry))
  end
  return true
end

function WRITES.lease()
  local id, who = request.id, own(request.holder)
  local head, lease = get("head", id), get("lease", who) or {}
  if not head or head.kept < request.tokens or (request.needs_state and not head.has_state) then
    return false
  end
  head.leases, lease[id] = head.leases + (lease[id] and 0 or 1), true
  touch(head)
  claim_for_request(id, head, false, request.tokens == head.tokens)
  put("lease", who, lease)
  put("head", id, head)
  return true
end

function WRITES.release()
  release(own(request.holder))
  return true
end

-- Returns how many of the updates it applied.
function WRITES.apply_updates()
  for index, update in ipairs(request.updates) do
    local who = own(update.conversation)
    if update.has_ended then supersede(who, 2 ^ 53) end
    if update.expected then expect(who, update.expected) else forget(who) end
    if is_spent() then return index end
  end
  return #request.updates
end

local function claim_as_latest(id, is_whole)
  supersede(own(request.conversation), request.before_turn)
  local head = get("head", id)
  claim_for_request(id, head, true, is_whole)
  touch(head)
  put("head", id, head)
end

function WRITES.reuse()
  if get("head", request.id) then claim_as_latest(request.id, request.is_whole) end
  return true
end

-- Returns the bytes that it lacks, or -1 if its parent is gone, and the victim to go on with.
-- If there is more to evict, the checkpoint stays listed with the room that it has so far: others
-- can't take that room or its parent, and needn't evict for the rest.
function WRITES.reserve()
  local id, head, mark = request.id, request.head, #journal
  local size_bytes, capacity, earlier = head.bytes, capacity_bytes(), get("head", id)
  if head.parent then
    local parent = get("head", head.parent)
    if not parent or parent.kept < head.start then return {-1, ""} end
    parent.shared = math.max(parent.shared, head.start)
    put("head", head.parent, parent)
  end
  local limit_bytes = math.max(capacity, used_bytes())  -- a store that is over a lowered cap mustn't grow
  local saver = {tenant = tenant_of(head), cap_bytes = request.tenant_cap_bytes}
  local held_bytes = saver.cap_bytes and tenant_bytes(saver.tenant)
  if held_bytes then  -- a tenant that is over a lowered cap shrinks by the size of each save
    saver.limit_bytes = earlier and earlier.limit_bytes or math.max(saver.cap_bytes, held_bytes - size_bytes)
  end
  head.writer, head.kept, head.shared, head.leases, head.claims = request.owner, head.tokens, 0, 0, {}
  touch(head)
  put("head", id, head)
  claim_as_latest(id, true)
  forget_overdue()
  local expected = get("standing", own(request.conversation))
  local min_score = expected and score(expected, true) or INFINITY
  local lacking_bytes, others_bytes = size_bytes - capacity, 0
  if lacking_bytes <= request.may_lack_bytes then  -- else even an empty store is too small
    lacking_bytes, others_bytes = make_room(capacity, min_score, saver)
  end
  -- What this script has evicted can't be put back once it has ended.
  local needed_bytes = lacking_bytes - others_bytes - request.may_lack_bytes
  has_more = has_more and (earlier ~= nil or might_free(needed_bytes, min_score))
  if has_more then
    local over_cap_bytes = held_bytes and tenant_bytes(saver.tenant) - math.max(saver.cap_bytes, held_bytes) or 0
    lacking_bytes = math.max(used_bytes() - limit_bytes, over_cap_bytes, 0)
    head = get("head", id)
    head.bytes, head.limit_bytes = size_bytes - lacking_bytes, saver.limit_bytes
    put("head", id, head)
  elseif lacking_bytes > request.may_lack_bytes then
    roll_back(mark)
    if earlier then trim(id, earlier, INFINITY) end
  end
  return {lacking_bytes, half_cut_id or ""}
end

function WRITES.shorten()
  local head = get("head", request.id)
  if head then
    for _, field in ipairs({"anchor", "tokens", "key", "bytes"}) do head[field] = request.head[field] end
    head.kept = head.tokens
    put("head", request.id, head)
  end
  return true
end

-- Adds one chunk of its parts, and publishes it with the last. A large manifest is already there.
function WRITES.publish()
  local id, head = request.id, get("head", request.id)
  if not head or not head.writer then return head ~= nil end
  if head.kept < head.tokens then return false end  -- its removal has begun
  if request.number > 0 or not request.is_last then head.last_chunk = request.number end
  if request.is_last then head.writer = nil end
  put("parts", chunk_name(id, request.number), request.parts)
  put("head", id, head)
  if #ARGV[2] > 0 then redis.call("HSET", RECORDS, "manifest:" .. id, ARGV[2]) end
  return true
end

-- Writes one chunk of parts that are in one large record, and so already in the index. The first
-- chunk comes last, and takes that record's place. Nothing trims the checkpoint until then.
function WRITES.split()
  local head = get("head", request.id)
  if not head or head.last_chunk then return false end
  redis.call("HSET", RECORDS, "parts:" .. chunk_name(request.id, request.number), cmsgpack.pack(request.parts))
  if request.number == 0 then
    head.last_chunk = request.last_chunk
    put("head", request.id, head)
  end
  return true
end

-- An unpublished checkpoint lists no objects yet, so all that it could have written go in the trash.
local function give_up(id, head)
  trim(id, head, INFINITY)
  if head.writer and not get("head", id) then discard(id, {ranks = head.ranks, pages = head.pages}) end
end

-- Removes a stack of checkpoints with their descendants, children first. Returns the rest of the stack.
function WRITES.drop()
  local line = request.line
  repeat
    local id = line[#line]
    local head, entry = get("head", id), last("child:" .. id, 1)[1]
    local child = head and entry and get("head", id_in(entry))
    if not head then
      unlisted_manifests[#unlisted_manifests + 1] = id  -- a large one is written apart from its head
      line[#line] = nil
    elseif child and child.start > head.start then  -- so a damaged record can't make a loop
      line[#line + 1] = id_in(entry)
    else
      head.shared = 0
      give_up(id, head)
    end
  until #line == 0 or is_spent()
  return line
end

function WRITES.retire()
  trim_each(function()
    local head = get("head", request.id)
    return head and is_free(head) and request.id
  end)
  return true
end

function WRITES.expire()
  trim_each(function()
    local entry = before("age:", request.now - request.lifetime_seconds, 1)[1]
    return entry and id_in(entry)
  end)
  return true
end

-- Ends one lease or expected return of an engine, or trims one unfinished save. False if none is left.
local function reap_one(owner)
  local entry = first("lease:" .. owner, 1)[1]
  if entry then release(string.sub(entry, #"lease:" + 1)) return true end
  entry = first("standing:" .. owner, 1)[1]
  if entry then forget(string.sub(entry, #"standing:" + 1)) return true end
  entry = first("writing:" .. owner, 1)[1]
  if not entry then return false end
  give_up(id_in(entry), get("head", id_in(entry)))
  return true
end

local function reap(owner)
  repeat has_more = reap_one(owner) until not has_more or is_spent()
  put("engine", owner, has_more and {expires = 0, serial = 0} or nil)
end

-- Returns whether the store's size is one that the server's memory has set.
function WRITES.keep_up()
  local memory = not given_bytes() and request.memory
  if memory then fit(memory) end
  local is_fitted = not given_bytes() and capacity_bytes() == last_fit().bytes
  forget_overdue()
  local entry = request.may_reap and before("engine:", server_time(), 1)[1]
  if entry then
    reap(after_stamp(entry))
    has_more = true  -- another may be dead too
  elseif memory and is_fitted and is_full(memory) then
    -- A full server takes no saves, so none would evict. The health probers delete the pages.
    make_room(capacity_bytes(), -INFINITY, {})
    request.trash_seconds = 0
  end
  if not has_more then migrate_some() end
  return is_fitted
end

function WRITES.leave()
  reap(request.owner)
  return true
end

-- The calls of Tree, and the dispatch. Each is atomic, and safe to repeat if its reply was lost.

local MAX_REAPED = 512
local READS, WRITES, blobs = {}, {}, {}

local function brief(id)
  local head = get("head", id)
  return {id, head.tokens, head.key, head.conversation}
end

function READS.last_stored()
  local low, high, found = 0, #request.keys, {}
  while low < high do
    local middle = math.floor((low + high) / 2) + 1
    local entry = first("boundary:" .. short(request.keys[middle]), 1)[1]
    if entry then low, found = middle, {id_in(entry)} else high = middle - 1 end
  end
  return {low, {found[1] and brief(found[1])}}
end

function READS.ends()
  local ends = {}
  for _, anchor in ipairs(request.anchors) do
    local prefix = "end:" .. short(anchor)
    local entry = first(prefix, 1)[1]
    while entry do
      local count = tonumber(string.sub(entry, #prefix + 1, #prefix + 12))
      if count > request.max_tokens then break end
      ends[#ends + 1] = count
      entry = first(prefix, 1, "[" .. prefix .. digits(count + 1))[1]
    end
  end
  return ends
end

function READS.ending_at()
  local heads = {}
  for _, at in ipairs(request.ends) do
    local entry = first("end:" .. short(at[1]) .. digits(at[2]) .. short(at[3]) .. tostring(request.has_state), 1)[1]
    if entry then heads[#heads + 1] = brief(id_in(entry)) end
  end
  return heads
end

function READS.kept_tokens()
  local counts = {}
  for index, id in ipairs(request.ids) do counts[index] = (get("head", id) or {kept = 0}).kept end
  return counts
end

function READS.chain()
  local links, id, limit = {}, request.id, INFINITY
  local head = get("head", id)
  while head and head.start < limit do  -- so a damaged record can't make a loop
    links[#links + 1] = {id, head.start}
    id, limit = head.parent, head.start
    head = id and get("head", id)
  end
  return links
end

function READS.manifests()
  local bytes = 0
  for _, id in ipairs(request.ids) do
    local size = redis.call("HSTRLEN", RECORDS, "manifest:" .. id)
    local is_sent = size > 0 and size <= request.max_manifest_bytes
    bytes = bytes + (is_sent and size or 0)
    if bytes > request.max_chain_bytes then
      blobs = {}
      return false
    end
    blobs[#blobs + 1] = is_sent and redis.call("HGET", RECORDS, "manifest:" .. id) or ""
  end
  return true
end

-- One step of a scan over the heads: the next cursor, and for each head what describe() says.
local function scan(describe)
  local cursor, fields = unpack(redis.call("HSCAN", RECORDS, request.cursor, "MATCH", "head:*", "COUNT", 500))
  local rows = {}
  for index = 1, #fields, 2 do
    rows[#rows + 1] = describe(id_in(fields[index]), cmsgpack.unpack(fields[index + 1]))
  end
  return {cursor, rows}
end

function READS.listing()
  return scan(function(id, head)
    return not head.writer and {id, head.start, head.kept, head.bytes, head.model, head.salt or "",
      head.conversation, head.used, head.leases > 0} or nil
  end)
end

function READS.wanted_ids()
  return scan(function(id, head)
    if head.writer then return {id} end
    local ids = {}
    for index, object in ipairs(get("parts", id).objects) do ids[index] = object[1] end
    return ids
  end)
end

-- The objects of an engine that died before deleting them are deleted by another.
local function discard(name, trash)
  trash.due = server_time() + request.trash_seconds
  put("trash", name, trash)
end

function WRITES.take_trash()
  local taken = {}
  for _, entry in ipairs(before("trash:", request.is_all and INFINITY or server_time(), request.limit)) do
    local name = after_stamp(entry)
    local trash = get("trash", name)
    taken[#taken + 1] = {name, trash.ids or {}, trash.ranks or 0, trash.pages or 0}
    discard(name, trash)  -- it comes back unless it is settled
  end
  return taken
end

function WRITES.settle_trash()
  for _, name in ipairs(request.names) do put("trash", name, nil) end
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

function WRITES.tell()
  for _, news in ipairs(request.news) do
    local who = own(news.conversation)
    if news.has_ended then supersede(who, 2 ^ 53) end
    if news.standing then expect(who, news.standing) else forget(who) end
  end
  return true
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

function WRITES.reserve()
  local id, head, mark = request.id, request.head, #journal
  if head.parent then
    local parent = get("head", head.parent)
    if not parent or parent.kept < head.start then return {-1, {}} end
    parent.shared = math.max(parent.shared, head.start)
    put("head", head.parent, parent)
  end
  head.writer, head.kept, head.shared, head.leases, head.claims = request.owner, head.tokens, 0, 0, {}
  touch(head)
  put("head", id, head)
  claim_as_latest(id, true)
  forget_overdue()
  local standing = get("standing", own(request.conversation))
  local lacking_bytes = standing and make_room(rank(standing, true)) or make_room(INFINITY)
  if lacking_bytes > request.may_lack then roll_back(mark) end
  return {lacking_bytes, unlisted_objects}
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

function WRITES.publish()
  local head = get("head", request.id)
  if head and head.writer then
    head.writer = nil
    put("parts", request.id, request.parts)
    put("head", request.id, head)
    redis.call("HSET", RECORDS, "manifest:" .. request.id, ARGV[2])
  end
  return head ~= nil
end

function WRITES.drop()
  local family, seen = {get("head", request.id) and request.id}, {[request.id] = true}
  for _, id in ipairs(family) do  -- ipairs goes on into what is appended
    for _, entry in ipairs(first("child:" .. id, -1)) do
      local child = id_in(entry)
      if not seen[child] then family[#family + 1], seen[child] = child, true end
    end
  end
  for index = #family, 1, -1 do remove(family[index]) end
  return unlisted_objects
end

function WRITES.retire()
  local head = get("head", request.id)
  if head and is_free(head) then trim(request.id, INFINITY) end
  return unlisted_objects
end

function WRITES.expire()
  for _ = 1, request.limit do
    local entry = before("age:", request.now - request.lifetime_seconds, 1)[1]
    if not entry then break end
    trim(id_in(entry), INFINITY)
  end
  return unlisted_objects
end

-- Returns whether anything of the engine is left for another call.
local function reap(owner)
  local leases, standings = first("lease:" .. owner, MAX_REAPED), first("standing:" .. owner, MAX_REAPED)
  for _, entry in ipairs(leases) do release(string.sub(entry, #"lease:" + 1)) end
  for _, entry in ipairs(standings) do forget(string.sub(entry, #"standing:" + 1)) end
  for _, entry in ipairs(first("writing:" .. owner, -1)) do
    local head = get("head", id_in(entry))
    discard(id_in(entry), {ranks = head.ranks, pages = head.pages})
    remove(id_in(entry))
  end
  local is_left = math.max(#leases, #standings) == MAX_REAPED
  put("engine", owner, is_left and {expires = 0, serial = 0} or nil)
  return is_left
end

function READS.has_silent_engine() return #before("engine:", server_time(), 1) > 0 end

-- Returns whether it found a dead engine.
function WRITES.keep_up()
  forget_overdue()
  local entry = request.may_reap and before("engine:", server_time(), 1)[1]
  if entry then reap(after_stamp(entry)) end
  return not not entry
end

function WRITES.leave() return reap(request.owner) end

-- The server may have evicted one key, and then the other is of no use.
local function check_format()
  local format, marker = redis.call("HGET", RECORDS, "format"), first("format:", 1)[1]
  for _, found in pairs({format or nil, marker and string.sub(marker, #"format:" + 1)}) do
    if found ~= request.format then
      return "it has format " .. string.sub(found, 1, 20) .. ", and this release reads " .. request.format
    end
  end
  if format and marker then
    -- Looked for in another place, every page would seem damaged.
    local pages = redis.call("HGET", RECORDS, "pages")
    if pages == request.pages then return end
    return "its pages are in an adapter of type " .. string.sub(tostring(pages), 1, 40) ..
      ": give the same pages setting, or another name"
  end
  if redis.call("EXISTS", RECORDS, INDEX) > ((format or marker) and 1 or 0) then
    return "its keys are another program's"
  end
  if not request.may_create then return "it has no kvresume store of this name" end
  redis.call("UNLINK", RECORDS, INDEX)
  redis.call("HSET", RECORDS, "format", request.format, "pages", request.pages, "bytes", 0, "created", stamp(server_time()))
  redis.call("ZADD", INDEX, 0, "format:" .. request.format)
end

local function change()
  -- A call that its engine gave up on may still arrive, after the one that cleaned up for it.
  local engine = get("engine", request.owner)
  if engine and engine.serial >= request.serial then error("the call came too late", 0) end
  put("engine", request.owner, {expires = server_time() + request.life_seconds, serial = request.serial})
  local result = WRITES[request.call]()
  if #unlisted_objects > 0 then discard(own(request.serial), {ids = unlisted_objects}) end
  for _, id in ipairs(unlisted_manifests) do redis.call("HDEL", RECORDS, "manifest:" .. id) end
  return result
end

local refusal = check_format()
if refusal then return redis.error_reply("ERR " .. refusal) end
local succeeded, result = pcall(READS[request.call] or change)
if not succeeded then
  pcall(roll_back, 0)
  return redis.error_reply("ERR its directory failed: " .. tostring(type(result) == "table" and result.err or result))
end
return {cmsgpack.pack({result, used_bytes(), server_time(), redis.call("HGET", RECORDS, "created")}), blobs}

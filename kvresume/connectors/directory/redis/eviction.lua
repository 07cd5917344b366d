-- Makes room, tails before prefixes, by the same rules as the SQLite tree.

local CANDIDATES = 16
local MAX_CHUNK_BYTES = 2 ^ 16
local unsplit_id = false  -- a checkpoint whose parts the caller must cut into chunks first
local half_cut_id = request.half_cut_id or false  -- the last victim, if it has more chunks to lose

local function is_unsplit(id, head)
  return not head.last_chunk and redis.call("HSTRLEN", RECORDS, "parts:" .. id) > MAX_CHUNK_BYTES
end

local function is_cut_off(object, kept) return object[2] or object[3] >= kept end

-- For a checkpoint with no children, and no chunk but its first.
local function remove(id, head, parts)
  for _, object in ipairs(parts.objects) do unlisted_objects[#unlisted_objects + 1] = object[1] end
  unlisted_manifests[#unlisted_manifests + 1] = id
  put("parts", id, nil)
  put("head", id, nil)
  local parent = head.parent and get("head", head.parent)
  if not parent then return end
  local child = last("child:" .. head.parent, 1)[1]
  parent.shared = child and tokens_in(child) or 0
  if not head.is_dead then  -- inherited claims: the parent takes over the claims and the last use
    parent.is_dead, parent.used = false, math.max(parent.used, head.used)
    for who, claim in pairs(head.claims) do
      if not parent.claims[who] then add_claim(head.parent, parent, who, claim) end
    end
  end
  put("head", head.parent, parent)
end

local function boundary_that_frees(objects, bytes)
  table.sort(objects, function(one, other) return one[3] > other[3] end)
  for _, object in ipairs(objects) do
    bytes = bytes - object[4]
    if bytes <= 0 then return object[3] - object[3] % request.step_tokens end
  end
  return 0
end

-- Cuts off a checkpoint's tail, so that nothing resumes at its end any more. What its children
-- extend stays. One call takes no more than its last chunk, and leaves a valid, shorter checkpoint.
local function trim(id, head, excess_bytes)
  half_cut_id = false
  if is_unsplit(id, head) then
    unsplit_id, work = id, INFINITY
    return
  end
  local number = head.last_chunk or 0
  local parts = get("parts", chunk_name(id, number)) or {objects = {}}
  local kept = head.shared
  if request.step_tokens > 0 then kept = math.max(kept, boundary_that_frees(parts.objects, excess_bytes)) end
  work = work + #parts.objects
  if number == 0 and kept <= head.start then return remove(id, head, parts) end
  local is_emptied = number > 0 and kept <= parts.start
  if is_emptied then kept, head.last_chunk, half_cut_id = parts.start, number - 1, id end
  local rest = {start = parts.start, objects = {}, boundaries = {}}
  for _, object in ipairs(parts.objects) do
    if is_cut_off(object, kept) then
      unlisted_objects[#unlisted_objects + 1] = object[1]
      head.bytes = head.bytes - object[4]
    else
      rest.objects[#rest.objects + 1] = object
    end
  end
  for _, boundary in ipairs(parts.boundaries) do
    if boundary[2] <= kept then rest.boundaries[#rest.boundaries + 1] = boundary end
  end
  head.kept, head.has_state = kept, false
  put("parts", chunk_name(id, number), not is_emptied and rest or nil)
  put("head", id, head)
end

-- Trims the checkpoints that next_victim() names, until it names none. However much work is already
-- spent, a script trims once, so that every call makes progress.
local has_trimmed = false
local function trim_each(next_victim, excess_bytes)
  local id = next_victim()
  while id do
    if has_trimmed and is_spent() then
      has_more = true
      return
    end
    trim(id, get("head", id), excess_bytes and excess_bytes() or INFINITY)
    id, has_trimmed = next_victim(), true
  end
end

local function oldest(prefix, used_before)
  local entry = before(prefix, used_before, 1)[1]
  return entry and id_in(entry)
end

-- The next checkpoint to evict of those that no share protects.
local function abandoned()
  return oldest("dead:", request.now - request.grace_seconds) or oldest("unclaimed:", request.now - request.idle_seconds)
end

-- The lowest score of its claims. A keep hint protects only checkpoints within its own length.
local function head_score(head)
  local lowest = INFINITY
  for _, claim in pairs(head.claims) do lowest = math.min(lowest, score(claim, claim.is_whole)) end
  return lowest
end

local function highest_score(min_score, tenant)
  local best, best_score, best_used
  for _, entries in ipairs({last(of(tenant) .. "due:", 16 * CANDIDATES), first(of(tenant) .. "late:", 16 * CANDIDATES)}) do
    local seen = 0
    for _, entry in ipairs(entries) do
      local head = get("head", id_in(entry))
      local lowest = head_score(head)
      if not best or lowest > best_score or (lowest == best_score and head.used < best_used) then
        best, best_score, best_used = id_in(entry), lowest, head.used
      end
      seen = seen + (lowest > -INFINITY and 1 or 0)
      if seen == CANDIDATES then break end
    end
  end
  return best and best_score >= min_score and best or nil
end

-- The next checkpoint to evict of one tenant, or with none of all.
local function victim(min_score, tenant)
  for _, time in ipairs({request.now - request.grace_seconds, INFINITY}) do
    local id = oldest(of(tenant) .. "dead:", time) or oldest(of(tenant) .. "unclaimed:", time)
    if id then return id end
  end
  return highest_score(min_score, tenant)
end

-- Evicts until wanted_bytes() are freed, or next_victim() names none. Returns the bytes still wanted.
local function evict(wanted_bytes, next_victim)
  local function left_bytes() return math.max(wanted_bytes(), 0) end
  if has_more then return left_bytes() end
  trim_each(function()
    -- Where a tail can't be cut off, half a checkpoint is of no use.
    local head = request.step_tokens == 0 and half_cut_id and get("head", half_cut_id)
    if head and is_free(head) then return half_cut_id end
    return left_bytes() > 0 and next_victim()
  end, left_bytes)
  return left_bytes()
end

-- Evicts to fit, sparing claimed checkpoints that score below min_score, unless they are of another
-- tenant that is over its share. saver has the tenant that needs the room, its cap_bytes, and the
-- limit_bytes that it must get down to. What that tenant may not have is lacking, at no one's cost.
-- Returns the bytes that are lacking, and those that other tenants still hold past their shares.
local function make_room(capacity_bytes, min_score, saver)
  local own, denied_bytes, others_bytes = saver.tenant, 0, 0
  local function excess_bytes() return used_bytes() - denied_bytes - capacity_bytes end
  if saver.limit_bytes then
    denied_bytes = evict(
      function() return tenant_bytes(own) - saver.limit_bytes end,
      function() return victim(min_score, own) end)
  end
  local over = excess_bytes() > 0 and tenants_over_share(used_bytes() - capacity_bytes, saver.cap_bytes or INFINITY) or {}
  if #over > 0 then evict(excess_bytes, abandoned) end
  for _, one in ipairs(over) do
    local is_own = one.tenant == own
    -- A save that nobody is expected to need takes nothing that somebody is.
    local lowest = (is_own or min_score == INFINITY) and min_score or -INFINITY
    local left_bytes = evict(
      function() return math.min(tenant_bytes(one.tenant) - (is_own and denied_bytes or 0) - one.share, excess_bytes()) end,
      function() return victim(lowest, one.tenant) end)
    if is_own then denied_bytes = denied_bytes + left_bytes else others_bytes = others_bytes + left_bytes end
  end
  return denied_bytes + evict(excess_bytes, function() return victim(min_score) end), others_bytes
end

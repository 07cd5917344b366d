-- Makes room, tails before prefixes, by the same rules as the SQLite tree.

local MAX_VICTIMS = 1024  -- in one call, for which every engine waits
local CANDIDATES = 16

local function remove(id)
  local head = get("head", id)
  for _, object in ipairs((get("parts", id) or {objects = {}}).objects) do
    unlisted_objects[#unlisted_objects + 1] = object[1]
  end
  unlisted_manifests[#unlisted_manifests + 1] = id
  put("parts", id, nil)
  put("head", id, nil)
  local parent = head.parent and get("head", head.parent)
  if not parent then return end
  local child = last("child:" .. head.parent, 1)[1]
  parent.shared = child and tonumber(string.sub(child, -44, -33)) or 0
  if not head.is_dead then  -- the rest of a chain is as much wanted as the tail that it loses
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

-- Nothing resumes at its end any more. What its children extend stays.
local function trim(id, excess_bytes)
  local head, parts = get("head", id), get("parts", id)
  local kept = head.shared
  if request.step_tokens > 0 then kept = math.max(kept, boundary_that_frees(parts.objects, excess_bytes)) end
  if kept <= head.start then return remove(id) end
  local rest = {objects = {}, boundaries = {}}
  for _, object in ipairs(parts.objects) do
    if object[2] or object[3] >= kept then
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
  put("parts", id, rest)
  put("head", id, head)
end

local function unclaimed()
  for _, time in ipairs({request.now - request.grace_seconds, INFINITY}) do
    for _, prefix in ipairs({"dead:", "unclaimed:"}) do
      local entry = before(prefix, time, 1)[1]
      if entry then return id_in(entry) end
    end
  end
end

local function due_last(own_rank)
  local best, best_rank, best_used
  for _, entries in ipairs({last("due:", 16 * CANDIDATES), first("late:", 16 * CANDIDATES)}) do
    local seen = 0
    for _, entry in ipairs(entries) do
      local head, soonest = get("head", id_in(entry)), INFINITY
      -- A hint keeps no more than its own length, which is what its quota was charged for.
      for _, claim in pairs(head.claims) do soonest = math.min(soonest, rank(claim, claim.is_whole)) end
      if not best or soonest > best_rank or (soonest == best_rank and head.used < best_used) then
        best, best_rank, best_used = id_in(entry), soonest, head.used
      end
      seen = seen + (soonest > -INFINITY and 1 or 0)
      if seen == CANDIDATES then break end
    end
  end
  return best and best_rank >= own_rank and best or nil
end

-- Evicts what is due no sooner than own_rank. Returns the bytes that are still too many.
local function make_room(own_rank)
  for _ = 1, MAX_VICTIMS do
    local excess_bytes = used_bytes() - request.capacity_bytes
    local id = excess_bytes > 0 and (unclaimed() or due_last(own_rank))
    if not id then return math.max(excess_bytes, 0) end
    trim(id, excess_bytes)
  end
  return 0  -- the cap was lowered, and the next saves will go on
end

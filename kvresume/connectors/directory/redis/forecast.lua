-- Tells whether an eviction that takes several scripts would free enough. It changes nothing.

local MAX_FORECAST_WORK = 2500
local MAX_LISTED = 256

-- What a checkpoint loses if it is cut to this many tokens. Infinite if that takes too long to tell.
local function bytes_past(id, head, kept, max_work)
  if is_unsplit(id, head) then return INFINITY end
  local bytes = 0
  for number = head.last_chunk or 0, 0, -1 do
    if work >= max_work then return INFINITY end
    local parts = get("parts", chunk_name(id, number))
    for _, object in ipairs(parts.objects) do
      if is_cut_off(object, kept) then bytes = bytes + object[4] end
    end
    if number > 0 and parts.start <= kept then break end
  end
  return bytes
end

-- False if evicting all that scores min_score or more can't free these bytes. True if it can,
-- or if there are too many checkpoints to tell.
local function might_free(bytes, min_score)
  local max_work, freed, is_gone = work + MAX_FORECAST_WORK, {}, {}

  -- Counts what the checkpoint would lose. Returns its parent, if it would lose everything.
  local function visit(id)
    local head = not is_gone[id] and get("head", id)
    if not head or head.writer or head.leases > 0 or head_score(head) < min_score then return end
    local kept
    for _, entry in ipairs(last("child:" .. id, MAX_LISTED)) do
      kept = kept or (not is_gone[id_in(entry)] and tokens_in(entry))
    end
    local lost_bytes = kept and bytes_past(id, head, kept, max_work) or head.bytes
    bytes, freed[id], is_gone[id] = bytes + (freed[id] or 0) - lost_bytes, lost_bytes, not kept
    return not kept and head.parent
  end

  for _, entries in ipairs({
    first("dead:", MAX_LISTED), first("unclaimed:", MAX_LISTED), last("due:", MAX_LISTED), first("late:", MAX_LISTED),
  }) do
    for index, entry in ipairs(entries) do
      local id = id_in(entry)
      while id do
        if bytes <= 0 or work >= max_work then return true end
        id = visit(id)
      end
      if index == MAX_LISTED and freed[id_in(entry)] then return true end
    end
  end
  return bytes <= 0
end

-- The size that the store may have. docs/redis.md has the rules.

local MIN_FIT_BYTES = 2 ^ 20
local PAGES_SHARE = 0.75  -- of the server's memory; its allocator rounds a page up by up to a quarter

local function recorded(field) return tonumber(redis.call("HGET", RECORDS, field)) end
local function record(field, number) redis.call("HSET", RECORDS, field, string.format("%d", number)) end

local function last_fit()
  local packed = redis.call("HGET", RECORDS, "fit")
  return packed and cmsgpack.unpack(packed) or {bytes = INFINITY}
end

local function given_bytes() return request.capacity_bytes or recorded("capacity") end

local function capacity_bytes()
  local fit_bytes = last_fit().bytes
  return given_bytes() or (fit_bytes < INFINITY and fit_bytes) or recorded("found_bytes") or request.default_bytes
end

-- At an engine's first change. What a store without a size holds is recorded too, so that all
-- engines go by one figure, which evictions don't wear down.
local function join()
  if request.capacity_bytes then
    record("capacity", request.capacity_bytes)
  elseif not recorded("found_bytes") and used_bytes() > request.default_bytes then
    record("found_bytes", used_bytes())
  end
end

local function is_full(memory)
  return memory.limit_bytes - memory.used_bytes < math.max(memory.limit_bytes / 20, 4 * 2 ^ 20)
end

-- Fits a store that was given no size into the server that has its pages. Only a full server
-- shrinks it. Evicted pages take memory until they are deleted, so a fit that cuts stands until then.
local function fit(memory)
  if memory.limit_bytes == 0 then
    local was_fitted = redis.call("HDEL", RECORDS, "fit") == 1
    if was_fitted and used_bytes() > capacity_bytes() then record("found_bytes", used_bytes()) end
    return
  end
  local old = last_fit()
  if old.limit_bytes ~= memory.limit_bytes then old = {bytes = 0, until_ = 0} end
  if server_time() < old.until_ and (old.cuts or not is_full(memory)) then return end
  local others_bytes = math.max(memory.used_bytes - used_bytes(), 0)
  local bytes = math.floor(PAGES_SHARE * (memory.limit_bytes - others_bytes))
  if bytes < MIN_FIT_BYTES then return end  -- other data fills it, and no eviction would help
  if not is_full(memory) then bytes = math.max(bytes, used_bytes(), old.bytes) end
  redis.call("HSET", RECORDS, "fit", cmsgpack.pack({
    bytes = bytes, limit_bytes = memory.limit_bytes, cuts = bytes < used_bytes(),
    until_ = server_time() + 2 * request.trash_seconds,
  }))
end

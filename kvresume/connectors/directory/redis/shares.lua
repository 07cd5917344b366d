-- Each tenant's fair share of a full store, by the rules in bridge/shares.py.

local function tenant_bytes(tenant) return (get("tenant", tenant) or {bytes = 0}).bytes end

-- The size to which the largest demands must be cut for all to fit.
local function level_of(demands, room_bytes)
  table.sort(demands)
  for index, demand in ipairs(demands) do
    local num_left = #demands - index + 1
    if demand * num_left > room_bytes then return math.floor(room_bytes / num_left) end
    room_bytes = room_bytes - demand
  end
  return INFINITY
end

-- The tenants that hold more than their share of a store that must lose excess_bytes, largest first.
local function tenants_over_share(excess_bytes, cap_bytes)
  local total_bytes = used_bytes()
  local room_bytes = math.max(total_bytes - excess_bytes, 0)
  local least_bytes = math.floor(room_bytes / request.max_shares)
  local largest, demands, small_bytes = {}, {}, total_bytes
  local from = "[use:" .. size_digits(math.min(least_bytes, cap_bytes) + 1)
  for _, entry in ipairs(range("ZREVRANGEBYLEX", "(use:~", from, request.max_shares)) do
    local tenant = id_in(entry)
    local use = get("tenant", tenant)
    if use.bytes == total_bytes then return {} end
    local longest_tokens = tokens_in(last(of(tenant) .. "length:", 1)[1])
    local longest_bytes = math.floor(use.bytes * (longest_tokens / math.max(use.tokens, 1)))
    local allowance = math.min(longest_bytes + least_bytes, math.floor(room_bytes * 3 / 4))
    if use.bytes > allowance then
      demands[#demands + 1], small_bytes = math.min(use.bytes, cap_bytes), small_bytes - use.bytes
    end
    largest[#largest + 1] = {tenant = tenant, bytes = use.bytes, allowance = allowance}
  end
  demands[#demands + 1] = small_bytes
  local level, over = level_of(demands, room_bytes), {}
  for _, one in ipairs(largest) do
    one.share = math.min(math.max(level, one.allowance), cap_bytes)
    if one.bytes > one.share then over[#over + 1] = one end
  end
  return over
end

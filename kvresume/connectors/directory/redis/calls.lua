-- Checks the format, and runs the call that the request names.

-- The server may have evicted one key, and then the other is of no use.
local function check_format()
  local format, marker = redis.call("HGET", RECORDS, "format"), first("format:", 1)[1]
  for _, found in pairs({format or nil, marker and string.sub(marker, #"format:" + 1)}) do
    if found ~= request.format and found ~= OLD_FORMAT then
      return "it has format " .. string.sub(found, 1, 20) .. ", and this release reads " .. request.format
    end
  end
  if format and marker then
    -- Looked for in another place, every page would seem damaged.
    local pages = redis.call("HGET", RECORDS, "pages")
    if pages ~= request.pages then
      return "its pages are in an adapter of type " .. string.sub(tostring(pages), 1, 40) ..
        ": give the same pages setting, or another name"
    end
    -- Only an engine migrates, so a tool never shuts the engines of an earlier release out.
    if format == OLD_FORMAT and request.may_create then begin_migration() end
    counts_tenants = format ~= OLD_FORMAT or request.may_create
    return
  end
  -- A large manifest is written by a plain command, which may come just after the hash was lost.
  local has_records = format or string.find(redis.call("HRANDFIELD", RECORDS) or "", "^manifest:%x+$")
  if redis.call("EXISTS", RECORDS, INDEX) > (has_records and 1 or 0) + (marker and 1 or 0) then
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
  if request.may_create and request.joined ~= redis.call("HGET", RECORDS, "created") then join() end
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
local created = redis.call("HGET", RECORDS, "created")
local reply = {result, has_more, unlisted_objects, unsplit_id or "", used_bytes(), capacity_bytes(), server_time(), created}
return {cmsgpack.pack(reply), blobs}

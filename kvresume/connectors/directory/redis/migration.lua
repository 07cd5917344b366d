-- Migrates a directory of format 1, which has no record of what each tenant holds. The format changes
-- at once, so that earlier releases keep out. Then heartbeats count the old checkpoints, a few at a
-- time. Those that are still to be counted belong to no share, and serve as usual.

local OLD_FORMAT = "1"

local function begin_migration()
  redis.call("HSET", RECORDS, "format", request.format, "migration", "0")
  redis.call("ZREM", INDEX, "format:" .. OLD_FORMAT)
  redis.call("ZADD", INDEX, 0, "format:" .. request.format)
end

local function migrate_some()
  local cursor = redis.call("HGET", RECORDS, "migration")
  if not cursor then return end
  local next_cursor, fields = unpack(redis.call("HSCAN", RECORDS, cursor, "MATCH", "head:*", "COUNT", 128))
  for index = 1, #fields, 2 do
    local head = cmsgpack.unpack(fields[index + 1])
    if not head.is_counted then put("head", id_in(fields[index]), head) end
  end
  if next_cursor == "0" then
    redis.call("HDEL", RECORDS, "migration")
  else
    redis.call("HSET", RECORDS, "migration", next_cursor)
    has_more = true
  end
end

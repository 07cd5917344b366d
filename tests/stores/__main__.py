import gzip
import sys
from pathlib import Path

import msgspec
import redis
import xxhash

from kvresume.bridge.manifest import Page, object_id
from kvresume.connectors.directory.redis.link import FORMAT_VERSION
from kvresume.settings import parse_settings
from kvresume.tools.upkeep import open_upkeep
from tests.rig.trees import User
from tests.rig.upkeep import write_object
from tests.stores import LAYOUT, PROMPTS, page_data


def write_pages(upkeep, plan, prefixes, rank, group):
    ends = LAYOUT.groups[group].page_ends(plan.blocks[group], prefixes.num_tokens)
    pages = [page_data(key, rank, group) for key in prefixes.keys(ends)]
    identifier, size = object_id(plan.entry.id, rank, group), len(pages[0])
    write_object(upkeep, identifier, b"".join(pages))
    return [
        Page(identifier, size * len(pages), index * size, size, xxhash.xxh3_64_intdigest(page))
        for index, page in enumerate(pages)
    ]


settings = {"store": sys.argv[1]}
user = User(settings, LAYOUT)
with open_upkeep(parse_settings(settings)) as upkeep:
    for tokens, fields in PROMPTS:
        plan, prefixes, _ = user.plan(tokens, **fields)
        pages = [[write_pages(upkeep, plan, prefixes, r, g) for g in range(2)] for r in range(2)]
        assert user.directory.publish(plan, prefixes, pages)
user.close()
client = redis.Redis.from_url(sys.argv[1], protocol=2)
contents = {
    "records": client.hgetall("{kvresume}:records"),
    "index": client.zrange("{kvresume}:index", 0, -1),
    "objects": {key: client.get(key) for key in client.keys("kvresume@*")},
}
file = Path(__file__).with_name(f"redis-{FORMAT_VERSION}.msgpack.gz")
with file.open("xb") as output:
    output.write(gzip.compress(msgspec.msgpack.encode(contents)))

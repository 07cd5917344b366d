"""Each tenant's bytes in a directory, by its salt's digest."""

from collections import Counter

import msgspec

from kvresume.connectors.directory.redis.tree import RedisTree


def listed_bytes(tree):
    """Added up from the published checkpoints."""
    held = Counter()
    for one in tree.listing():
        held[one.salt] += one.size_bytes
    return dict(held)


def counted_bytes(tree):
    """As the sums that eviction goes by have it."""
    if not isinstance(tree, RedisTree):
        rows = tree._db.execute("SELECT salt, bytes FROM tenants")
        return {salt or None: size_bytes for salt, size_bytes in rows}
    salts = {(salt or b"").hex()[:32] or "-" * 32: salt for salt in listed_bytes(tree)}
    fields = tree.link.run(lambda client: client.hkeys(tree.link._keys[0]))
    names = [field.decode()[7:] for field in fields if field.startswith(b"tenant:")]
    return {
        salts.get(name, name): msgspec.msgpack.decode(tree.link.read(f"tenant:{name}"))["bytes"]
        for name in names
    }

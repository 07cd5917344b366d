"""A small store of each kind and format. They never change, and every release must open them.

``python -m tests.stores URL`` fills an empty Redis, and writes it out for the present format.
"""

import random

from kvresume.bridge.layout import Group, Kind, Layout

LAYOUT = Layout((Group(Kind.FULL, 16), Group(Kind.RECURRENT, 16)), ((64, 32), (64, 32)))
PROMPTS = [
    (range(40), {"conversation": "first"}),
    (range(70), {"conversation": "first"}),
    ([*range(20), *range(100, 130)], {"conversation": "branch"}),
    (range(40), {"conversation": "salted", "salt": "tenant"}),
]


def page_data(key, rank, group):
    return random.Random(key + bytes([rank, group])).randbytes(LAYOUT.page_bytes[rank][group])

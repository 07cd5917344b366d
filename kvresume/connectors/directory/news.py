"""What the tree has yet to be told about conversations."""

import math
import threading
from dataclasses import replace

from kvresume.bridge.messages import Expect, Forget, Phase
from kvresume.connectors.directory.tree import Tree


class News:
    def __init__(self, *, running_is_spare: bool) -> None:
        """With ``running_is_spare``, a conversation that is on the GPU ranks behind all others."""
        self._running_is_spare = running_is_spare
        self._lock = threading.Lock()
        self._news: dict[int, Expect | Forget] = {}
        self._told: set[int] = set()

    def note(self, news: Expect | Forget) -> None:
        """From any thread. However long the tree is stuck, a conversation has one entry at most."""
        if self._running_is_spare and isinstance(news, Expect) and news.phase is Phase.RUNNING:
            news = replace(news, due=math.inf)
        with self._lock:
            if isinstance(news, Expect) or news.conversation in self._told:
                self._news[news.conversation] = news
            else:
                self._news.pop(news.conversation, None)

    def tell(self, tree: Tree) -> None:
        """If that fails, it stays noted."""
        with self._lock:
            batch = dict(self._news)
            self._told.update(batch)
        if not batch:
            return
        tree.tell(list(batch.values()))
        with self._lock:
            for conversation, news in batch.items():
                if self._news[conversation] is news:
                    del self._news[conversation]
                    self._told -= {conversation} if isinstance(news, Forget) else set()

"""The texts of recent requests in a radix tree, with what became of their checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from kvresume.bridge.explain.text import common_tokens, length, part

T = TypeVar("T")


class Fate(NamedTuple):
    """What became of some checkpoints: one was stored, or else the last one wasn't."""

    why_not: str | None


STORED = Fate(None)


@dataclass(eq=False, slots=True)
class Node(Generic[T]):
    parent: "Node[T] | None"
    text: bytes
    end: int
    """The token count from the root to the end of its text."""
    owner: T
    """The latest request whose tokens run through it."""
    pages: Fate | None = None
    """Of the checkpoints that have its tokens."""
    checkpoint: Fate | None = None
    """Of those that end where it ends."""
    children: "dict[bytes, Node[T]]" = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.end - length(self.text)

    def upwards(self) -> "Iterator[Node[T]]":
        node: Node[T] | None = self
        while node:
            yield node
            node = node.parent

    def whole_text(self) -> bytes:
        return b"".join(reversed([node.text for node in self.upwards()]))


class PrefixTree(Generic[T]):
    """There is a root for each scope. For the explaining thread."""

    def __init__(self) -> None:
        self._roots: dict[object, Node[T]] = {}
        self.num_tokens = self.num_nodes = 0

    def follow(self, scope: object, text: bytes) -> tuple[Node[T] | None, int]:
        """The last node that has any of the text, and how many of its tokens the tree has."""
        node, num_tokens = self._roots.get(scope), 0
        while node and num_tokens == node.end:
            child = node.children.get(part(text, num_tokens, num_tokens + 1))
            if child is None:
                break
            node, num_tokens = child, num_tokens + common_tokens(child.text, text, 0, num_tokens)
        return node if num_tokens else None, num_tokens

    def add(self, scope: object, text: bytes, owner: T) -> Node[T]:
        """Returns the node at which the text ends, and always will."""
        last, num_tokens = self.follow(scope, text)
        if last:
            node = self._ending_at(last, num_tokens)
        else:
            node = self._roots.setdefault(scope, Node(None, b"", 0, owner))
        if num_tokens < length(text):
            node = self._attach(Node(node, part(text, num_tokens), length(text), owner))
            self.num_tokens += length(node.text)
        for one in node.upwards():
            one.owner = owner
        return node

    def mark_checkpoint(self, last: Node[T], num_tokens: int, fate: Fate, start: int = 0) -> None:
        """On the way to ``last``. The fate is also that of its pages after ``start``."""
        node = self._ending_at(last, min(num_tokens, last.end))
        if node.checkpoint != STORED:
            node.checkpoint = fate
        if start:
            self._ending_at(node, start)
        for one in node.upwards():
            if one.pages == STORED or one.end <= start:
                break
            one.pages = fate

    def remove_oldest(self, scope: object, last: Node[T], owner: T) -> None:
        """As ``owner`` is the oldest, no other request runs through the nodes that it owns."""
        for node in last.upwards():
            if node.owner is not owner:
                break
            if node.parent:
                del node.parent.children[part(node.text, 0, 1)]
                self.num_tokens -= length(node.text)
                self.num_nodes -= 1
            else:
                del self._roots[scope]

    def _ending_at(self, last: Node[T], num_tokens: int) -> Node[T]:
        """Split a node on the way to ``last`` if none ends there."""
        node = next(one for one in last.upwards() if one.start < num_tokens)
        if node.end == num_tokens:
            return node
        size = num_tokens - node.start
        head = Node(node.parent, part(node.text, 0, size), num_tokens, node.owner, node.pages)
        node.parent, node.text = self._attach(head), part(node.text, size)
        head.children[part(node.text, 0, 1)] = node
        return head

    def _attach(self, node: Node[T]) -> Node[T]:
        assert node.parent
        node.parent.children[part(node.text, 0, 1)] = node
        self.num_nodes += 1
        return node

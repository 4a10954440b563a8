"""The prefix cache."""

from collections import OrderedDict
from dataclasses import dataclass, field

from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.kv.cache import KVCache
from endstop.engines.native.sequence import Sequence

_Edge = tuple[int | str | None, ...]  # a page's tokens; the first page's come after the request's salt


@dataclass(eq=False, slots=True)
class Node:
    """One shared page."""

    page: int
    edge: _Edge
    siblings: dict[_Edge, "Node"]  # the parent's children, this node among them
    children: dict[_Edge, "Node"] = field(default_factory=dict)
    num_holders: int = 0
    is_evicted: bool = False  # set before the page is given to another
    epoch: int = 0  # in which it was last saved, if there is a store


class RadixCache(KVCache):
    """Shares full pages between sequences through a tree in which each edge is one page's tokens.

    A sequence holds a whole path from the root, and lets go of it from the far end. So a node is always idle before
    its parent is, and the node that has been idle longest is always a leaf: eviction needs no search.
    """

    def __init__(self, allocator: PageAllocator) -> None:
        super().__init__(allocator)
        self._roots: dict[_Edge, Node] = {}
        self._paths: dict[Sequence, list[Node]] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()  # least recently used first

    @property
    def num_cached_pages(self) -> int:
        return len(self._idle)

    def attach(self, sequence: Sequence) -> None:
        path = self._paths[sequence] = []
        for node in self._match(sequence):
            self._hold(node, path)
        sequence.pages = [node.page for node in path]
        sequence.num_computed_tokens = len(path) * self.page_size

    def commit(self, sequence: Sequence) -> None:
        path = self._paths[sequence]
        for index in range(len(path), sequence.num_computed_tokens // self.page_size):
            edge, siblings = self._edge(sequence, index), self._children(path)
            if node := siblings.get(edge):  # another sequence got here first: one copy serves both
                self._allocator.free([sequence.pages[index]])
                sequence.pages[index] = node.page
            else:
                node = siblings[edge] = Node(sequence.pages[index], edge, siblings)
            self._hold(node, path)

    def will_provide(self, leader: Sequence, follower: Sequence) -> bool:
        end = follower.num_computed_tokens + self.page_size
        return (
            leader.num_computed_tokens < end <= follower.num_skippable_tokens
            and leader.request.cache_salt == follower.request.cache_salt
            and leader.token_ids[:end] == follower.token_ids[:end]
        )

    def _unshare(self, sequence: Sequence) -> int:
        path = self._paths.pop(sequence, [])
        for node in reversed(path):
            node.num_holders -= 1
            if node.num_holders == 0:
                self._idle[node] = None
        return len(path)

    def _evict(self, count: int) -> None:
        for _ in range(count):
            node, _ = self._idle.popitem(last=False)
            node.is_evicted = True
            del node.siblings[node.edge]
            self._allocator.free([node.page])

    def _match(self, sequence: Sequence) -> list[Node]:
        """Returns the nodes of the sequence's longest cached prefix. It changes nothing."""
        path: list[Node] = []
        for index in range(sequence.num_skippable_tokens // self.page_size):
            if (node := self._children(path).get(self._edge(sequence, index))) is None:
                break
            path.append(node)
        return path

    def _hold(self, node: Node, path: list[Node]) -> None:
        self._idle.pop(node, None)
        node.num_holders += 1
        path.append(node)

    def _children(self, path: list[Node]) -> dict[_Edge, Node]:
        return path[-1].children if path else self._roots

    def _edge(self, sequence: Sequence, page_index: int) -> _Edge:
        start = page_index * self.page_size
        token_ids = sequence.token_ids[start : start + self.page_size]
        return tuple(token_ids) if page_index else (sequence.request.cache_salt, *token_ids)

"""The reuse tree, with a node for each page. The Rust core shows no nodes, so this follows the pages."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

from kvscope.adapters.sglang.backlog import Backlog
from kvscope.adapters.sglang.pages import Pages
from kvscope.adapters.sglang.requests import Request
from kvscope.log import events as ev

DEVICE, HOST = "device", "host"


@dataclass(slots=True)
class Node:
    name: int
    key: Hashable
    pools: set[str] = field(default_factory=set)


class Tree:
    """Its methods are for the backlog's jobs."""

    def __init__(self, backlog: Backlog, bigrams: bool) -> None:
        self.emit = backlog.emit
        self.nodes: dict[str, dict[int, Node]] = {DEVICE: {}, HOST: {}}  # by page
        self._bigrams = bigrams  # EAGLE's keys also take in the token after each position
        self._by_key: dict[Hashable, Node] = {}
        self._names = count()

    def path(self, request: Request, device: Pages, pages: list[int]) -> list[ev.Name]:
        """The nodes of a request's leading cached pages. Those that have none yet get one."""
        names: list[ev.Name] = []
        stores = []
        for number, page in enumerate(pages):
            node = self.nodes[DEVICE].get(page)
            if node is None:
                if device.owners.get(page) != ev.CACHE:
                    break
                start, stop = number * device.size, (number + 1) * device.size
                parent, tokens = names[-1] if names else None, request.tokens[start : stop + self._bigrams]
                spans = [span for span in request.spans if start <= span[0] < stop]
                key = (parent if names else tuple(request.identity.items()), *tokens, *spans)
                node = self._by_key.get(key)
                if node and DEVICE not in node.pools:  # computed again, while the host had it
                    stores.append(self._store(node, DEVICE, page))
                else:
                    node = self._by_key[key] = Node(next(self._names), key)
                    stores.append(store := self._store(node, DEVICE, page))
                    store.parent, store.tokens, store.request = parent, tokens[: device.size], request.name
            names.append(node.name)
        self.emit(*stores)
        return names

    def copied(self, src: str, src_pages: list[int], dst: str, dst_pages: list[int]) -> None:
        for source, target in zip(src_pages, dst_pages, strict=False):
            if (node := self.nodes[src].get(source)) and dst not in node.pools:
                self.emit(self._store(node, dst, target))

    def evict(self, pool: str, pages: list[int]) -> None:
        nodes = [node for page in pages if (node := self.nodes[pool].pop(page, None))]
        nodes.sort(key=lambda node: -node.name)  # children first
        for node in nodes:
            node.pools.remove(pool)
            if not node.pools and self._by_key.get(node.key) is node:
                del self._by_key[node.key]
        self.emit(*[ev.Evict(node.name, pool) for node in nodes])

    def _store(self, node: Node, pool: str, page: int) -> ev.Store:
        node.pools.add(pool)
        self.nodes[pool][page] = node
        return ev.Store(node.name, pool, page)

"""The reuse tree after some events."""

import json
from typing import Any
from zlib import crc32

from msgspec import Struct

from kvscope.analysis.parts import Change, Node
from kvscope.log import events as ev
from kvscope.log.events import Name


class Tree(Struct):
    pools: dict[str, ev.Pool] = {}
    nodes: dict[Name, Node] = {}
    resident: dict[str, int] = {}  # copies of nodes, by pool
    latest: Name | None = None  # the node last stored
    ranked: bool = False  # whether the pools are of several ranks
    twins: dict[int, list[Name]] = {}  # nodes by prefix, once there are ranks to compare

    def _declare(self, event: ev.Pool, change: Change) -> None:
        self.pools[event.pool], self.resident[event.pool] = event, 0
        if not self.ranked and event.rank != next(iter(self.pools.values())).rank:
            self.ranked = True
            for name, node in self.nodes.items():
                self.twins.setdefault(node.prefix, []).append(name)
            change.regrouped = tuple(self.twins)

    def _store(self, event: ev.Store, identity: dict[str, Any], change: Change) -> None:
        node = self.nodes.get(event.node)
        if node is None or (event.tokens and not node.tokens):
            node = self._place(event, identity, node, change)
        self._count(node, event.pool, event.copies if event.copies > 1 else 1)
        node.blocks[event.pool] = event.block
        change.node, self.latest = node, event.node
        if event.block is not None:
            change.touched.append((event.pool, [event.block]))

    def _evict(self, event: ev.Evict, change: Change) -> None:
        node = change.node = self.nodes.get(event.node)
        if node is None or event.pool not in node.blocks:
            return
        if (block := node.blocks[event.pool]) is not None:
            change.touched.append((event.pool, [block]))
        self._count(node, event.pool, event.copies and min(event.copies, node.copies(event.pool)))
        if not event.copies:
            del node.blocks[event.pool]
            if not node.blocks:
                self._remove(event.node, change)

    def _count(self, node: Node, pool: str, copies: int) -> None:
        self.resident[pool] += copies - node.repeats.pop(pool, pool in node.blocks)
        if copies > 1:
            node.repeats[pool] = copies

    def _place(self, event: ev.Store, identity: dict[str, Any], old: Node | None, change: Change) -> Node:
        """`old` is the node as it stood, if it came without tokens."""
        parent = None if event.parent is None else self.nodes.get(event.parent)
        stem = parent.prefix if parent else crc32(json.dumps(identity, sort_keys=True).encode())
        node = Node(event.parent, event.tokens, identity, event.rank, hash((stem, *event.tokens)))
        if not event.tokens and not self.pools[event.pool].numbered:  # nothing says whose twin it is
            node.prefix = crc32(str(event.node).encode())
        if old:
            node.blocks, node.repeats = old.blocks, old.repeats
            self._remove(event.node, change)
        self.nodes[event.node] = node
        if self.ranked:
            self.twins.setdefault(node.prefix, []).append(event.node)
            change.regrouped += (node.prefix,)
        return node

    def _remove(self, name: Name, change: Change) -> None:
        prefix = self.nodes.pop(name).prefix
        if self.ranked:
            change.regrouped += (prefix,)
            self.twins[prefix].remove(name)
            if not self.twins[prefix]:
                del self.twins[prefix]

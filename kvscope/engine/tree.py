"""The reuse tree: one node a block, one root an identity. It knows tokens, and nothing of holds or bytes."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from operator import eq
from typing import NamedTuple

Tokens = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    """A block's worth of tokens. Only a leaf may have fewer."""

    id: int
    key: str
    tokens: Tokens
    parent: Node | None = field(repr=False)
    depth: int
    blocks: dict[str, int] = field(default_factory=dict)  # its copies, by pool
    children: dict[Tokens, Node] = field(default_factory=dict, repr=False)
    order: list[Tokens] = field(default_factory=list, repr=False)  # the children's tokens, sorted

    def closest(self, tokens: Tokens) -> tuple[Node | None, int]:
        """The child that shares the longest prefix with `tokens`, and that prefix's length."""
        best, longest = None, 0
        at = bisect_left(self.order, tokens)
        for neighbour in self.order[max(at - 1, 0) : at + 1]:
            shared = sum(takewhile(bool, map(eq, neighbour, tokens)))
            if shared > longest:
                best, longest = self.children[neighbour], shared
        return best, longest

    def subtree(self) -> list[Node]:
        """This node and all below it, children before their parents."""
        nodes = [self]
        if not self.children:
            return nodes
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes[::-1]


class Match(NamedTuple):
    nodes: list[Node]  # matched whole
    partial: Node | None = None  # matched in its first `partial_tokens` only
    partial_tokens: int = 0


class ReuseTree:
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.roots: dict[str, Node] = {}
        self._ids = count()

    def match(self, key: str, tokens: Sequence[int]) -> Match:
        """The longest stored prefix of `tokens` under the identity `key`. Changes nothing."""
        nodes: list[Node] = []
        node = self.roots.get(key)
        while node is not None:
            start = len(nodes) * self.block_size
            piece = tuple(tokens[start : start + self.block_size])
            if len(piece) < self.block_size or piece not in node.children:
                return Match(nodes, *node.closest(piece))
            node = node.children[piece]
            nodes.append(node)
        return Match(nodes)

    def insert(self, key: str, parent: Node | None, tokens: Tokens) -> Node:
        """The child of `parent` that begins with `tokens`. If it is new, it has no blocks yet."""
        if parent is None:
            parent = self.roots.setdefault(key, Node(-1, key, (), None, 0))
        node, shared = parent.closest(tokens) if parent.children else (None, 0)
        if node is None or shared < len(tokens):
            node = parent.children[tokens] = Node(next(self._ids), key, tokens, parent, parent.depth + 1)
            insort(parent.order, tokens)
        return node

    def remove(self, leaf: Node) -> None:
        parent = leaf.parent
        assert parent is not None
        del parent.children[leaf.tokens], parent.order[bisect_left(parent.order, leaf.tokens)]
        if parent.parent is None and not parent.children:
            del self.roots[parent.key]

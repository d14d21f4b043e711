"""The name of an entry: a hash of all that its KV depends on. Layouts and devices are no part of that."""

import hashlib
import json
from collections.abc import Sequence

from kvscope.engine.models import builtin
from kvscope.engine.models.model import BUILTINS
from kvscope.engine.settings import Settings
from kvscope.engine.tree import Node


class Keys:
    """Keys form a chain from a root, so each covers every token before its own."""

    def __init__(self, model: str, layers: list[int], settings: Settings) -> None:
        self.model = fingerprint(model)
        self._namespace = _hash(self.model, layers, settings.dtype, settings.block_size)
        self._known: dict[int, str] = {}  # by node id
        self._limit = 2 * (settings.device_blocks + settings.host_blocks)

    def root(self, identity: str) -> str:
        return _hash(self._namespace, identity)

    def child(self, parent: str, tokens: Sequence[int]) -> str:
        return _hash(parent, tokens)

    def of(self, node: Node, tokens: int) -> str:
        """The key of the first `tokens` of a node."""
        if len(self._known) > self._limit:  # most are of nodes that have left the tree
            self._known.clear()
        unknown, above = [], node.parent
        while above and above.parent and above.id not in self._known:
            unknown.append(above)
            above = above.parent
        key = self._known[above.id] if above and above.parent else self.root(node.key)
        for ancestor in reversed(unknown):
            key = self._known[ancestor.id] = self.child(key, ancestor.tokens)
        return self.child(key, node.tokens[:tokens])


def fingerprint(model: str) -> str:
    """Of the architecture and all the weights: a layer's KV also depends on the layers before it."""
    if model in BUILTINS:
        architecture, files = BUILTINS[model], [builtin.WEIGHTS]
    else:
        from kvscope.engine.models.checkpoint import Checkpoint

        checkpoint = Checkpoint(model)
        architecture, files = checkpoint.architecture(), list(checkpoint.weight_files())
    weights = []
    for path in files:
        with path.open("rb") as file:
            weights.append(hashlib.file_digest(file, "sha256").hexdigest())
    return _hash(repr(architecture), sorted(weights))


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()

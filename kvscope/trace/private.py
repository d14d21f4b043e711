"""Events with no prompt in them, on which every check still works. docs/privacy.md gives the scheme."""

import os
import re
import struct
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import blake2s
from pathlib import Path
from secrets import token_bytes, token_hex
from typing import Any, NamedTuple

from kvscope.analysis.identities import canonical
from kvscope.log import digests as bits
from kvscope.log import events as ev
from kvscope.log.files import StrPath

Key = bytes | StrPath | None

_LABEL = 1 << 52  # above every token id, and exact in JavaScript
_PIECE, _PIECES = 128, 4096  # the labels of this many pieces of prompts are kept, in about 25 MB
_AWAITING = 1 << 16  # a recording keys late digests for this many of the latest accesses
_link, _head = struct.Struct("<17sQq").pack, struct.Struct("<Q24x").unpack
_SENTENCE_WITHHELD = "The source noted something that it could not see; the text is withheld."
_FINISH_REASONS = (
    "stop",
    "length",
    "abort",
    "aborted",
    "error",
    "eos",
    "repetition",
)
"""Any other may quote a stop string."""

WITHHELD, TEXT_WITHHELD = "(withheld)", "(its text is withheld)"
EXCEPTION = re.compile(r"[\w.]{0,80}(Error|Exception|Interrupt)(?=:|$| \()")


def secret(key: Key) -> bytes:
    """A new random key, the one given, or the one in a file. A file that is missing is made."""
    if key is None:
        return token_bytes(32)
    name = "the key"
    if not isinstance(key, bytes):
        name = f"the key in {os.fspath(key)}"
        if not os.path.exists(key):
            with open(key, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                print(token_hex(32), file=file)
        key = Path(key).read_bytes().strip()
    if len(key) < 16:
        raise ValueError(f"{name} is under 16 bytes, so it could be guessed; name a new file to get one made")
    return key


def _chain(key: bytes, label: int, tokens: Sequence[int]) -> list[int]:
    """The labels of `tokens`, which follow the prefix that has `label`."""
    labels = []
    for token in tokens:
        try:
            message = _link(key, label, token)
        except struct.error:  # an unsigned id of 64 bits
            message = b"%b%d,%d." % (key[:-1] + b"u", label, token)
        labels.append(label := _head(blake2s(message).digest())[0] >> 12 | _LABEL)
    return labels


def _piece(key: bytes, _identity: object, label: int, tokens: tuple[int, ...]) -> Sequence[int]:
    """Cached for each identity apart, or a reply's speed would tell of prompts under another salt."""
    return array("q", _chain(key, label, tokens))


class _Request(NamedTuple):
    tokens: list[int]
    labels: list[int]  # [n] is that of the first n tokens


class _Context(NamedTuple):
    """What an access's digests are keyed with."""

    labels: list[int]
    start: int
    ours: bool  # the digests follow kvscope.log.digests


@dataclass(slots=True)
class _Node:
    name: int
    label: int  # of its last token
    depth: int  # how many tokens that label covers
    pools: set[str]


class Labeller:
    """Rewrites events in place, in log order.

    With `remember`, it forgets nodes that left the tree, and the tokens of finished requests, of which
    that many may still get an `append`.
    """

    def __init__(self, key: Key = None, remember: int | None = None) -> None:
        # BLAKE2 has no length extension, so a key in front is a MAC, at half the cost of its keyed mode.
        self._key = blake2s(secret(key)).digest()[:16]
        self._token_key = self._key + b"t"
        self._piece = lru_cache(_PIECES)(partial(_piece, self._token_key))
        self._remember = remember
        self._requests: dict[str | None, _Request] = {}
        self._finished: deque[str] = deque()
        self._nodes: dict[ev.Name, _Node] = {}
        self._our_digests: set[str] = set()  # pools
        self._awaiting: OrderedDict[ev.Name, _Context] = OrderedDict()  # by the `id` of an access
        self._decided: Counter[tuple[str, int]] = Counter()  # by group and rank
        self._rules: dict[type[ev.Event], Callable[[Any], None]] = {
            ev.Config: self._config,
            ev.Vocab: self._vocab,
            ev.Pool: self._pool,
            ev.Cut: self._cut,
            ev.Note: self._note,
            ev.Decide: self._decide,
            ev.Digest: self._late_digests,
            ev.Error: self._error,
            ev.Request: self._request,
            ev.Append: self._append,
            ev.Rollback: self._rollback,
            ev.Finish: self._finish,
            ev.Lookup: self._lookup,
            ev.Store: self._store,
            ev.Evict: self._evict,
        }

    def hide(self, events: Iterable[ev.Event]) -> None:
        """Fields are replaced, so the lists and dicts that they held do not change."""
        rules = self._rules
        for event in events:
            if rule := rules.get(type(event)):
                rule(event)
            elif isinstance(event, ev.Access) and (event.digests or event.id is not None):
                self._access(event)

    def _prompt(self, tokens: list[int], identity: object) -> list[int]:
        """The label of each prefix, from the empty one. A prefix that comes again is not hashed again."""
        labels, whole = [0], len(tokens) - len(tokens) % _PIECE
        for start in range(0, whole, _PIECE):
            labels += self._piece(identity, labels[-1], tuple(tokens[start : start + _PIECE]))
        labels += _chain(self._token_key, labels[-1], tokens[whole:])
        return labels

    def _hash(self, value: object) -> bytes:
        return blake2s(b"%bv%b" % (self._key, ascii(value).encode())).digest()

    def tag(self, value: Any) -> str:
        return self._hash(canonical(value))[:6].hex()

    def keyed(self, value: Any) -> str:
        """Equal only for equal values. Give a token with its context, or equal ones can be counted."""
        return "#" + self._hash(canonical(value))[:8].hex()

    def node_name(self, node: ev.Name) -> int:
        return int(_head(self._hash(node))[0]) >> 12 | _LABEL

    def _identity(self, identity: dict[str, Any]) -> dict[str, Any]:
        return {field: self.keyed(value) for field, value in identity.items()}

    def _settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Questions need to know which are off, as a temperature of 0 is."""
        return {k: v if not v or v is True else self.keyed(v) for k, v in settings.items()}

    def _key_id(self, earlier: str | None) -> str:
        """Labels of labels differ from labels, even under one key."""
        return self.tag(["key", earlier])

    def _config(self, event: ev.Config) -> None:
        event.key = self._key_id(event.key)
        if not event.public:
            event.settings = self._settings(event.settings)

    def _pool(self, event: ev.Pool) -> None:
        event.key = self._key_id(event.key)
        if event.digest == bits.SCHEME:
            self._our_digests.add(event.pool)

    def _cut(self, event: ev.Cut) -> None:
        for group, taken in event.decided.items():
            self._decided[group, event.rank] = taken

    def _vocab(self, event: ev.Vocab) -> None:
        event.tokens, event.texts = [], []

    def _note(self, event: ev.Note) -> None:
        if not event.public:
            event.value = _SENTENCE_WITHHELD if event.what in (ev.UNOBSERVED, ev.INCOMPLETE) else WITHHELD

    def _decide(self, event: ev.Decide) -> None:
        self._decided[event.group, event.rank] += 1
        if not event.public:
            event.value = self.keyed([self._decided[event.group, event.rank], event.value])

    def _error(self, event: ev.Error) -> None:
        kind = EXCEPTION.match(event.message)
        event.message = f"{kind[0] if kind else 'an error'} {TEXT_WITHHELD}"

    def _request(self, event: ev.Request) -> None:
        event.identity = self._identity(event.identity)
        labels = self._prompt(event.tokens, tuple(event.identity.items()))
        self._requests[event.request], event.tokens = _Request(list(event.tokens), labels), labels[1:]
        event.spans = [(start, self.keyed([start, key])) for start, key in event.spans]
        event.options = self._settings(event.options)

    def _append(self, event: ev.Append) -> None:
        tokens, labels = self._requests.get(event.request) or ([], [self.node_name(event.request)])
        tokens += event.tokens
        event.tokens, event.logits = _chain(self._token_key, labels[-1], event.tokens), None
        labels += event.tokens

    def _rollback(self, event: ev.Rollback) -> None:
        if request := self._requests.get(event.request):
            if self._awaiting:  # digests still to come need the labels as they were
                request = self._requests[event.request] = _Request(request.tokens, request.labels[:])
            del request.tokens[event.length :], request.labels[event.length + 1 :]

    def _finish(self, event: ev.Finish) -> None:
        if event.reason and event.reason not in _FINISH_REASONS:
            event.reason = "other"
        if self._remember is not None:
            if request := self._requests.get(event.request):  # a late token needs only the last label
                self._requests[event.request] = _Request([], request.labels[-1:])
            self._finished.append(event.request)
            if len(self._finished) > self._remember:
                self._requests.pop(self._finished.popleft(), None)

    def _access(self, event: ev.Access) -> None:
        _, labels = self._requests.get(event.request) or ([], [])
        whole = labels[:1] == [0]  # and not forgotten at its finish
        context = _Context(labels if whole else [], event.start, event.pool in self._our_digests)
        if event.id is not None:
            self._awaiting[event.id] = context
            self._awaiting.move_to_end(event.id)
            if self._remember is not None and len(self._awaiting) > _AWAITING:
                self._awaiting.popitem(last=False)
        if event.digests is not None:
            event.digests = self._digests(event.digests, context, 0)

    def _late_digests(self, event: ev.Digest) -> None:
        context = self._awaiting.get(event.of)
        event.digests = self._digests(event.digests, context, event.offset) if context else []

    def _digests(self, digests: list[ev.Name], context: "_Context", offset: int) -> list[ev.Name]:
        """A first layer's digest depends on one token, so each is keyed with the prefix that it stands for.

        Those of positions whose token is not known are dropped.
        """
        first = context.start + offset + 1
        pairs = zip(digests, context.labels[first : first + len(digests)], strict=False)
        return [self._digest(digest, label, context.ours) for digest, label in pairs]

    def _digest(self, digest: ev.Name, label: int, ours: bool) -> int:
        whole = int.from_bytes(self._hash((label, digest))[:8]) >> 1
        if not ours or not isinstance(digest, int) or digest >> 63:
            return whole
        if digest == bits.BLANK:
            return digest
        # Part by part, so that a finding can still tell NaN, or permuted heads.
        unordered = int.from_bytes(self._hash([label, digest >> bits.UNORDERED_SHIFT])[:4])
        return unordered << bits.UNORDERED_SHIFT | whole >> 33 << bits.ORDERED_SHIFT | digest & bits.NAN_BIT

    def _known(self, node: ev.Name) -> int:
        return self._nodes[node].name if node in self._nodes else self.node_name(node)

    def _lookup(self, event: ev.Lookup) -> None:
        event.nodes = list(map(self._known, event.nodes))
        event.partial = None if event.partial is None else self._known(event.partial)

    def _store(self, event: ev.Store) -> None:
        label = start = 0
        if event.parent is not None:
            parent = self._nodes.get(event.parent)
            event.parent = parent.name if parent else self.node_name(event.parent)
            label, start = (parent.label, parent.depth) if parent else (event.parent, 0)
        stop = start + len(event.tokens)
        tokens, labels = self._requests.get(event.request) or ([], [])
        # Hashing is most of a recording's cost, and a node's tokens are nearly always its request's.
        if labels[start : start + 1] == [label] and tokens[start:stop] == event.tokens:
            event.tokens = labels[start + 1 : stop + 1]
        else:
            event.tokens = _chain(self._token_key, label, event.tokens)
        node = self._nodes.get(event.node) or _Node(self.node_name(event.node), label, start, set())
        if event.tokens:
            node.label, node.depth = event.tokens[-1], stop
        node.pools.add(event.pool)
        self._nodes[event.node], event.node = node, node.name
        if event.identity:
            event.identity = self._identity(event.identity)

    def _evict(self, event: ev.Evict) -> None:
        name, event.node = event.node, self._known(event.node)
        if self._remember is not None and not event.copies and (node := self._nodes.get(name)):
            node.pools.discard(event.pool)
            if not node.pools:
                del self._nodes[name]

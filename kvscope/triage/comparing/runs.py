"""One run, read once into what a comparison needs: its requests, batches, digests and decisions."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kvscope.analysis.identities import canonical
from kvscope.log import events as ev
from kvscope.trace import Trace

Part = tuple[str, str | None, str | None]
"""The layers, heads, dtype and scheme that a digest covers. Only digests of one part can be compared."""


class Batch(Struct, gc=False):
    key: object
    chunks: dict[str, tuple[int, int]]  # each request's first position and the one after its last
    _shape: int | None = None

    @property
    def shape(self) -> int:
        if self._shape is None:
            self._shape = hash(tuple(self.chunks.values()))
        return self._shape


class Seen(Struct, gc=False):
    """The digests of one access, from position `start` on."""

    index: int
    written: bool
    part: Part
    start: int
    digests: list[ev.Name]


class Pass(Struct, gc=False):
    """A request's share of one batch."""

    index: int
    start: int
    stop: int
    batch: Batch
    row: int
    seen: list[Seen]


class Request(Struct, gc=False):
    event: ev.Request
    index: int
    tokens: list[int]  # the prompt, then the reply
    appends: dict[int, int] = {}  # by position, the event that gave the token
    logits: dict[int, list[float]] = {}  # by the position of the token that they chose
    passes: list[Pass] = []
    finish: ev.Finish | None = None
    end: int = -1  # the index of `finish`

    @property
    def name(self) -> str:
        return self.event.request


class Node(Struct, frozen=True, gc=False):
    """A node of the reuse tree by its content, since its name and its block are each run's own."""

    label: int
    start: int
    stop: int
    owner: str | None


class Decision(Struct, gc=False):
    index: int
    kind: str
    value: Any


class Run:
    def __init__(self, name: str, trace: Trace, engine: Any = None) -> None:
        self.name, self.trace, self.engine = name, trace, engine
        self.report = trace.check()
        self.config = ev.Config("")
        self.requests: dict[str, Request] = {}
        self.decisions: dict[int, list[Decision]] = defaultdict(list)  # by rank
        self.steps: list[int] = []  # the first event of each
        self.pools: dict[str, ev.Pool] = {}
        self.vocab: dict[int, str] = {}
        self.errors: list[str] = []
        self.cut: ev.Cut | None = None
        self.ended = False
        self.switches: dict[str, dict[str, set[int]]] = {}
        """Each of torch's switches that was not at its default: its values, and the steps with each."""
        self.digested = False
        self._batches: dict[int, Batch] = {}  # each rank's latest
        self._named: dict[ev.Name, tuple[int, ev.Access, Pass]] = {}
        self._parts: dict[object, Part] = {}
        self._nodes: dict[ev.Name, Node] = {}
        self._read()

    @property
    def dtypes(self) -> set[str]:
        declared = (getattr(pool.layout, "dtype", None) for pool in self.pools.values())
        return set(filter(None, declared)) or {str(self.config.settings.get("dtype"))}

    @property
    def precisions(self) -> set[str]:
        """What its results were rounded to: its dtypes, and any coarser format that a switch allowed."""
        found, products = self.dtypes, self.switches.get("fp32_precision", {})
        if "float32" in found:
            found |= {name.replace("bf16", "bfloat16") for name in products}
        if "float16" in found and "allow_fp16_accumulation" in self.switches:
            found.add("bfloat16")  # sums kept in float16 lose a few more bits
        return found

    def _read(self) -> None:
        handlers: dict[type[ev.Event], Callable[[int, Any], object]] = {
            ev.Write: self._write,
            ev.Read: self._access,
            ev.Digest: self._digest,
            ev.Append: self._append,
            **dict.fromkeys((ev.Lookup, ev.Preempt, ev.Decide, ev.Store, ev.Evict), self._decide),
            **dict.fromkeys((ev.Request, ev.Rollback, ev.Finish), self._request),
            **dict.fromkeys((ev.Config, ev.Pool, ev.Vocab, ev.Error, ev.Cut, ev.End), self._declare),
            ev.Note: self._note,
        }
        self.events, step = self.report.summary["events"], None  # a live trace may have grown since
        for index, event in enumerate(self.trace.log.between(0, self.events)):
            if event.step != step and event.step is not None and not event.rank:
                step = event.step
                self.steps.append(index)
            if handler := handlers.get(type(event)):
                handler(index, event)
        self._named.clear()

    def _declare(self, index: int, event: ev.Event) -> None:
        match event:
            case ev.Config() if not self.config.source:
                self.config = event
            case ev.Pool():
                self.pools[event.pool] = event
                self.config = replace(self.config, key=self.config.key or event.key)
            case ev.Vocab():
                self.vocab.update(zip(event.tokens, event.texts, strict=True))
            case ev.Error():
                self.errors.append(event.message)
            case ev.Cut():
                self.cut = event
            case ev.End():
                self.ended = True

    def _note(self, index: int, event: ev.Note) -> None:
        if event.what == "torch options" and isinstance(event.value, dict):
            for name, value in event.value.items():
                self.switches.setdefault(name, {}).setdefault(str(value), set()).add(event.step or 0)

    def _request(self, index: int, event: ev.Request | ev.Rollback | ev.Finish) -> None:
        if isinstance(event, ev.Request):
            self.requests[event.request] = Request(event, index, list(event.tokens))
        elif (request := self.requests.get(event.request)) is None:
            return
        elif isinstance(event, ev.Finish):
            request.finish, request.end = event, index
        else:
            for position in range(event.length, len(request.tokens)):
                request.appends.pop(position, None)
                request.logits.pop(position, None)
            del request.tokens[event.length :]
            for one in reversed(request.passes):  # what they wrote beyond it was for other tokens
                if one.stop <= event.length:
                    break
                one.stop = event.length

    def _append(self, index: int, event: ev.Append) -> None:
        if request := self.requests.get(event.request):
            for token in event.tokens:
                request.appends[len(request.tokens)] = index
                request.tokens.append(token)
            if event.logits and event.tokens:
                request.logits[len(request.tokens) - 1] = event.logits

    def _write(self, index: int, event: ev.Write) -> None:
        request = self.requests.get(event.request)  # type: ignore[arg-type]
        if request is None or (self.cut and event.step is None):  # those only rebuild the cache
            return
        key = event.step if event.step is not None else ("launch", event.launch or index)
        batch = self._batches.get(event.rank)
        if batch is None or batch.key != key:
            batch = self._batches[event.rank] = Batch(key, {})
            self.decisions[event.rank].append(Decision(index, "batch", batch))
        start, stop, passes = event.start, event.start + event.size, request.passes
        batch.chunks.setdefault(request.name, (start, stop))
        if not passes or passes[-1].batch.key != key or passes[-1].start != start:
            passes.append(Pass(index, start, stop, batch, len(batch.chunks), []))
        self._access(index, event)

    def _access(self, index: int, event: ev.Access) -> None:
        if event.id is None and not event.digests:
            return
        request = self.requests.get(event.request)  # type: ignore[arg-type]
        if request and request.passes:
            if event.id is not None:
                self._named[event.id] = index, event, request.passes[-1]
            if event.digests:
                self._see(index, event, request.passes[-1], 0, event.digests)

    def _digest(self, _: int, event: ev.Digest) -> None:
        if named := self._named.get(event.of):
            self._see(*named, event.offset, event.digests)

    def _see(self, index: int, access: ev.Access, one: Pass, offset: int, digests: list[ev.Name]) -> None:
        whole = access.layers is access.heads is access.dims is None
        key = access.pool if whole else repr((access.pool, access.layers, access.heads, access.dims))
        if key not in self._parts:
            pool = self.pools[access.pool]
            covers = (sorted(access.layers or pool.layers), sorted(access.heads or pool.heads), access.dims)
            self._parts[key] = (repr(covers), getattr(pool.layout, "dtype", None), pool.digest)
        self.digested = True
        written = isinstance(access, ev.Write)
        one.seen.append(Seen(index, written, self._parts[key], access.start + offset, digests))

    def _decide(self, index: int, event: ev.Event) -> None:
        decisions = self.decisions[event.rank]
        match event:
            case ev.Lookup():
                decisions.append(Decision(index, "hit", event))
            case ev.Preempt():
                decisions.append(Decision(index, "preemption", event))
            case ev.Decide():
                decisions.append(Decision(index, "decide", event))
            case ev.Evict():
                decisions.append(Decision(index, "eviction", (event.pool, self._nodes.get(event.node))))
            case ev.Store() if event.tokens:
                if parent := self._nodes.get(event.parent):  # type: ignore[arg-type]
                    label, start = parent.label, parent.stop
                else:
                    owner = self.requests.get(event.request or "")
                    label, start = hash(canonical(owner.event.identity if owner else event.identity)), 0
                stop = start + len(event.tokens)
                self._nodes[event.node] = Node(hash((label, *event.tokens)), start, stop, event.request)

"""The event vocabulary. docs/event-log.md is the reference; these classes are also the file schema.

Saved traces hold these field names, so add fields with defaults and never rename one.
"""

from typing import Annotated, Any, Union

from msgspec import Meta, Struct, field

from kvscope.layouts import Layout
from kvscope.log.findings import Finding

CACHE = "cache"
"""The holder of every block that a lookup could find."""

BEFORE_RECORDING = "before the recording"
"""The name of a stand-in request, for whichever wrote KV that was cached before a recording began."""

UNOBSERVED = "not observed"
"""The `what` of a note whose value is a sentence for the report: something that its source cannot see."""

INCOMPLETE = "incomplete"
"""The same for a gap: something that the source missed, so that the run cannot be called clean."""

LOG_VERSION = 1

# Analysis spends memory in proportion to these, so a short log must not be able to inflate them.
MAX_BLOCKS = 1 << 26
MAX_BLOCK_SIZE = 1 << 16
MAX_POSITION = 1 << 22
MAX_IDS = 1 << 10

Int = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Size = Annotated[int, Meta(gt=0, le=MAX_BLOCK_SIZE)]
Position = Annotated[int, Meta(ge=0, le=MAX_POSITION)]
Ids = Annotated[list[Int], Meta(min_length=1, max_length=MAX_IDS)]
Seconds = Annotated[float, Meta(ge=-1e20, le=1e20)]  # the bounds also keep NaN out
Ranges = Annotated[list[tuple[Count, Count]], Meta(min_length=1)]
Name = int | str


class Event(Struct, tag_field="op", tag=str.lower, kw_only=True, omit_defaults=True, gc=False):
    rank: Count = 0
    t: Seconds | None = None
    step: Int | None = None
    at: str | None = None

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)


# The run


class Config(Event):
    """Who wrote the log, and the settings that would repeat the run."""

    source: str
    settings: dict[str, Any] = {}
    clock: str | None = None  # what `timing` lines measure: "cuda" or "cpu-queue"
    log_version: Count = LOG_VERSION
    public: bool = False  # `settings` holds nothing of any prompt, so a private copy may keep it
    key: str | None = None  # tokens are keyed labels; this is equal in two logs that share their key
    machine: str | None = None  # what did the arithmetic; equal machines give equal bytes for equal work


class Vocab(Event):
    """The text of tokens, for display only."""

    tokens: list[int]
    texts: list[str]

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.texts):
            raise ValueError("`tokens` and `texts` differ in length")


class Step(Event):
    """An engine step begins."""


class Note(Event):
    """Something that one engine saw or did, and that no check judges: a poll's result, a miss."""

    what: str
    value: Any
    public: bool = False  # as in Config


class Error(Event):
    message: str


class Cut(Event):
    """Earlier events were dropped. Those that follow, up to the first with a step, rebuild the cache."""

    findings: list[str] = []  # kinds that the dropped events gave, if no `checked` line has the findings
    decided: dict[str, Count] = {}  # how many decisions this rank had taken, by group
    history: dict[str, str] = {}  # a hash of those decisions, so that ranks cut apart can still be compared


class Checked(Event):
    """The run was checked before its events were dropped or hidden.

    These findings take the place of those that the earlier lines of `ranks` give.
    """

    findings: list[Finding] = []
    ranks: list[Count] = []
    covered: list[str] = []
    unchecked_hit_tokens: Count = 0
    dropped: Count = 0  # how many events followed
    # The rest say what the lines after this one can no longer be checked against.
    lossy: bool = False  # the cut could not rebuild some content
    ordered: list[str] | None = None  # only these streams are known to follow every dropped access


class End(Event):
    """All ranks are drained, or else those listed."""

    ranks: list[Count] | None = None


# Requests


class Request(Event):
    request: str
    tokens: list[int]
    identity: dict[str, Any] = {}
    spans: list[tuple[Count, Any]] = []
    options: dict[str, Any] = {}  # sampling settings; they do not affect KV


class Append(Event):
    request: str
    tokens: list[int]
    logits: list[float] | None = None  # behind the last token: the two largest, then those of a fixed few


class Rollback(Event):
    request: str
    length: Position


class Preempt(Event):
    """The request goes back to the queue, to make room for `by`. Releases nothing by itself."""

    request: str
    by: str | None = None


class Finish(Event):
    request: str
    reason: str | None = None


# Blocks


class Pool(Event):
    pool: str
    blocks: Annotated[int, Meta(ge=0, le=MAX_BLOCKS)]
    block_size: Size
    tier: str = "device"
    layers: Ids = field(default_factory=lambda: [0])
    heads: Ids = field(default_factory=lambda: [0])
    sink: list[Int] = []
    layout: Layout | str | None = None
    ndim: int | None = None  # the rank of the tensor that kernels are meant to be given
    digest: str | None = None  # "kvscope-1" if digests follow kvscope.log.digests
    width: Size = 1  # the elements of one head in one slot, keys and then values, which `dims` count
    filled: bool = False  # a block holds unknown content and needs no holder, until a line gives it one
    numbered: bool = True  # if not, only `store` and `evict` say what it holds, and 0 `blocks` is not known
    key: str | None = None  # as in Config, which a log need not have


class Ownership(Event):
    pool: str
    blocks: list[Int]
    holder: str


class Alloc(Ownership):
    pass


class Adopt(Ownership):
    pass


class Hold(Ownership):
    pass


class Release(Ownership):
    pass


class Table(Event):
    """A change to a block table: its entries from number `start` on become `blocks`."""

    pool: str
    request: str
    start: Position
    blocks: list[Int]
    row: int | None = None  # the table's row in the engine, if rows outlive requests


# Accesses


class Access(Event):
    """Positions `start`, `start` + 1, ... of a request, at `slots`.

    With `length` in place of `slots`, they lie in `blocks` or, without those, in the block table.
    """

    pool: str
    # Other readers of a saved log expect these two, and a default from a factory is never left out.
    request: str | None = field(default_factory=lambda: None)
    start: Position = field(default_factory=int)
    slots: list[Int] | None = None
    stream: str | None = None
    launch: Name | None = None  # shared by the accesses that one `timing` line covers
    id: Name | None = None  # lets a `digest` line name this access
    length: Position | None = None
    blocks: list[Int] | None = None
    row: int | None = None
    count: Count | None = None
    layers: list[int] | None = None
    digests: list[Name] | None = None
    layout: Layout | str | None = None
    ndim: int | None = None
    inferred: bool = False  # worked out from a scheduler's output, and not seen to happen
    heads: list[int] | None = None
    dims: Ranges | None = None  # the [start, stop) ranges of the pool's `width` that it touches
    anonymous: bool = False  # of no known request, yet not padding; what it writes is unknown

    def __post_init__(self) -> None:
        if self.slots is None and self.length is None:
            raise ValueError("an access needs `slots`, or `blocks` and `length`")

    @property
    def size(self) -> int:
        """How many positions it names."""
        return (self.length or 0) if self.slots is None else len(self.slots)


class Write(Access):
    pass


class Read(Access):
    pass


class Copy(Event):
    src: str
    src_slots: list[Int]
    dst: str
    dst_slots: list[Int]
    stream: str | None = None
    launch: Name | None = None
    request: str | None = None  # the request that the copy was made for
    reason: str | None = None  # "write-through", "write-back", "onboard", "prefetch", "copy-on-write"
    layers: list[int] | None = None
    src_heads: list[int] | None = None
    dst_heads: list[int] | None = None
    src_layout: Layout | str | None = None
    dst_layout: Layout | str | None = None
    inferred: bool = False
    dims: Ranges | None = None
    staged: bool = False  # the source was read earlier, into a buffer: only the write is on `stream`


class Digest(Event):
    """Late checksums for the access whose `id` is `of`, from its slot number `offset` on."""

    of: Name
    digests: list[Name]
    offset: Position = 0


class Timing(Event):
    """When a launch really ran, on the same scale as `t`."""

    launch: Name
    start: Seconds
    end: Seconds


# Order


class Record(Event):
    event: str
    stream: str | None = None


class Wait(Event):
    event: str
    stream: str


class Sync(Event):
    event: str | None = None
    stream: str | None = None
    poll: bool = False  # the host did not block: it looked, and saw it done

    def __post_init__(self) -> None:
        if self.event is None and self.stream is None:
            raise ValueError("a sync needs a `stream` or an `event`")


class Group(Event):
    group: str
    ranks: list[Count]


class Decide(Event):
    group: str
    what: str
    value: Any
    public: bool = False  # as in Config


# The reuse tree


class Lookup(Event):
    """A request is admitted with `nodes` matched whole, then `partial_tokens` of node `partial`."""

    request: str
    nodes: list[Name] = []
    hits: dict[str, Position] = {}  # tokens by the pool they came from, the partial ones included
    partial: Name | None = None
    partial_tokens: Count = 0


class Store(Event):
    """A node gains a copy in a pool. The line that creates the node also gives its place and tokens."""

    node: Name
    pool: str
    block: Int | None = None
    parent: Name | None = None
    tokens: list[int] = []
    request: str | None = None  # whose KV it is; a node without a parent takes its identity
    identity: dict[str, Any] = {}  # for a node that has no request to take it from
    copies: Count = 1  # how many the pool now has: an engine may cache equal blocks twice


class Evict(Event):
    """A node loses its copy in a pool. With no copy left, it leaves the tree."""

    node: Name
    pool: str
    reason: str | None = None  # "lru", "orphan", "cleared", "moved" or "removed"
    by: str | None = None  # the request that needed the room
    copies: Count = 0  # how many the pool still has


OPS: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind
    for kind in (
        *(Config, Vocab, Step, Note, Error, Cut, Checked, End),
        *(Request, Append, Rollback, Preempt, Finish),
        *(Pool, Alloc, Adopt, Hold, Release, Table),
        *(Write, Read, Copy, Digest, Timing),
        *(Record, Wait, Sync, Group, Decide),
        *(Lookup, Store, Evict),
    )
}

AnyEvent: Any = Union[tuple(OPS.values())]  # noqa: UP007
"""The union that decoders validate against."""

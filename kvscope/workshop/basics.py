"""The first five lessons: how a correct cache works."""

from collections import Counter
from typing import Any

from kvscope.analysis.words import count
from kvscope.engine.manager import CacheManager
from kvscope.engine.models import secret_prompt
from kvscope.engine.request import Request
from kvscope.engine.storage.connector import Connector
from kvscope.engine.tiers import Tiers
from kvscope.engine.transfers import Transfers
from kvscope.engine.tree import Node
from kvscope.layouts import Layout
from kvscope.log import events
from kvscope.trace import Trace
from kvscope.workshop import goals
from kvscope.workshop.goals import every
from kvscope.workshop.lessons import Answer, Lesson
from kvscope.workshop.trials import Trial, crowd, hand_over, orders, visits


class CountingTiers(Tiers):
    """Keeps `hits`: how many requests have reused each node."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.hits: Counter[Node] = Counter()

    def take(self, count: int, request: Request) -> list[int]:
        if not request.blocks:  # it is being admitted, and its path is what it matched
            self.hits.update(request.path)
        return super().take(count, request)


def _first_table(trace: Trace) -> Answer:
    name = next(every(trace, events.Request)).request
    table: list[int] = []
    for change in every(trace, events.Table):
        if change.request == name:
            table[change.start :] = change.blocks
    return Answer(
        table,
        f"The table of {name} ends as {table}. A block is taken only when the last one is full, and it is "
        "whichever is free by then, so one request's blocks need not be neighbours.",
    )


def _token_stride(trace: Trace) -> Answer:
    layout = {pool.pool: pool.layout for pool in every(trace, events.Pool)}["host"]
    assert isinstance(layout, Layout)
    stride = layout.axis("token").stride
    inside = layout.axes[layout.order.index("token") + 1 :]
    factors = " × ".join([*(f"{axis.size} ({axis.name})" for axis in inside), f"{layout.itemsize} bytes"])
    return Answer(
        stride, f"It is {stride} bytes. In {layout.name}, a step of one token passes over {factors}."
    )


def _last_hit(trace: Trace) -> Answer:
    lookup = list(every(trace, events.Lookup))[-1]
    tokens = sum(lookup.hits.values())
    return Answer(
        tokens,
        f"{lookup.request} reused {count(tokens, 'token')}: {count(len(lookup.nodes), 'whole block')}, "
        f"shared, and {lookup.partial_tokens} of the next, copied. Nothing after the first difference "
        "can be reused, even where the words are the same again.",
    )


def _pushed_out(trace: Trace) -> Answer:
    name = list(every(trace, events.Request))[1].request
    blocks = sum(event.by == name and event.pool == "device" for event in every(trace, events.Evict))
    return Answer(
        blocks,
        f"{name} pushed {count(blocks, 'block')} off the device. Free blocks go first, and then cached ones, "
        "from the end of a prompt backwards: its start is what others are likeliest to share.",
    )


def _onboard_waits(trace: Trace) -> Answer:
    recorded = {record.event: record.stream for record in every(trace, events.Record)}
    wait = next(wait for wait in every(trace, events.Wait) if wait.stream == "onboard")
    stream = str(recorded[wait.event])
    return Answer(
        stream,
        f"At step {wait.step}, onboard waits for {wait.event}, an event of the {stream} stream. The block "
        "that it is about to fill held something else, which must be saved before it is overwritten.",
    )


def _paging(about: str, size: int, blocks: int, **options: Any) -> Trial:
    options |= {"block_size": size, "device_blocks": blocks, "host_blocks": 0, "reuse": False}
    prompts = {**visits(["alice", "bob"]), "carol": secret_prompt("carol", "shy yak", system=["Hello."])}
    return Trial(f"three requests in {blocks} blocks of {size}, {about}", prompts, options)


def _branches(size: int) -> Trial:
    """Siblings that share more or less, words that agree again after a difference, and an exact repeat."""
    secrets = ["red fox", "blue owl", "red owl", "blue fox", "red fox", "blue owl"]
    prompts = {f"alice-{n}": secret_prompt("alice", secret) for n, secret in enumerate(secrets, 1)}
    prompts |= {f"{name}-1": secret_prompt(name, "red fox") for name in ("bob", "carol")}
    prompts |= {"carol-2": secret_prompt("carol", "red yak"), "bob-2": secret_prompt("bob", "shy yak")}
    return Trial(f"similar prompts in blocks of {size}", prompts, {"block_size": size, "max_batch": 1})


def _shop(about: str, names: str, blocks: int, size: int = 4) -> Trial:
    options = {"block_size": size, "device_blocks": blocks, "host_blocks": 40}
    return Trial(about, visits(names.split()), {**options, "max_batch": 1, "partial_reuse": False})


_THROUGH = {"write_policy": "write-through", "max_batch": 1, "host_blocks": 64}

BASICS = [
    Lesson(
        "Paged blocks",
        _first_table,
        CacheManager,
        ["grow"],
        [
            _paging("with room to spare", 4, 40),
            _paging("with room to spare", 8, 20),
            _paging("with room to spare", 3, 40),
            _paging("with room to spare", 1, 80),
            _paging("with prompts cut into chunks", 4, 40, max_batch_tokens=6),
            _paging("too few for all at once", 4, 10),
            _paging("too few for all at once", 2, 19),
            _paging("only just enough", 8, 9),
        ],
        [goals.no_spare_blocks, goals.no_needless_preemption],
        {
            "error": "A token had no slot to go to. Does a block that is only partly full count in your sum?",
            "leak": "Every block that you take must go into request.blocks, or nobody will give it back.",
        },
    ),
    Lesson(
        "Strides and layouts",
        _token_stride,
        Connector,
        ["gather"],
        [hand_over("HND", size, blocks) for size, blocks in ((4, 12), (8, 7), (16, 5), (3, 20))],
        [goals.full_reuse],
        {
            "corrupt-bytes": "The numbers that arrived are not those that were written, so a stride or the "
            "start is wrong. The runs differ in their sizes: work both out from the sizes."
        },
    ),
    Lesson(
        "Prefix and partial reuse",
        _last_hit,
        CacheManager,
        ["lookup"],
        [
            *map(_branches, (4, 8, 5, 16)),
            *(Trial("a crowd", crowd(seed), {"block_size": 4, "max_batch": 1}) for seed in range(2)),
        ],
        [goals.full_reuse],
        {
            "foreign-read": "A request was given KV that was computed after other words. Count only the "
            "tokens before the first difference.",
            "unwritten-read": "A request was promised more tokens than that block holds.",
            "error": "Return the whole nodes, one child, and how many leading tokens it shares. If no child "
            "shares any, return None and 0. Leave the prompt's last token out.",
        },
    ),
    Lesson(
        "Offload and onboard",
        _pushed_out,
        CountingTiers,
        ["victims"],
        [
            _shop("one regular", "alice bob alice carol dave alice erin frank alice", 10),
            _shop("a regular who comes late", "alice bob carol dave carol erin frank grace carol", 9),
            _shop("two regulars", "erin dave erin dave bob carol dave alice frank erin dave", 13),
            _shop("one regular, in blocks of 2", "bob alice bob carol dave bob erin frank bob", 18, 2),
            _shop("a device too small to keep anyone", "alice bob alice bob carol", 6),
        ],
        [goals.regulars_stay],
        {"error": "Return a list of exactly count idle nodes, even if that means a regular's."},
        may_borrow=True,
    ),
    Lesson(
        "Streams and events",
        _onboard_waits,
        Transfers,
        ["offload"],
        [
            *orders(
                "three visits",
                visits(["alice", "bob", "alice"]),
                {**_THROUGH, "block_size": 4, "device_blocks": 8},
            ),
            *orders("a crowd", crowd(0), {**_THROUGH, "block_size": 8, "device_blocks": 4}, seeds=1),
        ],
        [goals.no_stalls, goals.full_reuse],
        {
            "race": "Nothing orders the two accesses below. Which stream must wait, for an event on which "
            "other? The wait must be queued before the copy.",
            "unwritten-read": "The host's block was used later, but nothing had been copied into it.",
        },
    ),
]

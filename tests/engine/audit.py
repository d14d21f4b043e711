"""What must hold of any run, judged by a dense oracle and by the trace's own account of the cache."""

from collections import Counter, defaultdict
from functools import cache
from random import Random

import numpy as np
from models import dense

from kvscope.analysis.state import State


class Audit:
    """Give it to `run_workload` as `on_step`, and then call `finish`."""

    def __init__(self):
        self.state = State()
        self.kv_seen = defaultdict(list)

    def __call__(self, engine):
        for event in engine.trace.log.between(self.state.count, len(engine.trace)):
            self.state.apply(event)
        check_blocks(engine)
        check_state(engine, self.state)
        for name in engine.parts.cache.pool_tables:
            pool, layers = engine.parts.cache.pages[name].logical, self.state.pools[name].layers
            for request in engine.parts.scheduler.running:
                table = request.table(name)
                start = table.first * engine.settings.block_size
                kv = pool[:, :, table.blocks[table.first :]].cpu().flatten(2, 3)
                self.kv_seen[request].append((layers, start, kv[:, :, : request.computed - start]))

    def finish(self, engine, requests):
        self(engine)
        assert not engine.requests
        assert not any(self.state.flights.values())
        for request in requests:
            kv = check_reply(request, engine.model.stop_tokens, tuple(engine.model.network.windows))
            # The model shrugs off damage to most of a prompt, so its replies alone would miss a lot.
            for layers, start, seen in self.kv_seen[request]:
                error = (seen - kv[layers, :, start : start + seen.shape[2]]).abs().max()
                assert error < 1e-3, f"the KV of {request} is wrong"
        assert engine.trace.findings == []


@cache
def _network(windows):
    network = dense.load().network
    network.windows = windows or network.windows
    return network


def check_reply(request, stop_tokens, windows=None):
    """Each token must be the one that a pass with no cache chooses after those before it. Returns the KV."""
    options, tokens = request.sampling, request.tokens
    oracle = dense.Sequence(_network(windows), len(request.sequence))
    logits = oracle.feed(request.prompt + tokens)[len(request.prompt) - 1 : -1]
    if options.temperature:
        for position, (row, token) in enumerate(zip(logits, tokens, strict=True), len(request.prompt)):
            assert _may_draw(row, token, options, position), f"the reply of {request} is wrong"
    else:
        assert tokens == logits.argmax(-1).tolist(), f"the reply of {request} is wrong"

    stops = [token in stop_tokens and not options.ignore_eos for token in tokens]
    assert not any(stops[:-1])
    assert len(tokens) <= options.max_tokens
    expected = "stop" if any(stops) else "length" if len(tokens) == options.max_tokens else "abort"
    assert request.finish_reason == expected
    return oracle.kv


def _may_draw(logits, token, options, position, rounding=1e-4):
    weights = (logits.double() / options.temperature).softmax(-1).numpy()
    order = np.argsort(-weights)
    above = (weights[order].cumsum() - weights[order])[order.argsort()]
    noise = Random(f"{options.seed}:{position}").random()
    for top_p in (options.top_p - rounding, options.top_p, options.top_p + rounding):
        kept = weights * (above < top_p)
        kept /= kept.sum()
        if kept[token] and -rounding <= noise - kept[:token].sum() <= kept[token] + rounding:
            return True
    return False


def tree_nodes(engine):
    return [node for root in engine.parts.tiers.tree.roots.values() for node in root.subtree()[:-1]]


def check_blocks(engine):
    """Each block is free, or held by exactly the requests and the node that use it."""
    nodes = tree_nodes(engine)
    assert all(node.blocks for node in nodes)
    for name, pool in engine.parts.tiers.pools.items():
        expected = Counter((node.blocks[name], "cache") for node in nodes if name in node.blocks)
        if name in engine.parts.cache.pool_tables:
            expected.update((b, r.name) for r in engine.requests for b in r.table(name).blocks if b != -1)
        held = Counter((block, holder) for block, holders in pool.holders.items() for holder in holders)
        assert held == expected, "blocks are not conserved"
        assert set(held.values()) <= {1}
        pages = engine.parts.cache.pages.get(name)
        assert sorted([*pool.free, *pool.holders]) == list(range(pages.sizes.block if pages else 0))
        assert set(pool.idle) == {block for block, holders in pool.holders.items() if holders == ["cache"]}


def check_state(engine, state):
    for name, blocks in state.blocks.items():
        holders = {number: block.holders for number, block in blocks.items() if block.holders}
        assert holders == engine.parts.tiers.pools[name].holders

    nodes = tree_nodes(engine)
    assert {name: (node.parent, tuple(node.tokens), node.blocks) for name, node in state.nodes.items()} == {
        node.id: (node.parent.id if node.depth > 1 else None, node.tokens, node.blocks) for node in nodes
    }
    for node in nodes:
        for pool, block in node.blocks.items():
            assert tuple(state.blocks[pool][block].tokens[: len(node.tokens)]) == node.tokens

    assert {name for name, seen in state.requests.items() if not seen.finished} == {
        request.name for request in engine.requests
    }
    for request in engine.requests:
        seen = state.requests[request.name]
        status = "running" if request.blocks else "preempted" if request.preemptions else "waiting"
        assert (seen.status, seen.tokens, seen.computed) == (status, request.sequence, request.computed)
        assert seen.held == len(request.blocks) + len(request.window.blocks) - request.window.first
        for pool, on_device in engine.parts.cache.pool_tables.items():
            table = request.table(pool)
            sent = slice(table.first, table.uploaded)
            assert seen.tables.get(pool, [])[: table.uploaded] == table.blocks[: table.uploaded]
            assert on_device[request.row, sent].tolist() == table.blocks[sent]

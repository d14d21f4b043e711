"""The rows that panes draw: of a pool, a block, a request and a node."""

import json
from typing import Any

from kvscope.analysis.ranks import difference
from kvscope.analysis.state import State
from kvscope.log import events as ev
from kvscope.widgets.selection import node_key

Row = dict[str, Any]

SHOWN_TOKENS = 64


def changes(old: Row, new: Row) -> Row:
    """The fields that differ. A block table that only grew, as it does in each step, is not sent again."""
    fields = {name: value for name, value in new.items() if value != old[name]}
    if "tables" in fields and len(old["tables"]) == len(new["tables"]):
        pairs = [(was, now) for (_, was), (_, now) in zip(old["tables"], new["tables"], strict=True)]
        if all(now[: len(was)] == was for was, now in pairs):
            del fields["tables"]
            fields["grown"] = [now[len(was) :] for was, now in pairs]
    return fields


def pool_row(pool: ev.Pool) -> Row:
    return {
        "blocks": pool.blocks,
        "blockSize": pool.block_size,
        "tier": pool.tier,
        "rank": pool.rank,
        "sink": [block for block in pool.sink if 0 <= block < pool.blocks],
        "numbered": pool.numbered,
        "layout": pool.layout,
    }


def block_row(state: State, pool: str, number: int) -> Row | None:
    block = state.blocks[pool].get(number)
    if block is None:
        return None
    return {
        "status": block.status,
        "refs": len(block.holders),
        "locks": block.locks,
        "holders": block.holders[:8],
        "pieces": state.pieces(block.tokens[:SHOWN_TOKENS]),
        "filled": len(block.tokens),
        "request": block.request,
        "start": block.start,
        "flight": "in" if block.inbound else "out" if block.outbound else None,
    }


def request_row(state: State, name: str) -> Row | None:
    request = state.requests.get(name)
    if request is None:
        return None
    lookups = request.lookups.values()
    return {
        "order": request.arrived,
        "status": request.status,
        "finished": request.finished,
        "length": len(request.tokens),
        "prompt": state.text(request.tokens[max(0, request.prompt - 48) : request.prompt]),
        "reply": state.text(request.tokens[max(request.prompt, len(request.tokens) - 16) :]),
        "identity": json.dumps(request.identity) if request.identity else None,
        "tables": [(pool, list(table)) for pool, table in request.tables.items()],
        "hits": [hit for lookup in lookups for hit in lookup.hits.items()] if lookups else None,
        "paths": [list(map(node_key, lookup.nodes)) for lookup in lookups],
        "partials": [(node_key(one.partial), one.partial_tokens) for one in lookups if one.partial_tokens],
    }


def node_row(state: State, name: ev.Name) -> Row | None:
    node = state.nodes.get(name)
    if node is None:
        return None
    return {
        "parent": node_key(node.parent),
        "rank": node.rank,
        "differs": difference(state, node) if state.ranked and not state.tree_only else None,
        "pieces": state.pieces(node.tokens[:SHOWN_TOKENS]),
        "length": len(node.tokens),
        "identity": json.dumps(node.identity, sort_keys=True) if node.identity else None,
        "copies": list(node.blocks.items()),
        "repeats": list(node.repeats.items()),
    }

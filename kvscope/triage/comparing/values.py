"""The KV values themselves, as two live engines hold them now."""

import json

import torch

from kvscope.engine.blocks import DEVICE, HOST
from kvscope.engine.engine import Engine
from kvscope.engine.manager import source
from kvscope.triage.comparing.differences import Error
from kvscope.triage.comparing.numbers import Twins
from kvscope.triage.comparing.runs import Request


def kv_error(a: Engine, b: Engine, matched: list[Twins]) -> Error | None:
    """The largest distance between one layer's keys, or values, at a position, relative to their size."""
    worst, compared = (0.0, "", 0), 0
    for twins in matched:
        ours, theirs = _places(a, twins.pair[0], twins.shared), _places(b, twins.pair[1], twins.shared)
        if not (common := sorted(ours.keys() & theirs.keys())):
            continue
        one, other = _read(a, [ours[p] for p in common]), _read(b, [theirs[p] for p in common])
        if one.shape != other.shape:
            return None
        scale = torch.maximum(one.norm(dim=-1), other.norm(dim=-1)).clamp(min=1e-30)
        errors = ((one - other).norm(dim=-1) / scale).nan_to_num(2, 2).amax((0, 1))
        if not compared or errors.max() > worst[0]:
            worst = (float(errors.max()), twins.name, common[int(errors.argmax())])
        compared += len(common)
    return Error(worst[0], compared, *worst[1:]) if compared else None


def _places(engine: Engine, request: Request, stop: int) -> dict[int, tuple[str, int]]:
    """The pool and slot of each position that is still held, and that no copy is on its way to."""
    parts, size = engine.parts, engine.settings.block_size
    running = next((r for r in engine.requests if r.name == request.name and r.blocks), None)
    if running:
        blocks, stop = [(DEVICE, block) for block in running.blocks], min(stop, running.computed)
    else:
        key = json.dumps(request.event.identity, sort_keys=True)
        nodes, partial, tokens = parts.tiers.tree.match(key, request.tokens[:stop])
        blocks = [source(node) for node in (*nodes, partial) if node]
        stop = len(nodes) * size + tokens
    return {
        position: (pool, block * size + position % size)
        for number, (pool, block) in enumerate(blocks)
        if not parts.fences.hazards([(pool, block)], [])
        for position in range(number * size, min((number + 1) * size, stop))
    }


def _read(engine: Engine, places: list[tuple[str, int]]) -> torch.Tensor:
    """(layer, kv, position, head and dim)"""
    rows, found = [], []
    for pool in (DEVICE, HOST):
        if here := [row for row, (home, _) in enumerate(places) if home == pool]:
            slots = torch.tensor([places[row][1] for row in here], device="cpu")
            found.append(engine.parts.cache.pages[pool].read(slots).float().cpu())
            rows += here
    return torch.cat(found, 2)[:, :, torch.tensor(rows, device="cpu").argsort()].flatten(3)

"""How the reuse trees of several ranks differ."""

from kvscope.analysis.parts import Node
from kvscope.analysis.state import State
from kvscope.analysis.words import listing, numbered


def difference(state: State, node: Node) -> str | None:
    """What other ranks have in place of this node, or None if they all have it in the same tiers."""
    # Ranks that are known only from their event streams are data-parallel, and meant to differ.
    pools = (pool for pool in state.pools.values() if pool.tier == "device" and pool.numbered)
    tiers: dict[int, set[str]] = {pool.rank: set() for pool in pools}
    if len(tiers) < 2:
        return None
    for twin in map(state.nodes.__getitem__, state.twins[node.prefix]):
        tiers.setdefault(twin.rank, set()).update(state.pools[pool].tier for pool in twin.blocks)
    absent = sorted(rank for rank, held in tiers.items() if not held)
    notes = [f"not on {numbered('rank', absent)}"] if absent else []
    notes += [
        f"rank {rank}: {listing(sorted(held))}"
        for rank, held in sorted(tiers.items())
        if held and held != tiers[node.rank]
    ]
    return "; ".join(notes) or None

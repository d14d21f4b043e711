"""Words for contents and holders, shared by the checks."""

from collections.abc import Iterable

from kvscope.analysis.checks.labels import Chain
from kvscope.analysis.checks.shadows import Block, Facts
from kvscope.analysis.checks.sites import who
from kvscope.analysis.words import listing, numbered, quoted


def holders(block: Block) -> str:
    return listing(map(quoted, block.holders))


def content(chain: Chain | None, positions: Iterable[int]) -> str:
    if chain is None:
        return "padding"
    finished = f" (finished at {chain.finished})" if chain.finished else ""
    return f"{numbered('position', positions)} of {who(chain.name)}{finished}"


def held(facts: Facts | None, offsets: Iterable[int]) -> str:
    """What these offsets hold, or "" if nothing is known."""
    found: dict[Chain | None, list[int]] = {}
    for offset in offsets:
        if facts and (fact := facts[offset]):
            found.setdefault(fact.origin.chain, []).append(offset + fact.shift)
    return listing(content(chain, positions) for chain, positions in found.items())

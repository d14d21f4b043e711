"""What an access says of itself: `out-of-bounds`, `length-mismatch` and `layout-mismatch`."""

from functools import partial

from kvscope.analysis.checks.causes import Cause, Ledger
from kvscope.analysis.checks.shadows import PoolShadow
from kvscope.analysis.words import count
from kvscope.layouts import Layout
from kvscope.log.findings import Finding

Role = tuple[str, int]


def outside(
    ledger: Ledger,
    role: Role,
    pool: PoolShadow,
    block: int,
    slot: int | None,
    request: str | None,
    under: Cause | None = None,
) -> Cause:
    def word() -> Finding:
        place = f"block {block}" if slot is None else f"slot {slot} (block {block})"
        extent = f"{count(pool.event.blocks, 'block')} of {count(pool.size, 'slot')}"
        message = f"{place} lies outside {pool.name}, which has {extent}"
        return Finding(message=message, pool=pool.name, block=block, slot=slot, request=request)

    return ledger.file("out-of-bounds", [role], word, under=under)


def uneven(
    ledger: Ledger,
    role: Role,
    pool: PoolShadow,
    request: str | None,
    flavour: str,
    message: str,
    under: Cause | None = None,
) -> Cause:
    word = partial(Finding, message=message, pool=pool.name, request=request)
    return ledger.file("length-mismatch", [role], word, flavour=flavour, under=under)


class Layouts:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.declared = False
        self.unanswered: set[str] = set()  # pools that give nothing to compare a declaration with

    def check(
        self, role: Role, pool: PoolShadow, request: str | None, layout: Layout | str | None, ndim: int | None
    ) -> Cause | None:
        self.declared = True
        own, own_ndim = pool.event.layout, pool.event.ndim
        if (layout is not None and own is None) or (ndim is not None and own_ndim is None):
            self.unanswered.add(pool.name)
        if ndim is not None and own_ndim is not None and ndim != own_ndim:
            claim = f"a tensor of rank {ndim}, but it has rank {own_ndim}"
        elif layout is None or own is None or _alike(layout, own):
            return None
        elif _name(layout) == _name(own):
            claim = f"{_name(own)} with other sizes, strides or dtype than it has"
        else:
            claim = f"{_name(layout)}, but it is {_name(own)}"

        def word() -> Finding:
            sides = (("The pool", own), (f"The {role[0]}", layout))
            details = [f"{side}: {given}." for side, given in sides if isinstance(given, Layout)]
            message = f"a {role[0]} takes {pool.name} for {claim}"
            return Finding(message=message, pool=pool.name, request=request, details=details)

        return self.ledger.file("layout-mismatch", [role], word, flavour=(role[0], claim))


def _name(layout: Layout | str) -> str:
    return layout if isinstance(layout, str) else layout.name


def _alike(one: Layout | str, other: Layout | str) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return _name(one) == _name(other)
    # Full layouts are alike if they put every element at the same byte. An axis of size 1 moves none.
    axes = [{axis for axis in layout.axes if axis.size > 1} for layout in (one, other)]
    return (one.dtype, one.itemsize, axes[0]) == (other.dtype, other.itemsize, axes[1])

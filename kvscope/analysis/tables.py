"""Which slots an access touches, whichever way the log spells them."""

from msgspec import Struct

from kvscope.log.events import Access, Table


def splice(table: list[int], start: int, blocks: list[int]) -> None:
    """Set entries from `start` on. Entries that were never set are -1."""
    table.extend([-1] * (start - len(table)))
    table[start : start + len(blocks)] = blocks


def joined(dims: list[tuple[int, int]]) -> list[range]:
    """The same elements, with none in two ranges."""
    spans, reach = [], 0
    for start, stop in sorted(dims):
        if stop > reach:
            spans.append(range(max(start, reach), stop))
            reach = stop
    return spans


class Tables(Struct):
    """Block tables as the kernels see them: a reused row keeps its old tail."""

    rows: dict[str, list[int]] = {}

    def apply(self, event: Table) -> None:
        splice(self.rows.setdefault(table_key(event), []), event.start, event.blocks)

    def blocks(self, access: Access, block_size: int) -> list[int]:
        """The blocks behind an access that has a `length`, from the one that holds `start`.

        The list is too short if the log gives too few.
        """
        first = access.start // block_size
        count = -(-(access.start + access.length) // block_size) - first if access.length else 0
        if access.blocks is not None:
            return access.blocks[:count]
        return self.rows.get(table_key(access), [])[first : first + count]

    def slots(self, access: Access, block_size: int) -> list[int]:
        """One slot a position, from `start`. A table entry of -1 gives slot -1."""
        if access.slots is not None:
            return access.slots
        slots: list[int] = []
        for block in self.blocks(access, block_size):
            slots += [-1] * block_size if block == -1 else range(block * block_size, (block + 1) * block_size)
        skip = access.start % block_size
        return slots[skip : skip + (access.length or 0)]


def table_key(event: Table | Access) -> str:
    if event.row is None:
        return f"{event.pool!r} {event.request!r}"
    return f"{event.pool!r} {event.rank} {event.row}"

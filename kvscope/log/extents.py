"""What lines stand for without listing it. Every analysis would keep it, so a file pays as it is read."""

from kvscope.log.budget import Budget
from kvscope.log.events import Access, Copy, Ownership, Pool, Table, Write

SMALL = 256
"""A block or table up to this long costs no more than the line that names it has earned."""

_ENTRY_BYTES = 16


class Extents:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._tables: dict[object, int] = {}
        self._blocks: set[tuple[str, int]] = set()

    def access(self, event: Access, pool: Pool) -> None:
        if event.slots is None and isinstance(event, Write):
            self._budget.keep(_ENTRY_BYTES * event.size, "the slots that writes stand for")
        self.table(event, event.start // pool.block_size)

    def table(self, event: Table | Access, start: int) -> None:
        if start > SMALL:
            for key in (event.pool, event.request), (event.pool, event.rank, event.row):
                if key[-1] is not None and (more := start - self._tables.get(key, 0)) > 0:
                    self._budget.keep(_ENTRY_BYTES * more, "block tables of this length")
                    self._tables[key] = start

    def blocks(self, event: Ownership | Copy, pool: Pool) -> None:
        size = pool.block_size
        numbers = event.blocks if isinstance(event, Ownership) else {slot // size for slot in event.dst_slots}
        new = {(pool.pool, number) for number in numbers if 0 <= number < pool.blocks} - self._blocks
        self._budget.keep(_ENTRY_BYTES * size * len(new), f"so many blocks of {size:,} slots")
        self._blocks |= new

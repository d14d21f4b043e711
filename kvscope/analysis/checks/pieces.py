"""Cutting an access into pieces, so that checks work by the block rather than by the slot."""

Piece = tuple[int, int, int]
"""A first position, its slot, and how many follow it in the same block. Padding has slot -1."""


def of_slots(slots: list[int], start: int, stop: int, base: int, size: int) -> list[Piece]:
    """Positions `start` up to `stop`, where `slots[0]` is that of position `base`."""
    row, end = start - base, stop - base
    if size == 1 and -1 not in (listed := slots[row:end]):
        return [(position, slot, 1) for position, slot in enumerate(listed, start)]
    pieces = []
    while row < end:
        slot, length = slots[row], 1
        if slot == -1:
            while row + length < end and slots[row + length] == -1:
                length += 1
        elif slot >= 0 and row + 1 < end and slots[row + 1] == slot + 1:
            length = min(size - slot % size, end - row)
            last = row + length - 1
            if slots[last] != slot + length - 1 or slots[row : last + 1] != list(range(slot, slot + length)):
                length = next(step for step in range(length) if slots[row + step] != slot + step)
        pieces.append((base + row, slot, length))
        row += length
    return pieces


def of_blocks(blocks: list[int], start: int, stop: int, base: int, size: int) -> list[Piece]:
    """Positions `start` up to `stop`, where `blocks[0]` holds position `base`."""
    pieces: list[Piece] = []
    first = base // size
    while start < stop:
        block, offset = blocks[start // size - first], start % size
        length = size - offset if start + size - offset < stop else stop - start
        if block != -1:
            pieces.append((start, block * size + offset, length))
        elif pieces and pieces[-1][1] == -1:
            pieces[-1] = (pieces[-1][0], -1, pieces[-1][2] + length)
        else:
            pieces.append((start, -1, length))
        start += length
    return pieces

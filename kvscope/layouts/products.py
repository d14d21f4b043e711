"""Solve equations such as N·H·D = 2048 and D = 128, which is all that a shape and its strides can say."""

from fractions import Fraction

Equation = tuple[frozenset[str], Fraction]
"""Some whole numbers, by name, and their product."""


def solve(equations: list[Equation]) -> dict[frozenset[str], int] | None:
    """The smallest products that the equations fix, or None if they contradict each other."""
    solved: dict[frozenset[str], int] = {}
    pending = list(equations)
    while pending:
        names, value = pending.pop()
        for known, product in solved.items():
            if known <= names:
                names, value = names - known, value / product
        if value.denominator != 1 or value < 1 or (not names and value != 1):
            return None
        if value == 1 and len(names) > 1:
            pending += [(frozenset([name]), value) for name in names]
        elif names:
            pending += [(wider, Fraction(solved.pop(wider))) for wider in list(solved) if names < wider]
            solved[names] = int(value)
    return solved

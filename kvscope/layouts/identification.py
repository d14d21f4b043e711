"""Which named layouts a tensor could be. Shape and strides rarely leave only one, so all are listed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any

from kvscope.layouts.catalog import CATALOG, Family
from kvscope.layouts.layout import Layout
from kvscope.layouts.named import ITEMSIZES, SIZES, divisor, dtype_name, named_layout, positive
from kvscope.layouts.products import Equation, solve
from kvscope.layouts.text import table

_WORDS = {**SIZES, "g": "heads_per_group"}


@dataclass(frozen=True)
class Fit:
    """One reading of a tensor: `view` says what each of its axes is, in the catalog's symbols."""

    name: str
    view: str
    dtype: str
    sizes: dict[str, int]
    products: dict[tuple[str, ...], int]  # sizes of which only the product is known

    @property
    def source(self) -> str:
        return CATALOG[self.name].source

    @property
    def has_indexer_rows(self) -> bool:
        """Whether it takes the sparse-attention indexer's rows for MLA's."""
        return "MLA" in self.name and ITEMSIZES[self.dtype] == 1 and self.sizes.get("head_dim") == 132

    def layout(self, **sizes: int) -> Layout:
        """The whole layout, given the sizes that the tensor leaves open. One layer's tensor is one layer."""
        equations = [((name,), size) for name, size in self.sizes.items()] + list(self.products.items())
        equations += [((name,), size) for name, size in _known(sizes).items()]
        solved = solve([(frozenset(names), Fraction(size)) for names, size in equations])
        if solved is None:
            raise ValueError(f"{sizes} contradicts the tensor, which gives {self._sizes()}")
        if unknown := [name for name in SIZES.values() if any(name in k and len(k) > 1 for k in solved)]:
            raise ValueError(
                f"{self.name} needs more of {', '.join(unknown)}; the tensor gives {self._sizes()}"
            )
        found = {"layers": 1, "blocks": 1} | {name: size for (name,), size in solved.items()}
        return named_layout(self.name, dtype=self.dtype, **found)

    def _sizes(self) -> str:
        products = {"*".join(names): size for names, size in self.products.items()}
        return " ".join(f"{name}={size}" for name, size in (self.sizes | products).items())


@dataclass(frozen=True, repr=False)
class Identification:
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    fits: tuple[Fit, ...]
    near: tuple[str, ...] = ()  # if none fits, the layouts that have this shape with other strides
    unlikely: tuple[Fit, ...] = ()  # readings that fit too, but only by a coincidence
    in_bytes: bool = False  # the strides fit only as bytes, which is how NumPy counts them

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(fit.name for fit in self.fits))

    @property
    def ambiguous(self) -> bool:
        return len(self.fits) > 1

    def __iter__(self) -> Iterator[Fit]:
        return iter(self.fits)

    def __len__(self) -> int:
        return len(self.fits)

    def __getitem__(self, key: int | str) -> Fit:
        """A fit by its place in the list, or the first of that name."""
        if isinstance(key, int):
            return self.fits[key]
        for fit in (*self.fits, *self.unlikely):
            if fit.name == key:
                return fit
        raise KeyError(f"{key!r} does not fit; those that do: {', '.join(self.names) or 'none'}")

    def __repr__(self) -> str:
        strides = "any strides" if self.strides is None else f"strides {self.strides}"
        subject = f"{self.dtype} of shape {self.shape} and {strides}{' in bytes' if self.in_bytes else ''}"
        if not self.fits:
            hint = f" With other strides it would be {', '.join(self.near)}; is it padded or a slice?"
            hint += " Strides are read in elements, as torch counts them, or else in bytes, as NumPy does."
            return f"No known layout fits {subject}.{hint if self.near else ''}"
        rows = [(fit.name, f"({', '.join(fit.view.split())})", fit._sizes(), fit.source) for fit in self.fits]
        verdict = f"Ambiguous: {len(rows)} readings fit" if self.ambiguous else "One layout fits"
        lines = [f"{verdict} {subject}.", *table(rows)]
        if self.ambiguous:
            lines.append(
                "Known sizes, such as block_size= and heads=, narrow this; the engine's version settles it."
            )
        if others := dict.fromkeys(fit.name for fit in self.unlikely if fit.name not in self.names):
            lines.append(
                "Only with one layer, one block or as many heads as layers, it could also be "
                f"{', '.join(others)}. If so, give that size."
            )
        if any(fit.has_indexer_rows for fit in self.fits):
            lines.append(
                "Rows of 132 bytes are those of the sparse-attention indexer, and not MLA's: 128 values and "
                "a float32 scale. Was the indexer's pool taken for the KV pool?"
            )
        lines += [f"Unchecked for {n}: {CATALOG[n].unchecked}." for n in self.names if CATALOG[n].unchecked]
        return "\n".join(lines)


def identify(
    tensor: Any = None,
    *,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dtype: Any = None,
    **sizes: int,
) -> Identification:
    """All the layouts that fit a torch tensor, a numpy array, or a shape, a dtype and strides.

    The tensor may be a whole pool, one layer, or its keys or values. `sizes` are any that you know, by the
    names that `named_layout` takes. Strides count elements or, if nothing fits so, bytes. No value is read.
    """
    if tensor is not None:
        if (shape, strides, dtype) != (None, None, None):
            raise TypeError("identify takes a tensor or shape=, strides= and dtype=, not both")
        shape, strides, dtype = _metadata(tensor)
    if not isinstance(shape, Sequence) or dtype is None:
        raise TypeError("identify needs a tensor, or shape= as a tuple and dtype=")
    shape = tuple(positive("each size of shape", size) for size in shape)
    if strides is not None:
        if not isinstance(strides, Sequence) or len(strides) != len(shape):
            raise ValueError(f"shape {shape} needs {len(shape)} strides, got {strides!r}")
        # Nothing is ever multiplied by the stride of an axis of size 1, and it may even be 0.
        strides = tuple(
            positive("each stride", s) if n > 1 else s for n, s in zip(shape, strides, strict=True)
        )
    dtype, known = dtype_name(dtype), _known(sizes)
    fits, in_bytes = tuple(_fits(shape, strides, dtype, known)), False
    if not fits and strides and tensor is None:
        in_elements = [Fraction(stride, ITEMSIZES[dtype]) for stride in strides]
        fits = tuple(_fits(shape, in_elements, dtype, known))
        in_bytes = bool(fits)
    near = () if fits else tuple(dict.fromkeys(fit.name for fit in _fits(shape, None, dtype, known)))
    likely = tuple(fit for fit in fits if not _is_coincidence(fit, known)) or fits
    unlikely = tuple(fit for fit in fits if fit not in likely)
    return Identification(shape, strides, dtype, likely, near, unlikely, in_bytes)


def _is_coincidence(fit: Fit, known: dict[str, int]) -> bool:
    """Whether it needs a size that was not given, and that a real pool would hardly have."""
    guessed = {name: size for name, size in fit.sizes.items() if name not in known}
    if guessed.get("blocks") == 1:
        return True
    if "L" in fit.view:
        return False
    # A cross-layer pool of one layer is just a layer. And the axis that has the layers' size is the layers.
    return guessed.get("layers") == 1 or guessed.get("heads", 0) == known.get("layers") != 1


def _metadata(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...], Any]:
    if hasattr(tensor, "stride"):
        return tuple(tensor.shape), tensor.stride(), tensor.dtype
    if hasattr(tensor, "strides") and hasattr(tensor, "flags"):
        return tensor.shape, tuple(stride // tensor.itemsize for stride in tensor.strides), tensor.dtype
    raise TypeError(
        f"identify takes a tensor or an array, not {type(tensor).__name__}; or pass shape= and dtype="
    )


def _known(sizes: dict[str, int]) -> dict[str, int]:
    for name in sizes:
        if name not in SIZES.values():
            raise TypeError(f"unknown size {name!r}; choose from {', '.join(SIZES.values())}")
    return {name: positive(name, size) for name, size in sizes.items()}


def _fits(
    shape: tuple[int, ...], strides: Sequence[int | Fraction] | None, dtype: str, known: dict[str, int]
) -> Iterator[Fit]:
    itemsize = ITEMSIZES[dtype]
    for name, family in CATALOG.items():
        if family.itemsize not in (None, itemsize):
            continue
        for view, order in _views(family).items():
            axes = [axis.split("*") for axis in view.split()]
            if len(axes) != len(shape):
                continue
            facts: list[tuple[list[str], int | Fraction]] = [
                *zip(axes, shape, strict=True),
                *_told(family, known),
            ]
            for at, (axis, size, stride) in enumerate(zip(axes, shape, strides or (), strict=False)):
                if size > 1 and axis != ["1"]:
                    inner = order[order.index(axis[-1]) + 1 :] if order else list(chain(*axes[at + 1 :]))
                    facts.append((inner, stride))
            solved = solve([_equation(symbols, value, itemsize) for symbols, value in facts])
            if solved is not None and _divisible(family, solved, itemsize):
                yield _fit(name, view, dtype, solved)


def _views(family: Family) -> dict[str, list[str] | None]:
    """Each shape in which it may be met, with the order that gives its strides, or None if contiguous."""
    whole = [] if family.parts else [family.order, family.order.removeprefix("L ")]
    # Kernels are mostly handed one layer's keys or values, which keep the strides of the whole.
    halves = [view.replace("2*", "").replace("2 ", "") for view in family.views if "L" not in view]
    # A view of a layout with parts passes them off as token-major.
    order = f"{family.order} N H D".split() if family.parts else family.order.split()
    return {**dict.fromkeys(family.shapes), **dict.fromkeys([*family.views, *whole, *halves], order)}


def _told(family: Family, known: dict[str, int]) -> Iterator[tuple[list[str], int]]:
    letters = {symbol[0] for symbol in family.symbols}
    for letter, name in SIZES.items():
        if name in known and letter in letters:
            yield [letter], known[name]
        elif name in known and letter == "H":
            yield ["G", "g"] if "G" in letters else [], known[name]


def _equation(symbols: list[str], value: int | Fraction, itemsize: int) -> Equation:
    names, rest = set(), Fraction(value)
    for symbol in symbols:
        if symbol[0].isdigit():
            rest /= Fraction(symbol)
        elif "%" in symbol:
            rest /= divisor(symbol, itemsize)
        else:
            names.add(symbol[0])
            rest *= divisor(symbol, itemsize)
    return frozenset(names), rest


def _divisible(family: Family, solved: dict[frozenset[str], int], itemsize: int) -> bool:
    return not any(
        symbol[0] in names and product % divisor(symbol, itemsize)
        for symbol in family.symbols
        for names, product in solved.items()
    )


def _fit(name: str, view: str, dtype: str, solved: dict[frozenset[str], int]) -> Fit:
    found = {tuple(_WORDS[s] for s in _WORDS if s in names): size for names, size in solved.items()}
    if per_group := found.pop(("heads_per_group",), None):
        found["heads",] = per_group * found["head_groups",]
    sizes = {word: found[word,] for word in SIZES.values() if (word,) in found}
    return Fit(name, view, dtype, sizes, {names: size for names, size in found.items() if len(names) > 1})

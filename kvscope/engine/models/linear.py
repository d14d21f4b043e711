"""A linear layer that writes in place, in the form that is fastest for its device and size."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this many weights, a call to oneDNN costs more than it saves.
_PACK_FROM = 1 << 17
# oneDNN's kernels for fewer rows are slower than padding to this many.
_MIN_ROWS = 4


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight.t()
        self._bias = bias

    def write(self, x: Tensor, out: Tensor) -> None:
        if self._bias is None:
            torch.mm(x, self._weight, out=out)
        else:
            torch.addmm(self._bias, x, self._weight, out=out)

    def add(self, x: Tensor, out: Tensor) -> None:
        out.addmm_(x, self._weight)
        if self._bias is not None:
            out.add_(self._bias)


class PackedLinear(Linear):
    """Keeps its weight in oneDNN's blocked order, through the ops that torch.compile uses on a CPU.

    BLAS reorders the weight on every call, which takes as long as multiplying a decode batch by it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight)
        self._bias = bias

    def write(self, x: Tensor, out: Tensor) -> None:
        out.copy_(self._product(x))

    def add(self, x: Tensor, out: Tensor) -> None:
        out.add_(self._product(x))

    def _product(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows < _MIN_ROWS:
            return self._product(F.pad(x, (0, 0, 0, _MIN_ROWS - rows)))[:rows]
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")


def make_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """`weight` is (outputs, inputs), as checkpoints store it."""
    pack = (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _PACK_FROM
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )
    return PackedLinear(weight, bias) if pack else Linear(weight, bias)

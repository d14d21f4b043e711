"""A linear layer that writes in place."""

import torch
from torch import Tensor


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """`weight` is (outputs, inputs), as checkpoints store it."""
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

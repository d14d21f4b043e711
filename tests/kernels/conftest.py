"""Every test that takes `rig` runs three ways: on the twin, in Triton's interpreter, and on a GPU.

Triton reads TRITON_INTERPRET when it is imported, so one process cannot both interpret and compile.
The interpreter's runs are left out here, and test_interpreter.py starts a process for them.
"""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from kvscope.kernels import launch
from kvscope.kernels.pages import Pages
from kvscope.layouts import named_layout

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = ["interpreted"] if INTERPRETING else ["twin", pytest.param("cuda", marks=pytest.mark.gpu)]
GUARD = 4096
SIZES = {"layers": 2, "blocks": 6, "block_size": 4, "heads": 2, "head_dim": 8}


class Rig:
    """Makes seeded arguments on one backend's device."""

    def __init__(self, backend, seed=0):
        self.device = torch.device("cuda:0" if backend == "cuda" else "cpu")
        self.generator = torch.Generator().manual_seed(seed)

    def random(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def permutation(self, size):
        return torch.randperm(size, generator=self.generator).tolist()

    def indices(self, values):
        """Aligned to only 8 bytes, like a slice of a staging buffer."""
        values = torch.as_tensor(values, dtype=torch.int64)
        buffer = torch.zeros(values.numel() + 1, dtype=torch.int64, device=self.device)
        return buffer[1:].view(values.shape).copy_(values)

    def pages(self, name="NHD", *, dtype="float32", **sizes):
        """A random pool between two guards of NaN, so that a stray read or write shows."""
        layout = named_layout(name, **SIZES | sizes, dtype=dtype)
        memory = self.random(layout.nbytes // layout.itemsize + 2 * GUARD, dtype=getattr(torch, dtype))
        memory[:GUARD] = memory[-GUARD:] = torch.nan
        return Pages(memory[GUARD:-GUARD].view(layout.shape), layout)

    def assert_holds(self, pages, expected):
        """The pool equals `expected`, which is in logical order, and its guards are whole."""
        torch.testing.assert_close(pages.logical, expected, rtol=0, atol=0, equal_nan=True)
        memory = pages.tensor.as_strided((pages.tensor.numel() + 2 * GUARD,), (1,), 0)
        assert memory[:GUARD].isnan().all()
        assert memory[-GUARD:].isnan().all()

    def fill(self, pages, logical):
        for half, values in zip(pages.halves, logical.unbind(1), strict=True):
            half.copy_(values.reshape(half.shape))

    def on_cpu(self, pages):
        return Pages(pages.tensor.cpu(), pages.layout)

    @contextmanager
    def twin(self):
        with mock.patch.object(launch, "_uses_triton", return_value=False):
            yield

    def replayable(self, launcher, *args, **options):
        """What the launcher submits; on a GPU, the replay of a graph that captured it."""
        thunks = []
        launcher(*args, **options, submit=thunks.append)
        (thunk,) = thunks
        if self.device.type != "cuda":
            return thunk
        thunk()  # compiles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            thunk()
        return graph.replay


def mend_bfloat16_dot(monkeypatch):
    """The interpreter keeps bfloat16 as integers, and its dot would multiply those."""
    from triton import language
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened(builder, a, b, *rest):
        if a.dtype.scalar == language.bfloat16:
            a, b = (builder.cast_impl(operand, language.float32) for operand in (a, b))
        return dot(builder, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(4 if metafunc.config.getoption("--full") else 1))


@pytest.fixture(params=BACKENDS)
def rig(request, seed, monkeypatch):
    if request.param == "interpreted":
        monkeypatch.setattr(launch, "_uses_triton", lambda device: True)
        mend_bfloat16_dot(monkeypatch)
    return Rig(request.param, seed)


@pytest.fixture
def cpu():
    return Rig("twin")


@pytest.fixture
def gpu():
    return Rig("cuda")


@pytest.fixture(
    params=[
        {"name": "NHD", "block_size": 4, "heads": 2, "head_dim": 16, "dtype": "float32"},
        {"name": "HND", "block_size": 3, "heads": 3, "head_dim": 80, "dtype": "float16"},
        {"name": "NHD", "block_size": 1, "heads": 1, "head_dim": 8, "dtype": "bfloat16"},
        {"name": "HND", "block_size": 16, "heads": 2, "head_dim": 64, "dtype": "bfloat16"},
        {"name": "NHD", "block_size": 5, "heads": 2, "head_dim": 128, "dtype": "float32"},
        {"name": "fused", "block_size": 4, "heads": 3, "head_dim": 16, "dtype": "float16"},
        {"name": "x-packed", "block_size": 5, "heads": 2, "head_dim": 24, "dtype": "float16"},
    ],
    ids=lambda sizes: "-".join(map(str, sizes.values())),
)
def geometry(request):
    return request.param

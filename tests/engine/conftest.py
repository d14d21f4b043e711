from functools import partial

import pytest

import kvscope


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def make_engine(device):
    return partial(kvscope.Engine, device=device, block_size=4)

import pytest

from kvscope.engine.pipeline.ranks import Ranks


@pytest.fixture(scope="package")
def pair():
    with Ranks(2) as ranks:
        yield ranks

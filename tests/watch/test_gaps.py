"""What a watch cannot see makes it incomplete, and ordinary code does not."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import kvscope
from kvscope.testing import assert_clean

AXES = "block token head dim"


def watched(work):
    cache = SimpleNamespace(pool=torch.zeros(8, 4, 2, 3))
    with kvscope.watch(cache.pool, AXES) as w:
        cache.pool[1] = 1
        work(cache)
    return w


def on_a_thread(work):
    def run(cache):
        with ThreadPoolExecutor(1) as threads:
            threads.submit(work, cache).result()

    return run


def grow(cache):
    cache.pool = torch.cat([cache.pool, torch.zeros(2, 4, 2, 3)])


@pytest.mark.parametrize(
    ("work", "gap"),
    [
        (grow, '"kv" was reallocated'),
        (lambda cache: cache.pool.resize_(800, 4, 2, 3), '"kv" was reallocated'),
        (lambda cache: cache.pool.set_(torch.zeros(16, 4, 2, 3)), '"kv" was reallocated'),
        (on_a_thread(lambda cache: cache.pool[2].fill_(1)), 'Another thread used the pool "kv"'),
        (on_a_thread(lambda cache: torch.sum(input=cache.pool)), 'Another thread used the pool "kv"'),
        (lambda cache: cache.pool.numpy().fill(0), "`numpy` hands out"),
        (lambda cache: cache.pool.data_ptr(), "`data_ptr` hands out"),
    ],
)
def test_what_was_not_seen_is_a_gap(work, gap):
    with pytest.raises(AssertionError, match=f"(?s)^incomplete: .*{gap}"):
        assert_clean(watched(work))


@pytest.mark.parametrize(
    "work",
    [
        lambda cache: torch.cat([cache.pool, torch.zeros(2, 4, 2, 3)]).sum(),
        lambda cache: setattr(cache, "pool", cache.pool.view(32, 2, 3)),
        lambda cache: cache.pool.untyped_storage().nbytes(),
        lambda cache: (cache.pool.cpu().numpy(), cache.pool.tolist(), repr(cache.pool)),
        on_a_thread(lambda cache: (cache.pool.shape, len(cache.pool), torch.ones(3).sum())),
    ],
)
def test_ordinary_code_is_clean(work):
    with torch.inference_mode():
        assert_clean(watched(work))
    assert_clean(watched(work))


def test_a_thread_that_outlives_the_block_is_left_alone():
    pool, start = torch.zeros(8, 4, 2, 3), threading.Thread.start
    with ThreadPoolExecutor(1) as threads:
        with kvscope.watch(pool, AXES) as w:
            threads.submit(int).result()
            pool[1] = 1
        assert threads.submit(pool.sum).result() == 24
    assert threading.Thread.start is start
    assert_clean(w)


def test_a_gap_is_only_that_of_the_watch_whose_pool_it_is():
    one, other = torch.zeros(8, 4, 2, 3), torch.zeros(8, 4, 2, 3)
    with kvscope.watch(one, AXES) as outer, kvscope.watch(other, AXES) as inner:
        one[1], other[1] = 1, 1
        other.numpy()
    assert [w.trace.check().verdict for w in (outer, inner)] == ["clean", "incomplete"]


def test_an_operator_that_is_declared_by_its_pools_name_accounts_for_an_address():
    pool = torch.zeros(8, 4, 2, 3)
    library = torch.library.Library("by_address", "DEF")
    library.define("fetch(int address, Tensor blocks) -> ()")
    library.impl("fetch", lambda address, blocks: None, "CPU")
    kvscope.watch.kernel(torch.ops.by_address.fetch, reads={"kv": "blocks"}, unit="block")
    for block, verdict in (2, "clean"), (3, "findings"):
        with kvscope.watch(pool, AXES) as w:
            with w.stream(w.Stream()):
                pool[3] = 1
            torch.ops.by_address.fetch(pool.data_ptr(), torch.tensor([block]))
        assert w.trace.check().verdict == verdict


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        (lambda pool: pool[3].sum(), "incomplete"),
        (lambda pool: pool[3].zero_(), "incomplete"),
        (lambda pool: (pool.unbind(0), pool[3].view(-1), pool.shape), "clean"),
    ],
)
def test_an_operator_that_finds_the_pool_through_a_global(use, verdict):
    pool, out = torch.zeros(8, 4, 2, 3), torch.zeros(())

    @torch.library.custom_op("by_global::attend", mutates_args=["out"])
    def attend(out: torch.Tensor, *, scale: float = 1) -> torch.Tensor:
        use(pool)
        return out.add_(scale).clone()

    with kvscope.watch(pool, AXES) as w:
        pool[3] = 1
        assert attend(out, scale=2) == out == 2
    report = w.trace.check()
    assert report.verdict == verdict
    assert all('operator "by_global.attend" used the pool' in gap for gap in report.gaps)

from kvscope.trace.breakpoints import Breakpoints


def test_a_pool_without_block_numbers_can_be_watched(rec):
    rec.pool("heard", blocks=0, block_size=2, numbered=False)
    rec.store(1, "gpu", 0, tokens=[1, 2])
    rec.store(1, "heard")
    rec.evict(1, "heard")
    points, last = Breakpoints(rec.trace), len(rec.trace) - 1
    points.add(pool="heard")
    assert points.after(0).index == last - 1
    assert points.after(last - 1).index == last

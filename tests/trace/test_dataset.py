import random
from collections import Counter

import numpy as np
import pytest

from kvscope.trace import load


def test_block_arrays_agree_with_counting(rec):
    rng, held, expected = random.Random(0), {block: Counter() for block in range(8)}, []
    for _ in range(40):
        rec.step()
        for _ in range(rng.randrange(6)):
            block, holder = rng.randrange(-1, 9), rng.choice(["a", "cache"])
            op = rng.choice(["alloc", "hold", "release", "release", "release"])
            getattr(rec, op)("gpu", [block], holder)
            if block in held:
                one = Counter([holder])
                held[block] = held[block] - one if op == "release" else held[block] + one
        expected.append([(2 if c["a"] else 1 if c else 0, c.total()) for c in held.values()])
    data = rec.trace.to_xarray().sel(pool="gpu")
    assert np.array_equal(np.stack([data.block_state, data.references], -1), expected)
    for code, state in enumerate(data.state.values):
        assert np.array_equal(data.occupancy.sel(state=state), (data.block_state == code).sum("block"))


def test_a_real_run_adds_up(saved):
    trace = load(saved)
    data = trace.to_xarray()
    assert (data.occupancy.sum("state") == data.capacity).all()
    assert (data.block_state.sel(pool="device", block=slice(12, None)) == -1).all()
    for code, state in enumerate(data.state.values):
        assert data.occupancy.sel(state=state, drop=True).equals((data.block_state == code).sum("block"))
    assert data.hit_tokens.sel(request="alice-again").to_series().to_dict() == {"device": 8, "host": 12}
    offloaded = sum(len(copy.src_slots) for _, copy in trace.events("copy") if copy.dst == "host")
    route = data.sel(route="device -> host")
    host = next(pool for _, pool in trace.events("pool") if pool.pool == "host")
    assert route.transfer_slots.sum() == offloaded > 0
    assert route.transfer_bytes.sum() == offloaded * host.layout.nbytes / (24 * 4)
    for step in (3, 10, 17):
        now = data.sel(step=step, pool="device")
        for block in range(12):
            mapped = now.request[(now.block_table == block).any("logical_block")].values
            holders = trace.holders("device", block, at=int(now.event)).names
            assert set(mapped) == set(holders) - {"cache"}


def test_a_slice_of_steps_is_a_slice_of_the_whole(saved):
    trace = load(saved)
    whole, part = trace.to_xarray(), trace.to_xarray(slice(15, 21, 3))
    assert part.step.values.tolist() == [15, 18, 21]
    assert part.request.values.tolist() == ["dave", "alice-again", "salted"]
    for name in ("block_state", "references", "occupancy", "block_table", "transfer_bytes"):
        assert part[name].equals(whole[name].sel({dim: part[dim] for dim in part[name].dims}))
    with pytest.raises(ValueError, match="steps 1 to 35"):
        trace.to_xarray(slice(90, 99))


def test_a_log_without_steps_or_tables_is_sampled_by_event(lines, write):
    data = load(write(lines)).to_xarray()
    assert (data.step_unit, data.step.values.tolist()) == ("event", list(range(8)))
    assert data.block_table.sel(step=7, request="ré").values.tolist() == [[1], [0]]
    assert data.transfer_slots.sel(route="cpu -> gpu").values.tolist() == [0] * 6 + [2, 0]
    assert data.occupancy.sel(state="in flight", pool="gpu").values.tolist() == [0] * 6 + [1, 1]
    assert np.isnan(data.transfer_bytes.sel(step=6)).all()


def test_tables_are_inferred_from_slots_that_start_inside_a_block(rec):
    rec.request("a", range(9))
    rec.write("gpu", "a", 3, [11, 4, 5, 0])
    assert rec.trace.to_xarray().block_table.sel(pool="gpu")[-1, 0].values.tolist() == [-1, 5, 2, 0]


def test_a_huge_dataset_is_refused_and_its_chart_is_not(rec):
    rec.pool("big", blocks=1_000_000, block_size=16, sink=[0])
    for _ in range(1000):
        rec.step()
    with pytest.raises(ValueError, match=r"GiB.*steps=slice\(0, 9\)"):
        rec.trace.to_xarray()
    last = rec.trace.to_xarray(slice(999, None))
    assert last.occupancy.sel(pool="big").values.tolist() == [[999_999, 0, 0, 0, 1]]
    assert max(len(bar.x) for bar in rec.trace.plot.occupancy().data) <= 400

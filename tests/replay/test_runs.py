import json
import random
import re
from pathlib import Path

import pytest
from replay.oracles import TwoTiers, lru, synthetic, write

import kvscope
from kvscope import replay
from kvscope.engine.tiers import Tiers
from kvscope.trace import Recorder

POLICIES = ("write-back", "write-through")


def rows_of(*chains):
    return [{"input_length": 512 * len(ids), "hash_ids": ids} for ids in chains]


@pytest.fixture
def load(tmp_path):
    return lambda rows: replay.read(write(tmp_path / "requests.jsonl", rows))


@pytest.mark.parametrize("chained", [True, False])
def test_one_tier_equals_a_brute_force_lru(load, chained):
    for seed in range(30):
        rows = synthetic(seed, chained=chained)
        sweep = replay.sweep(load(rows), [1, 3, 8, 20, 60, 10**6])
        assert len(set(sweep.hit_rates.values())) > 3
        for result in sweep:
            expected = sum(lru(rows, result.device_blocks))
            assert result.hit_tokens_by_tier == {"device": expected, "host": 0}, seed
            assert result.hit_rate == expected / sum(row["input_length"] for row in rows)


@pytest.mark.parametrize("policy", POLICIES)
def test_two_tiers_equal_a_brute_force_model(load, policy):
    from_host = 0
    for seed in range(120):
        rng, rows = random.Random(seed), synthetic(seed, chained=seed % 4 > 0)
        device, host = rng.randint(2, 20), rng.choice([1, 2, 5, 10, 20, 40])
        oracle = TwoTiers(device, host, policy)
        for row in rows:
            oracle.serve(row)
        result = replay.run(load(rows), device_blocks=device, host_blocks=host, write_policy=policy)
        assert result.hit_tokens_by_tier == oracle.hits, seed
        # These hold whatever the host's rules are.
        assert result.hit_tokens_by_tier["device"] == sum(lru(rows, device))
        assert result.onboarded_blocks == result.hit_blocks_by_tier["host"]
        assert 0 <= result.offloaded_blocks - result.evictions["host"] <= host
        from_host += result.onboarded_blocks
    assert from_host > 1000


@pytest.mark.parametrize("policy", POLICIES)
def test_a_host_with_room_for_everything_loses_nothing(load, policy):
    for seed in range(10):
        rows = synthetic(seed)
        device = max(len(row["hash_ids"]) for row in rows)
        result = replay.run(load(rows), device_blocks=device, host_blocks=10**7, write_policy=policy)
        assert result.hit_tokens == sum(lru(rows, None)) > result.hit_tokens_by_tier["device"]


def test_a_last_partial_block_counts_for_its_own_tokens(load):
    row = {"input_length": 600, "hash_ids": [5, 6]}
    result = replay.run(load([row, row, {"input_length": 800, "hash_ids": []}]))
    assert (result.hit_tokens, result.hit_rate, result.block_hit_rate) == (600, 0.3, 0.5)


def test_a_request_longer_than_the_pool_keeps_its_head(load):
    result = replay.run(load(rows_of([1], [1, 2, 3, 4], [1, 2, 3, 4])), device_blocks=2)
    assert (result.hit_tokens, result.oversized_requests) == (3 * 512, 2)
    assert "2 requests did not fit the device pool, first on line 2" in str(result)


def test_an_eviction_policy_of_the_engine_applies(load):
    class NewestFirst(Tiers):
        def victims(self, pool, count):
            return [self.nodes[pool.name, block] for block in list(reversed(pool.idle))[:count]]

    workload = load(rows_of([1], [2], [3], [1]))
    assert replay.run(workload, device_blocks=2).hit_tokens == 0
    result = replay.run(workload, device_blocks=2, eviction=NewestFirst)
    assert (result.hit_tokens, result.eviction) == (512, "NewestFirst")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_blocks": 0}, "device_blocks=0"),
        ({"host_blocks": -1}, "host_blocks=-1"),
        ({"write_policy": "never"}, "choose from write-back, write-through"),
        ({"eviction": "lru"}, "not a subclass"),
        ({"block_size": 16}, "block_size"),
        ({"device_block": 16}, "device_block"),
    ],
)
def test_a_bad_option_is_named(load, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replay.run(load(rows_of([1])), **options)


def test_nothing_is_recorded_unless_asked(load, monkeypatch):
    monkeypatch.delattr(Recorder, "emit")
    assert replay.run(load(synthetic(0)), device_blocks=8, host_blocks=8).trace is None


@pytest.mark.parametrize("seed", range(12))
def test_a_trace_is_clean_and_agrees_with_the_result(load, tmp_path, seed):
    workload = load(synthetic(seed, chained=seed % 3 > 0))
    options = {"device_blocks": (4, 9, 14, None)[seed % 4], "host_blocks": (0, 3, 15)[seed // 4]}
    options["write_policy"] = POLICIES[seed % 2]
    result = replay.run(workload, record=True, **options)
    assert result.to_dict() == replay.run(workload, **options).to_dict()
    result.trace.save(tmp_path / "run.kvtrace")
    trace = kvscope.load(tmp_path / "run.kvtrace")
    report = trace.check()
    assert report.findings == []
    assert report.summary["slots_checked"] > 100
    assert "A token here stands for a block of 512 tokens" in " ".join(report.not_observed)
    for tier, blocks in result.hit_blocks_by_tier.items():
        assert sum(lookup.hits.get(tier, 0) for _, lookup in trace.events("lookup")) == blocks
        assert sum(evict.pool == tier for _, evict in trace.events("evict")) == result.evictions[tier]


def test_the_checks_see_a_wrong_hit_in_a_replay(load):
    class Crossed(Tiers):
        def publish(self, nodes, blocks, request):
            super().publish(nodes, blocks[::-1], request)

    assert replay.run(load(rows_of([1, 2], [1, 2])), eviction=Crossed, record=True).trace.findings


def test_why_miss_explains_each_request(load):
    chains = [1, 2], [1, 2], [1, 2**70], [7, 8, 9], [1, 2], []
    trace = replay.run(load(rows_of(*chains)), device_blocks=4, record=True).trace
    misses = [trace.why_miss(f"line {line}") for line in range(1, 7)]
    assert [miss.cause for miss in misses] == ["first", "complete", "tokens", "tokens", "evicted", "complete"]
    assert [miss.hit for miss in misses] == [0, 2, 1, 0, 1, 0]
    assert f"#{2**70}" in str(misses[2])
    assert 'to make room for "line 4"' in str(misses[4])


def test_the_chart_draws_the_sweep(load):
    sweep = replay.sweep(load(synthetic(1)), host_blocks=10)
    *points, unbounded = sweep
    figure = sweep.plot()
    device, both = figure.data
    assert list(both.x) == [point.device_blocks for point in points] == sorted(set(both.x))
    assert list(both.y) == [point.hit_rate for point in points]
    assert list(device.y) == [point.share("device") for point in points] != list(both.y)
    assert figure.layout.shapes[0].y0 == unbounded.hit_rate


def test_the_manual_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/replay.md").read_text(encoding="utf-8")
    write(tmp_path / "conversation_trace.jsonl", synthetic(0))
    monkeypatch.chdir(tmp_path)
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(code, scope)
    line, session = re.findall(r"```json\n(.*?)```", manual, re.DOTALL)
    assert replay.run(write(tmp_path / "one.jsonl", [json.loads(line)])).requests == 1
    assert [name for name in scope["result"].to_dict() if f"`{name}`" not in manual] == []
    (tmp_path / "session.json").write_text(session)
    assert replay.run(tmp_path / "session.json").hit_rate == 0.32

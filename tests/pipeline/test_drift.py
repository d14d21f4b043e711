import re

import pytest

import kvscope
from kvscope import cases

CASE = "pipeline-drift"
# The first decision to differ, and what the finding must say lies behind it.
BROKEN = {
    "broken": (
        "writes consumed",
        r'let go of host@\d block \d+, which "storage" held, following the copy host',
    ),
    "host-sync-only": ("prefetched", r"in host@\d, following the copy storage"),
    "unequal-capacity": ("capacity", "host@0 has 8 blocks of 3 layers, and host@1 has 24 blocks of 1 layer"),
}


def decisions(trace, rank):
    return [
        (index, (line.what, line.value))
        for index, line in trace.events("decide")
        if (line.group, line.rank) == ("stages", rank)
    ]


def tree(trace, rank):
    """Each cached prefix of a rank, with its pool."""
    prefixes, copies = {None: ()}, set()
    for _, line in trace.events("store", "evict"):
        if line.rank == rank:
            if line.op == "store" and line.tokens:
                prefixes[line.node] = (*prefixes[line.parent], *line.tokens)
            copies ^= {(prefixes[line.node], line.pool.partition("@")[0])}
    return copies


@pytest.mark.parametrize("variant", BROKEN)
def test_the_finding_is_the_first_difference_with_its_cause_and_its_distance(pair, variant, full):
    what, cause = BROKEN[variant]
    distances, causes = [], 0
    seeds = range(20 if full else 2)
    for seed in seeds:
        trace = cases.run(CASE, variant, seed, ranks=pair, device="cpu")
        (finding,) = trace.findings
        pairs = zip(decisions(trace, 0), decisions(trace, 1), strict=False)
        first = next({ours[0], theirs[0]} for ours, theirs in pairs if ours[1] != theirs[1])
        assert finding.kind == "rank-divergence"
        assert {site.index for site in finding.sites[:2]} == first
        assert finding.message.endswith(f"({what})")
        assert "Behind it: " in str(finding)
        causes += bool(re.search(cause, str(finding)))
        crash = next((line for _, line in trace.events("error")), None)
        if crash:
            assert crash.rank == 1
            assert re.match(r"RuntimeError: shape '\[\d+, 64\]' is invalid for input of size", crash.message)
            distances.append(crash.step - finding.sites[0].step)
            assert not distances[-1] or f"({distances[-1]} step" in finding.details[-1]
        if seed == 0:
            assert causes
            assert distances[0] > 0
            assert tree(trace, 0) != tree(trace, 1)
    print(f"\n{variant}: {len(distances)}/{len(seeds)} crash, {sorted(distances)} steps on; {causes} causes")


def test_fixed_is_clean_and_right(pair, full):
    prefetched = 0
    for seed in range(20 if full else 2):
        trace = cases.run(CASE, "fixed", seed, ranks=pair, device="cpu")
        assert (trace.findings, cases.replies(trace).different, trace[-1].op) == ([], [], "end")
        assert tree(trace, 0) == tree(trace, 1)
        prefetched += any(line.reason == "prefetch" for _, line in trace.events("copy"))
    assert prefetched


def test_agreeing_on_capacity_mends_the_uneven_split(pair):
    assert cases.run(CASE, "unequal-capacity", parts=[], ranks=pair).findings == []


def test_a_seed_repeats(pair):
    first, second = (cases.run(CASE, "broken", 0, ranks=pair, device="cpu") for _ in range(2))
    assert [decisions(first, rank) for rank in (0, 1)] == [decisions(second, rank) for rank in (0, 1)]


@pytest.mark.full
def test_one_stage_never_fails():
    trace = cases.run(CASE, "broken", stages=1)
    assert (trace.findings, cases.replies(trace).different) == ([], [])


@pytest.mark.parametrize(
    ("variant", "methods"),
    [
        ("broken", {"finished_writes", "prefetched_length"}),
        ("host-sync-only", {"prefetched_length"}),
        ("unequal-capacity", {"capacity"}),
    ],
)
def test_the_diff_shows_the_missing_agreement(variant, methods):
    lines = cases.diff(CASE, variant).lines
    assert {re.search(r"\.(\w+) ->", line)[1] for line in lines if line[0] == "@"} == methods
    assert sum("self.peers." in line for line in lines if line[0] == "+") == len(methods)


def test_a_silent_drift_in_any_engines_log_is_traced_to_its_first_eviction():
    logs = [kvscope.Recorder(), kvscope.Recorder()]
    for rank, rec in enumerate(logs):
        rec.pool("gpu", blocks=4, block_size=2)
        rec.step()
        for node, tokens in enumerate([[1, 2], [3, 4]], 10 * rank):  # each rank has numbers of its own
            rec.store(node, "gpu", tokens=tokens)
        for step in range(1, 6):
            rec.step()
            if step == 2:
                rec.evict(11 * rank, "gpu")
            rec.decide("all", "batch", rank if step == 5 else 0)
    (finding,) = kvscope.merge([rec.trace for rec in logs]).findings
    assert finding.details[1] == "Behind it: at step 2, rank 0 evicted node 0@0 from gpu@0. Rank 1 had not."
    assert finding.sites[2].step == 2

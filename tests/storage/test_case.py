import pytest
from storage.runs import workers

from kvscope import cases, layouts

CASE = "connector-layout"


def run(variant, seed=0, **options):
    return cases.run(CASE, variant, seed, **{"device": "cpu", **options})


def kinds(trace):
    return {finding.kind for finding in trace.findings}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_broken_raises_the_reported_error_and_gives_both_layouts(device):
    before = workers()
    trace = run("broken", device=device)
    (finding,) = trace.findings
    ((_, error),) = trace.events("error")
    assert "Dimension out of range (expected to be in range of [-2, 1], but got 2)" in error.message
    assert finding.kind == "layout-mismatch"
    (pool,) = [pool for _, pool in trace.events("pool") if pool.pool == finding.pool]
    assert (pool.layout.name, trace[finding.index].dst_layout.name) == ("x-packed", "NHD")
    assert workers() <= before


@pytest.mark.parametrize("variant", ["broken", "silent", "write-side-only"])
def test_each_connector_is_right_for_a_token_major_pool(variant):
    trace = run(variant, layout="NHD")
    assert (trace.findings, cases.replies(trace).different) == ([], [])


def test_silent_damages_only_a_partial_block(full):
    for tokens in range(1, 50) if full else (5, 16, 21, 32, 47):
        found = [(finding.kind, finding.position) for finding in run("silent", tokens=tokens).findings]
        assert found == [("corrupt-bytes", tokens // 16 * 16)] * (tokens % 16 > 0)


@pytest.mark.parametrize("tokens", [16, 21])
def test_comparing_the_layouts_predicts_what_silent_damages(tokens):
    trace = run("silent", tokens=tokens)
    pool = next(pool for _, pool in trace.events("pool") if pool.tier == "host")
    damaged = layouts.compare(pool.layout, "NHD").damaged(tokens, round_trip=True)
    assert damaged == list(range(16, tokens))
    assert [finding.position for finding in trace.findings] == damaged[:1]


def test_mending_the_writer_alone_damages_full_blocks_too():
    trace = run("write-side-only", tokens=16)
    assert kinds(trace) == {"corrupt-bytes"}
    assert cases.replies(trace).different == ["alice"]


def test_every_seed_gives_the_same_verdict(full):
    expected = {
        "broken": {"layout-mismatch"},
        "silent": {"corrupt-bytes"},
        "write-side-only": {"corrupt-bytes"},
    }
    assert {*expected, "fixed"} == set(cases.CASES[CASE].variants)
    for seed in range(20):
        trace = run("fixed", seed)
        assert (trace.findings, cases.replies(trace).different, trace[-1].op) == ([], [], "end")
        if full or seed < 2:
            assert {variant: kinds(run(variant, seed)) for variant in expected} == expected


@pytest.mark.full
def test_it_runs_through_mooncake(master):
    assert kinds(run("silent", storage=master.url)) == {"corrupt-bytes"}


def test_diff_shows_both_sides():
    assert [line.strip() for line in cases.diff(CASE, "silent").lines if line[0] == "-"] == [
        "-     write_block(token_major(self.pages), block, values)",
        "-     return read_block(token_major(self.pages), block, tokens)",
    ]


@pytest.mark.parametrize("tokens", [0, 1000, "16"])
def test_a_bad_length_is_named(tokens):
    with pytest.raises(ValueError, match="choose a length from 1 to"):
        run("silent", tokens=tokens)

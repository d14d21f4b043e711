"""The adapter on vLLM's real scheduler. vllm_scenarios.py makes the runs, and keeps vLLM's own state."""

import json
from collections import Counter
from pathlib import Path

import environments
import pytest

import kvscope
from kvscope.analysis.tables import splice

HERE = Path(__file__).parent
WORKLOAD = json.loads((HERE.parent / "data/workload.json").read_text())
NEW, OLD = "vllm-0.36.0", "vllm-0.30.0"


class Runs(dict):
    def __init__(self, release, folder):
        super().__init__(json.loads((folder / "results.json").read_text()))
        self.release, self.folder = release, folder

    def trace(self, name):
        return kvscope.load(self.folder / f"{name}.kvtrace")

    def events(self, name, op):
        return [event for event in self.trace(name).log if event.op == op]


@pytest.fixture(scope="module", params=[NEW, pytest.param(OLD, marks=pytest.mark.full)])
def runs(request, tmp_path_factory, full):
    if not environments.installed(release := request.param):
        pytest.skip(f"{release} is not installed: see tests/engines/environments.py")
    folder = tmp_path_factory.mktemp(release)
    environments.run(
        release, "vllm_scenarios.py", folder, "4" if full else "2", record=folder / "plugin.kvtrace"
    )
    return Runs(release, folder)


def only_new(runs):
    if runs.release != NEW:
        pytest.skip("only 0.36.0 has this")


def first_hits(trace):
    hits = {}
    for event in trace.log:
        if event.op == "lookup":
            hits.setdefault(event.request, sum(event.hits.values()))
    return hits


def assert_faithful(runs, name):
    """No finding; and after each `schedule`, the log's tables, counts and cached blocks are vLLM's."""
    trace, states = runs.trace(name), {state["events"]: state for state in runs[name]["states"]}
    report = trace.check()
    assert runs[name]["stopped"] is None
    assert not report.findings, f"{name}: {report}"
    assert report.summary["reads"]
    assert not [line for line in report.not_observed if line.startswith(("Skipped", "The log has no `end`"))]
    groups, tables, counts, cached = {}, {}, Counter(), Counter()
    for index, event in enumerate(trace.log, 1):
        if event.op == "pool" and event.tier == "device":
            groups[event.pool] = int(event.pool.partition(".")[2].partition("-")[0] or 0)
        elif event.op == "table":
            splice(tables.setdefault((event.request, groups[event.pool]), []), event.start, event.blocks)
        elif event.op in ("alloc", "adopt", "hold", "release") and event.pool in groups:
            for block in event.blocks:
                (cached if event.holder == "cache" else counts)[block] += -1 if event.op == "release" else 1
        if state := states.pop(index, None):
            assert dict(+counts) == {int(block): n for block, n in state["references"].items()}, (name, index)
            assert sorted(cached.elements()) == state["cached"], (name, index)
            for request, own in state["tables"].items():
                for group in groups.values():
                    ours = [max(block, 0) for block in tables[request, group]]  # vLLM's null block is 0
                    assert ours == own[group] + [0] * (len(ours) - len(own[group])), (name, index)
    assert not states


@pytest.mark.parametrize("name", ["sample", "sample-async"])
def test_the_sample_workload_is_clean_and_equals_vllms_own_state(runs, name):
    assert_faithful(runs, name)
    assert first_hits(runs.trace(name)) == runs[name]["hits"]
    assert (runs[name]["overlaps"] > 100) == (name == "sample-async")


def test_the_sample_workload_hits_1664_tokens(runs):
    only_new(runs)
    assert sum(first_hits(runs.trace("sample")).values()) == 1664
    assert [event.by is not None for event in runs.events("sample", "preempt")] == [True, True]


@pytest.mark.parametrize("name", ["sample", "sample-async"])
def test_recording_changes_nothing(runs, name):
    plain = runs[f"{name}-unrecorded"]
    assert {field: runs[name][field] for field in plain} == plain


def test_every_hit_token_is_read(runs):
    owed = {}
    for event in runs.trace("sample").log:
        if event.op == "lookup":
            owed[event.request] = sum(event.hits.values())
        elif event.op == "read" and event.request in owed:
            assert event.inferred
            assert event.start == 0
            assert event.length > owed.pop(event.request)
    assert not owed


def test_random_workloads_are_clean_and_equal_vllms_own_state(runs):
    seen = Counter()
    for name in (name for name in runs if name.startswith("fuzz-")):
        assert_faithful(runs, name)
        for event in runs.trace(name).log:
            seen.update([event.op, getattr(event, "reason", None), getattr(event, "holder", None)])
    wanted = ["preempt", "rollback", "adopt", "abort", "stop", "lru", "cleared"]
    if runs.release == NEW:
        wanted += ["copy-on-write", "write-through", "onboard", "in flight"]
    assert not [what for what in wanted if not seen[what]]


def test_the_log_has_each_requests_own_tokens(runs):
    for name in (name for name in runs if name.startswith("fuzz-") and name.endswith("-0")):
        tokens, prompts = {}, {}
        for event in runs.trace(name).log:
            if event.op == "request":
                tokens[event.request], prompts[event.request] = list(event.tokens), len(event.tokens)
            elif event.op == "append":
                tokens[event.request] += event.tokens
            elif event.op == "rollback":
                del tokens[event.request][event.length :]
        assert {key: own[prompts[key] :] for key, own in tokens.items()} == runs[name]["replies"], name


def test_the_tree_is_whole(runs):
    for name in (name for name in runs if name.startswith("fuzz-")):
        nodes = set()
        for event in runs.trace(name).log:
            if event.op == "store":
                nodes.add((event.pool, event.node))
            elif event.op == "evict":
                nodes.remove((event.pool, event.node))
            elif event.op == "lookup":
                assert {node for _, node in nodes}.issuperset(event.nodes), name


@pytest.mark.parametrize(
    ("case", "position", "why"),
    [("token", 47, "position 47"), ("salt", 0, "salt"), ("image", 20, "spans"), ("embeddings", 32, "spans")],
)
def test_a_hash_that_misses_a_difference_is_flagged(runs, case, position, why):
    assert_faithful(runs, f"sound-{case}")
    (finding,) = runs.trace(f"planted-{case}").check().findings
    assert (finding.kind, finding.request, finding.position) == ("foreign-read", "b", position)
    assert why in finding.details[0]


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("collision", "foreign-read"),
        ("class", "bad-refcount"),
        ("length", "unwritten-read"),
        ("free", "bad-refcount"),
        ("leak", "leak"),
        ("window", "unwritten-read"),
        ("groups", "bad-refcount"),
        ("draft", "foreign-read"),
        ("async-draft", "foreign-read"),
    ],
)
def test_planted_faults_are_flagged(runs, case, kind):
    assert runs.trace(f"planted-{case}").check().findings[0].kind == kind


def test_loads_from_the_host_are_checked(runs):
    only_new(runs)
    assert_faithful(runs, "sound-load")
    lookup = runs.events("sound-load", "lookup")[-1]
    assert (lookup.hits, len(lookup.nodes)) == ({"cpu": 48}, 3)
    assert [finding.kind for finding in runs.trace("planted-load").check().findings] == ["foreign-read"]
    assert [finding.kind for finding in runs.trace("planted-early").check().findings] == ["unwritten-read"]


def test_what_is_not_modelled_is_named(runs):
    report = runs.trace("fuzz-external-0").check()
    assert report.summary["adopted_blocks"]
    assert any("Lender" in line for line in report.not_observed)
    assert any("external" in event.hits for event in runs.events("fuzz-external-0", "lookup"))
    if runs.release == NEW:
        assert any("MambaManager" in line for line in runs.trace("fuzz-mamba-0").check().not_observed)


def test_a_streaming_request_and_a_reused_id_are_clean(runs):
    assert not runs.trace("streaming").check().findings
    assert runs.events("streaming", "rollback")
    assert len({event.request for event in runs.events("streaming", "request")}) == 2


def test_the_last_steps_alone_are_clean(runs):
    assert len(runs.events("last-steps", "step")) == 20
    assert not runs.trace("last-steps").check().findings


def test_a_failing_hook_stops_the_recording_and_not_vllm(runs):
    assert "ZeroDivisionError" in runs["failing-hook"]["stopped"]
    assert runs["failing-hook"]["replies"] == runs["sample-unrecorded"]["replies"]
    assert any("stopped early" in line for line in runs.trace("failing-hook").check().not_observed)


def test_closing_leaves_no_hook_and_nothing_grows(runs):
    assert not runs["left-behind"]
    assert "not KVCacheBlock" in runs["refusal"]
    first, last = runs["objects"]
    assert last < first * 1.2


def test_two_recordings_at_once_are_clean(runs):
    assert_faithful(runs, "second")
    assert len(runs.events("first", "step")) == 2
    assert not runs.trace("first").check().findings


def test_another_version_is_named(runs):
    assert_faithful(runs, "newer")
    assert "This is vllm 9.9" in str(runs.trace("newer").check())
    for text in runs["different"]["error"], str(runs.trace("different").check()):
        assert "cannot record vllm 9.9" in text
        assert "_free_blocks" in text
    assert runs["different"]["hooks"] == []


def shipped(release):
    return kvscope.load(HERE.parents[1] / f"notebooks/data/{release}.jsonl")


def test_the_shipped_traces_show_the_bug_and_its_fix():
    (finding,) = shipped(OLD).check().findings
    assert finding.kind == "foreign-read"
    assert "adapter_path" in finding.details[0]
    assert not shipped(NEW).check().findings
    assert [first_hits(shipped(release))["bob"] for release in (OLD, NEW)] == [8, 0]


def test_the_notebooks_script_makes_the_shipped_trace(runs):
    made, kept = runs.trace("notebook"), shipped(runs.release)
    assert list(map(str, made.check().findings)) == list(map(str, kept.check().findings))
    assert first_hits(made) == first_hits(kept)


def test_the_plugin_records_only_when_asked(runs):
    assert (runs["patched-unasked"], runs["patched-asked"]) == (False, True)
    trace = runs.trace("plugin")
    assert first_hits(trace) == runs["sample"]["hits"]
    assert not trace.check().findings


@pytest.mark.parametrize("name", ["sample", "plugin"])
def test_no_prompt_is_in_a_default_file(runs, name):
    private = {token for request in WORKLOAD for token in request["prompt"]}
    logged = {token for event in runs.trace(name).log for token in getattr(event, "tokens", ())}
    assert logged
    assert not logged & private
    salts = {event.identity["salt"] for event in runs.events(name, "request") if event.identity}
    assert salts
    assert not salts & {request["cache_salt"] for request in WORKLOAD}


def test_each_of_vllms_orders_gives_a_layout_that_addresses_its_tensor(runs):
    only_new(runs)
    assert len(runs["layouts"]) == 6
    for ours, theirs in runs["layouts"].values():
        assert ours == theirs

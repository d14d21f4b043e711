"""The adapter on vLLM's real scheduler. vllm_scenarios.py makes the runs, and keeps vLLM's own state."""

import json
from collections import Counter
from pathlib import Path

import environments
import pytest
import request_fields

import kvscope
from kvscope.analysis.tables import splice

HERE = Path(__file__).parent
WORKLOAD = json.loads((HERE.parent / "data/workload.json").read_text())
NEW, OLD, OLDEST = "vllm-0.36.0", "vllm-0.30.0", "vllm-0.25.1"


class Runs(dict):
    def __init__(self, release, folder):
        super().__init__(json.loads((folder / "results.json").read_text()))
        self.release, self.folder = release, folder

    def trace(self, name):
        return kvscope.load(self.folder / f"{name}.kvtrace")

    def check(self, name):
        return self.trace(name).check()

    def events(self, name, op):
        return [event for event in self.trace(name).log if event.op == op]


@pytest.fixture(
    scope="module", params=[NEW, *(pytest.param(one, marks=pytest.mark.full) for one in (OLD, OLDEST))]
)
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


def assert_faithful(runs, name, verdict="clean"):
    """That verdict; and after each `schedule`, the log's tables, counts and cached blocks are vLLM's."""
    trace, states = runs.trace(name), {state["events"]: state for state in runs[name]["states"]}
    report = trace.check()
    assert runs[name]["stopped"] is None
    assert report.verdict == verdict, f"{name}: {report}"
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
        verdict = "incomplete" if name.startswith(("fuzz-mamba", "fuzz-external")) else "clean"
        if runs.release == OLDEST and name.startswith("fuzz-async-hybrid"):
            verdict = "findings"  # a real bug, as the next test says
        assert_faithful(runs, name, verdict)
        for event in runs.trace(name).log:
            seen.update([event.op, getattr(event, "reason", None), getattr(event, "holder", None)])
    wanted = ["preempt", "rollback", "adopt", "abort", "stop", "lru", "cleared"]
    if runs.release == NEW:
        wanted += ["copy-on-write", "write-through", "onboard", "in flight"]
    assert not [what for what in wanted if not seen[what]]


def test_0_25_1_frees_window_blocks_that_rejected_drafts_still_need(runs):
    """It counts drafts in flight as accepted. Later releases subtract `num_in_flight_tokens`."""
    kinds = [finding.kind for finding in runs.check("fuzz-async-hybrid-0").findings]
    assert kinds == (["unwritten-read"] if runs.release == OLDEST else [])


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


def test_a_store_from_a_block_that_was_just_freed_is_checked(runs):
    only_new(runs)
    assert_faithful(runs, "sound-last-token")
    (finding,) = runs.check("planted-last-token").findings
    assert (finding.kind, finding.request, finding.position) == ("unwritten-read", "second", 31)
    for name in (name for name in runs if name.startswith("fuzz-offload") and name.endswith("-0")):
        assert not runs.events(name, "adopt"), name


@pytest.mark.parametrize("place", ["core", "client", "scheduler", "freeing"])
def test_an_engine_that_raised_is_incomplete_and_has_no_leak(runs, place):
    report = runs.check(f"crash-{place}")
    assert report.headline.startswith('incomplete: the engine raised "MemoryError')
    assert report.summary["errors"] == 1
    assert "leaks" not in report.covered


def test_another_engines_error_is_not_recorded(runs):
    assert not runs.events("crash-another", "error")


@pytest.mark.parametrize(("case", "reader"), [("running", "reader-0"), ("two-readers", "reader-1")])
def test_a_warm_block_is_checked_against_the_first_request_seen_to_use_it(runs, case, reader):
    (finding,) = runs.check(f"warm-{case}").findings
    assert (finding.kind, finding.request, finding.position) == ("foreign-read", reader, 0)
    assert "salt" in finding.details[0]


@pytest.mark.parametrize("case", ["finished", "sound"])
def test_the_first_hit_on_a_warm_block_counts_as_unchecked(runs, case):
    assert_faithful(runs, f"warm-{case}")
    assert "unchecked hits on 48 tokens" in runs.check(f"warm-{case}").headline


@pytest.mark.parametrize("case", ["model", "inplace", "removed", "request"])
def test_new_weights_without_a_flush_are_a_gap(runs, case):
    assert_faithful(runs, f"weights-{case}", "incomplete")
    assert "weights changed" in runs.check(f"weights-{case}").headline


@pytest.mark.parametrize("case", ["flushed", "emptied", "unrelated"])
def test_weights_with_no_stale_kv_are_clean(runs, case):
    assert_faithful(runs, f"weights-{case}")


@pytest.mark.parametrize(
    "name", ["old-warm", "old-running", "old-host", "fresh-batch", "fresh-reset", "fresh-salt", "fresh-host"]
)
def test_new_weights_are_a_gap_only_if_older_kv_is_read(runs, name):
    if name.endswith("host"):
        only_new(runs)
        assert runs.events(name, "lookup")[-1].hits == {"cpu": 48}
    report = runs.check(name)
    if name.startswith("old"):
        assert report.verdict == "incomplete"
        assert "weights changed" in report.headline
    else:
        assert report.verdict == "clean"


def test_with_the_cpu_tier_a_pin_is_a_leak_and_work_under_way_is_not(runs):
    only_new(runs)
    assert [finding.kind for finding in runs.check("pin-kept").findings] == ["leak"]
    for name in "store", "load", "step":
        assert runs.check(f"pin-{name}").verdict == "clean", name


def test_an_unclosed_recording_lets_the_engine_go(runs):
    assert runs["lifetimes"]["alive"] == {"core": [], "scheduler": [], "file": ["scheduler"]}


def test_recordings_closed_oldest_first_leave_no_wrapper(runs):
    assert not any(runs["lifetimes"]["wrappers"])


def test_an_adapter_loaded_again_under_a_new_id_may_be_harmless(runs):
    (finding,) = runs.check("adapter-again").findings
    assert finding.kind == "foreign-read"
    assert "harmless" in str(finding)


@pytest.mark.parametrize(("case", "position"), [("length", 20), ("mask", 16)])
def test_inputs_that_vllm_hashes_alike_are_told_apart(runs, case, position):
    (finding,) = runs.check(f"inputs-{case}").findings
    assert (finding.kind, finding.request, finding.position) == ("foreign-read", "b", position)


def test_media_added_to_a_streaming_request_are_in_its_identity(runs):
    assert runs.check("streamed-cat").verdict == "clean"
    assert runs["streamed-cat"]["hits"]["b"] == runs["streamed-dog"]["hits"]["b"] > 24
    (finding,) = runs.check("streamed-dog").findings
    assert (finding.kind, finding.request) == ("foreign-read", "b")


def test_every_request_field_is_classified(runs):
    assert request_fields.unsorted(runs["fields"], request_fields.VLLM_KV, request_fields.VLLM_OTHER) == []


@pytest.mark.skipif(not environments.installed(NEW), reason=f"needs {NEW}")
def test_a_script_that_just_exits_leaves_a_whole_recording(tmp_path):
    output = environments.run(NEW, "vllm_script.py", record=tmp_path / "run.kvtrace")
    assert "closed file" not in output
    report = kvscope.load(tmp_path / "run.kvtrace").check()
    assert ([finding.kind for finding in report.findings], report.gaps) == (["leak"], [])


def test_a_cache_that_is_not_followed_is_a_gap(runs):
    report = runs.check("fuzz-external-0")
    assert report.summary["adopted_blocks"]
    assert report.headline.startswith('incomplete: the connector "Lender"')
    assert runs.check("draft-model").headline.startswith("incomplete: the draft model's KV")
    assert any("external" in event.hits for event in runs.events("fuzz-external-0", "lookup"))
    if runs.release == NEW:
        assert "MambaManager" in runs.check("fuzz-mamba-0").headline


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
    assert runs.check("failing-hook").headline.startswith("incomplete: recording stopped early")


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
    assert runs.check("different").headline.startswith("incomplete: kvscope could not attach")


def shipped(release):
    return kvscope.load(HERE.parents[1] / f"notebooks/data/{release}.jsonl")


def test_the_shipped_traces_show_the_bug_and_its_fix():
    (finding,) = shipped(OLD).check().findings
    assert finding.kind == "foreign-read"
    assert shipped(NEW).check().verdict == "clean"
    for text in finding.details[0], str(shipped(NEW).why_miss("bob")):  # the field that the notebook names
        assert "adapter_path" in text
        assert "adapter_id" not in text
    assert [first_hits(shipped(release))["bob"] for release in (OLD, NEW)] == [8, 0]


def test_the_notebooks_script_makes_the_shipped_trace(runs):
    made, kept = runs.trace("notebook"), shipped(NEW if runs.release == NEW else OLD)
    assert list(map(str, made.check().findings)) == list(map(str, kept.check().findings))
    assert first_hits(made) == first_hits(kept)


def test_the_plugin_records_only_when_asked(runs):
    assert (runs["patched-unasked"], runs["patched-asked"]) == (False, True)
    trace = runs.trace("plugin")
    assert first_hits(trace) == runs["sample"]["hits"]
    assert trace.check().headline == "clean: scheduler only; workers not seen"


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

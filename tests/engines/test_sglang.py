"""kvscope against the real SGLang. A process in its environment runs the scenarios, which these judge."""

import json
from collections import Counter

import pytest
import request_fields
from environments import ROOT, installed, run

import kvscope

NAME = "sglang-1.0.1"
pytestmark = [pytest.mark.full, pytest.mark.skipif(not installed(NAME), reason=f"{NAME} is not installed")]

KINDS = ["radix", "python", "rust"]
CACHES = [f"{kind}-{page}" for kind in KINDS for page in (1, 16)]
PATCHES = [f"{owner}-{when}" for owner in ("instance", "class") for when in ("before", "after")]
SHUFFLED = [f"shuffled-{cache}-{seed}" for cache in CACHES for seed in range(4)]
SOUND = ["server", "server-tokens", "server-retracts", "server-late", "server-cache-only", "server-no-reuse"]
SOUND += ["server-write-through", "server-write-back", "server-storage", "server-window", "server-sessions"]
SOUND += ["server-unseen-decode", "server-slow-copies"]
GAPS = {
    "server-storage": "the storage backend",
    "server-window": "the sliding-window pool",
    "server-unseen-decode": "speculative batches",
    "server-draft": "the draft model's KV",
    "server-weights-sent": "the model's weights changed",
    "server-weights-read": "the model's weights changed",
    "server-weights-host": "the model's weights changed",
    "installed-1": "kvscope could not attach",
}
PLANTED = {
    "server-wrong-hit": ["foreign-read"],
    "server-wrong-load": ["foreign-read"],
    "server-ignored-identity": ["foreign-read", "foreign-read"],
    "server-kept-lock": ["leak"],
}
WORKLOAD = json.loads((ROOT / "tests/data/workload.json").read_text())


class Runs(dict):
    def __init__(self, folder):
        self.folder = folder
        self.output = run(NAME, "sglang_driver.py", folder, record=folder / "stages.kvtrace", cwd=folder)
        super().__init__(json.loads((folder / "results.json").read_text()))

    def trace(self, name):
        return kvscope.load(self.folder / f"{name}.kvtrace")

    def check(self, name):
        return self.trace(name).check()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("sglang"))


def lines(trace, op):
    return [event for event in trace.log if event.op == op]


def hits(trace):
    return [sum(lookup.hits.values()) for lookup in lines(trace, "lookup")]


def kinds(trace):
    return [finding.kind for finding in trace.check().findings]


def follow(trace, stops):
    """At each of those lengths of the log: how many blocks of each pool are held, and the block tables."""
    log, references, tables, done = list(trace.log), Counter(), {}, 0
    for stop in stops:
        for event in log[done:stop]:
            if event.op in ("alloc", "adopt", "hold"):
                references.update((event.pool, block) for block in event.blocks)
            elif event.op == "release":
                references.subtract((event.pool, block) for block in event.blocks)
            elif event.op == "table":
                table = tables.setdefault(event.request, [])
                table[event.start : event.start + len(event.blocks)] = event.blocks
        done = stop
        yield Counter(pool for pool, _ in +references), tables


@pytest.mark.parametrize("cache", CACHES)
def test_hits_are_sglangs_own_and_each_is_read(runs, cache):
    trace, own = runs.trace(f"workload-{cache}"), runs[f"workload-{cache}"]["hits"]
    assert hits(trace) == own
    assert sum(own) == (1360 if cache.endswith("16") else 1500)
    first_reads = {read.request: read.size for read in reversed(lines(trace, "read"))}
    assert all(
        first_reads[line.request] == line.hits["device"] for line in lines(trace, "lookup") if line.hits
    )
    assert all(access.inferred for access in lines(trace, "read") + lines(trace, "write"))


@pytest.mark.parametrize("name", [f"workload-{cache}" for cache in CACHES] + SHUFFLED)
def test_a_cache_driven_by_hand_is_clean_and_holds_what_its_allocator_does(runs, name):
    trace, result = runs.trace(name), runs[name]
    assert not result["stopped"]
    assert kinds(trace) == []
    assert hits(trace) == result["hits"]
    assert lines(trace, "evict")
    assert lines(trace, "end")
    assert bool(lines(trace, "adopt")) == name.endswith(("-1-1", "-1-2", "-16-1", "-16-2"))
    samples = result["samples"]
    held = [pools["device"] for pools, _ in follow(trace, [sample["events"] for sample in samples])]
    assert held == [sample["used"]["device"] for sample in samples]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("bug", "found"),
    [
        ("wrong_page", ["foreign-read"]),
        ("ignored_salt", ["foreign-read"]),
        ("freed_in_tree", ["use-after-free"]),
        ("double_free", ["bad-refcount"]),
        ("evicted_unfreed", ["leak"]),
        ("reset", []),
    ],
)
def test_a_bug_planted_in_a_cache_is_found(runs, cache, bug, found):
    findings = runs.trace(f"{bug}-{cache}").check().findings
    assert [finding.kind for finding in findings] == found
    if bug == "wrong_page":
        assert findings[0].position == (32 if cache.endswith("16") else 47)
    if bug == "ignored_salt":
        assert "cache_salt" in str(findings[0])


@pytest.mark.parametrize("cache", CACHES)
def test_recording_changes_nothing_in_a_cache(runs, cache):
    for field in "hits", "slots":
        assert runs[f"workload-{cache}"][field] == runs[f"unrecorded-{cache}"][field]


def test_a_failing_hook_stops_the_recording_and_not_sglang(runs):
    assert "ZeroDivisionError" in runs["broken"]["stopped"]
    assert runs["broken"]["slots"] == runs["unrecorded-rust-16"]["slots"]
    assert "stopped early" in str(runs.trace("broken").check())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", PATCHES)
def test_a_wrong_hit_is_found_wherever_it_is_patched_in(runs, kind, place):
    report = runs.trace(f"{place}-{kind}").check()
    assert runs[f"{place}-{kind}"]["hits"] == [0, 48]
    assert [finding.kind for finding in report.findings] == ["foreign-read"]
    assert ("Something wraps `match_prefix`" in str(report.gaps)) == (place == "instance-after")


def test_another_version_is_named(runs):
    assert "This is sglang 9.9" in str(runs.trace("newer").check())
    for words in "cannot record sglang 9.9", "dec_lock_ref":
        assert words in runs["newer"]["error"]
    assert runs["newer"]["hooks"] == []


def test_a_cache_with_no_allocator_is_refused(runs):
    assert "allocator" in runs["refused"]["error"]


@pytest.mark.parametrize("kind", KINDS)
def test_caches_as_ranks(runs, kind):
    first, second, drifted = (runs.trace(f"rank-{kind}-{rank}") for rank in range(3))
    alike = kvscope.merge([first, second]).check()
    assert not alike.findings
    assert "Fewer than two ranks" not in str(alike)
    assert kinds(kvscope.merge([first, drifted])) == ["rank-divergence"]


def test_the_last_steps_alone_are_clean(runs):
    trace = runs.trace("last-steps")
    assert hits(trace) == runs["last-steps"]["hits"][-5:]
    assert kinds(trace) == []


def test_prompts_are_kept_only_when_asked_for(runs):
    def tokens(name):
        return {token for event in runs.trace(name).log for token in getattr(event, "tokens", ())}

    prompts = {token for request in WORKLOAD for token in request["prompt"][:-1]}
    assert prompts <= tokens("prompts")
    for name in "workload-rust-16", "server":
        assert not prompts & tokens(name)
        text = repr(list(runs.trace(name).log))
        assert not any(repr(request["cache_salt"]) in text for request in WORKLOAD if request["cache_salt"])


@pytest.mark.parametrize("name", SOUND)
def test_a_scheduler_is_clean(runs, name):
    trace = runs.trace(name)
    assert (runs[name]["status"], runs[name]["stopped"]) == (0, None), runs.output[-5000:]
    assert trace.check().verdict == ("incomplete" if name in GAPS else "clean")
    assert lines(trace, "end")
    assert len(lines(trace, "finish")) == len(lines(trace, "request"))


@pytest.mark.parametrize("name", [n for n in SOUND if n not in ("server-slow-copies", "server-storage")])
def test_blocks_and_tables_are_the_schedulers_own_at_every_batch(runs, name):
    trace, samples = runs.trace(name), runs[name]["samples"]
    assert len(samples) > 20
    for sample, (held, tables) in zip(samples, follow(trace, [s["events"] for s in samples]), strict=True):
        assert held == Counter(sample["used"])
        if name not in ("server-cache-only", "server-unseen-decode"):
            assert {rid: tables[rid][: len(own)] for rid, own in sample["tables"].items()} == sample["tables"]


@pytest.mark.parametrize(
    "name", ["server", "server-tokens", "server-write-through", "server-write-back", "server-storage"]
)
def test_hits_are_the_schedulers_own(runs, name):
    seen = {lookup.request: sum(lookup.hits.values()) for lookup in lines(runs.trace(name), "lookup")}
    assert seen == {rid: runs[name]["requests"][rid]["hit"] for rid in seen}
    assert sum(seen.values()) == sum(request["hit"] for request in runs[name]["requests"].values()) > 0


def test_the_scenarios_reach_what_they_are_for(runs):
    assert lines(runs.trace("server-retracts"), "preempt")
    assert lines(runs.trace("server-late"), "adopt")
    assert any(line.pool == "host" for line in lines(runs.trace("server-storage"), "adopt"))
    for policy in "write-through", "write-back":
        trace = runs.trace(f"server-{policy}")
        assert {copy.reason for copy in lines(trace, "copy")} == {policy, "onboard"}
        assert any(lookup.hits.get("host") for lookup in lines(trace, "lookup"))
        assert any(evict.pool == "host" for evict in lines(trace, "evict"))
    decided = {line.what for line in lines(runs.trace("server-write-through"), "decide")}
    assert decided == {"batch", "evictions", "writes consumed", "loads consumed"}


def test_recording_changes_nothing_in_a_scheduler(runs):
    for field in "requests", "slots":
        assert runs["server"][field] == runs["server-unrecorded"][field]


def test_slots_that_reach_the_host_late_give_the_same_log(runs):
    def plain(name):
        log = list(runs.trace(name).log)
        for event in log:
            event.t = None
        return log

    assert plain("server-slow-copies") == plain("server")
    lengths = [
        [sample["events"] for sample in runs[name]["samples"]] for name in ("server-slow-copies", "server")
    ]
    assert sum(lengths[0]) < sum(lengths[1])


@pytest.mark.parametrize("name", PLANTED)
def test_a_bug_planted_in_a_scheduler_is_found(runs, name):
    assert kinds(runs.trace(name)) == PLANTED[name]


@pytest.mark.parametrize("name", GAPS)
def test_what_is_not_followed_is_a_gap(runs, name):
    assert runs.check(name).headline.startswith(f"incomplete: {GAPS[name]}")
    if name == "server-weights-host":
        assert list(lines(runs.trace(name), "lookup")[-1].hits) == ["host"]


@pytest.mark.parametrize(
    "name", ["server-weights-sent-flushed", "server-weights-read-flushed", "server-weights-salted"]
)
def test_new_weights_are_clean_if_no_older_kv_is_read(runs, name):
    assert runs.check(name).verdict == "clean"


@pytest.mark.parametrize(
    ("name", "error"), [("server-crash", "MemoryError"), ("server-crash-outside", "ZeroDivisionError")]
)
def test_a_scheduler_that_raised_is_incomplete_and_has_no_leak(runs, name, error):
    report = runs.check(name)
    assert report.headline.startswith(f'incomplete: the engine raised "{error}')
    assert report.summary["errors"] == 1
    assert "leaks" not in report.covered


@pytest.mark.parametrize("name", ["server-killed", "server-interrupted"])
def test_a_server_that_was_stopped_is_clean_and_has_its_last_events(runs, name):
    assert runs[name]["status"] != 0
    assert runs.check(name).verdict == "clean"
    assert lines(runs.trace(name), "finish")


@pytest.mark.parametrize(
    ("field", "position"),
    [
        ("input_embeds", 0),
        ("positional_embed_overrides", 20),
        ("token_type_ids", 20),
        ("multi_item_delimiter_indices", 20),
        ("bidir_prefix_len", 0),
        ("decision_layout", 0),
    ],
)
def test_a_hit_across_inputs_that_change_kv_is_found(runs, field, position):
    (finding,) = runs.check(f"server-{field}").findings
    assert (finding.kind, finding.position) == ("foreign-read", position)


def test_inputs_that_sglang_keeps_apart_are_clean(runs):
    assert runs.check("server-own-inputs").verdict == "clean"
    assert [bool(line.spans) for line in lines(runs.trace("server-own-inputs"), "request")] == [True] * 4 + [
        False
    ]


def test_every_request_field_is_classified(runs):
    groups = request_fields.SGLANG_KV, request_fields.SGLANG_OTHER
    assert request_fields.unsorted(runs["fields"], *groups) == []


@pytest.mark.parametrize("name", ["server-warm-salt", *(f"warm-salt-{kind}" for kind in KINDS)])
def test_a_warm_page_is_checked_against_the_trees_salt(runs, name):
    (finding,) = runs.check(name).findings
    assert finding.kind == "foreign-read"
    assert "cache_salt" in finding.details[0]


def test_an_export_names_no_request_as_a_warm_pages_writer(runs, tmp_path):
    kvscope.export(runs.trace("server-warm-salt"), path := tmp_path / "shared.kvtrace")
    assert '"before the recording"' in str(kvscope.load(path).check())


@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_page_is_checked_against_its_first_reader(runs, kind):
    assert kinds(runs.trace(f"warm-tokens-{kind}")) == ["foreign-read"]


@pytest.mark.parametrize("name", ["server-warm", *(f"warm-sound-{kind}" for kind in KINDS)])
def test_only_the_first_hit_on_a_warm_page_counts_as_unchecked(runs, name):
    assert hits(runs.trace(name)) == [48, 48]
    assert runs.check(name).verdict == "clean"
    assert "unchecked hits on 48 tokens" in runs.check(name).headline


def test_a_stage_that_drifts_is_found_before_it_crashes(runs):
    assert runs["stages-drift-1"]["status"] != 0
    (finding,) = kvscope.merge([runs.trace(f"stages-drift-{rank}") for rank in range(2)]).check().findings
    assert finding.kind == "rank-divergence"
    assert "rank 1 evicted" in str(finding)


def test_the_plugin_records_a_cache_with_no_scheduler(runs):
    assert runs["installed-0"]["recordings"] == 1
    assert hits(runs.trace("installed-0")) == runs["unrecorded-rust-16"]["hits"]


def test_the_plugin_does_nothing_unasked(runs):
    assert runs["server-unrecorded"]["plugins"] == ["kvscope"]
    assert not runs["server-unrecorded"]["patched"]


@pytest.mark.parametrize("name", ["stages", "shards"])
def test_the_ranks_of_a_server_are_joined(runs, name):
    if name == "stages":  # by `kvscope record`
        assert runs["stages-0"]["patched"]
        assert not list(runs.folder.glob("stages.*.kvtrace"))
        trace = runs.trace(name)
    else:
        trace = kvscope.merge([runs.trace(f"shards-{rank}") for rank in range(2)])
    assert kinds(trace) == []
    assert lines(trace, "end")
    assert lines(trace, "request")[0].request == "lock#2"  # apart from the holder of that name
    decisions = Counter(line.rank for line in lines(trace, "decide"))
    assert decisions[0] == decisions[1] > 10
    own = sum(request["hit"] for request in runs[f"{name}-0"]["requests"].values())
    assert sum(hits(trace)) == 2 * own > 0

import pytest

import kvscope
from kvscope import cases
from kvscope.cases.partial_reuse_race import SharedSlotKeys
from kvscope.engine.fences import Fences

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Each access as (role, stream, the copy's reason), then the request that they were both made for.
ONBOARD = ("write", "onboard", "onboard"), ("read", "compute", None), "bob-again"
PARTIAL = ("read", "offload", "write-back"), ("write", "onboard", "copy-on-write"), "bob-again"
ALIASED = ("read", "offload", "write-back"), ("write", "onboard", "onboard"), "alice-again"
RACES = {
    ("onboard-race", "broken"): ONBOARD,
    ("onboard-race", "wrong-stream"): ONBOARD,
    ("onboard-race", "small-host-cache"): ONBOARD,
    ("partial-reuse-race", "broken"): PARTIAL,
    ("partial-reuse-race", "compute-waits-only"): PARTIAL,
    ("partial-reuse-race", "shared-slot-keys"): ALIASED,
}
RACE_CASES = sorted({name for name, _ in RACES})  # the others are tested beside the features that they need


@pytest.fixture
def seeds(full):
    return range(20 if full else 8)


def assert_names_the_race(trace, name, variant):
    *accesses, request = RACES[name, variant]
    assert {finding.kind for finding in trace.findings} == {"race"}
    race = trace.findings[0]
    sites = race.sites[:2]
    assert [(s.role, s.stream, getattr(trace[s.index], "reason", None)) for s in sites] == accesses
    assert [trace[site.index].request for site in sites] == [request, request]
    assert f"Missing: {sites[1].stream} must wait for an event recorded on {sites[0].stream}" in str(race)
    # No poll can fall between them, so the finding does not depend on how fast the streams are.
    assert not [index for index, _ in trace.events("sync") if sites[0].index < index < sites[1].index]


def test_every_variant_is_tested():
    listed = {(name, variant) for name in RACE_CASES for variant in cases.CASES[name].variants}
    assert listed == {*RACES, *((name, "fixed") for name in RACE_CASES)}


@pytest.mark.parametrize(("name", "variant"), RACES)
def test_the_race_is_found_whether_or_not_the_text_is_wrong(name, variant, seeds):
    right = 0
    for seed in seeds:
        trace = cases.run(name, variant, seed, device="cpu")
        assert_names_the_race(trace, name, variant)
        right += not cases.replies(trace).different
    print(f"\n{name} {variant}: race under {len(seeds)} of {len(seeds)} seeds, right text under {right}")
    assert 0 < right < len(seeds)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "variant"), RACES)
def test_the_race_is_found_on_cuda(name, variant):
    assert_names_the_race(cases.run(name, variant, device="cuda"), name, variant)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RACE_CASES)
def test_fixed_is_clean_and_right(name, device, seeds):
    assert cases.CASES[name].variants["fixed"].parts == ()
    runs = [{"seed": seed} for seed in (seeds if device == "cpu" else [0])]
    for options in [*runs, {"delay": "onboard"}, {"delay": "offload"}]:
        trace = cases.run(name, "fixed", device=device, **options)
        assert trace.findings == []
        assert cases.replies(trace).different == []
        assert trace[-1].op == "end"


@pytest.mark.parametrize(
    ("name", "variant"), [("onboard-race", "small-host-cache"), ("partial-reuse-race", "shared-slot-keys")]
)
def test_a_half_fixs_own_workload_is_clean_on_the_correct_engine(name, variant):
    trace = cases.run(name, variant, parts=[], delay="offload", device="cpu")
    assert trace.findings == []
    assert cases.replies(trace).different == []


def test_wrong_stream_is_told_where_its_wait_went():
    assert "on private, not on compute" in str(cases.run("onboard-race", "wrong-stream").findings[0])


def test_a_small_host_cache_only_makes_the_race_rarer():
    def victims(variant):
        return cases.replies(cases.run("onboard-race", variant, delay="onboard", device="cpu")).different

    assert victims("broken") == ["bob-again", "alice-again"]
    assert victims("small-host-cache") == ["bob-again"]


def test_compute_waiting_mends_only_the_second_of_two_races():
    def waiters(variant):
        return [race.sites[1].stream for race in cases.run("partial-reuse-race", variant).findings]

    assert waiters("broken") == ["onboard", "compute"]
    assert waiters("compute-waits-only") == ["onboard"]


def test_turning_partial_reuse_off_hides_its_race():
    assert cases.run("partial-reuse-race", "compute-waits-only", partial_reuse=False).findings == []


def test_shared_slot_keys_passes_the_workload_that_showed_the_bug():
    assert cases.run("partial-reuse-race", parts=[SharedSlotKeys]).findings == []


@pytest.mark.parametrize("mended", ["key", "record"])
def test_shared_slot_keys_needs_both_its_overrides_to_fail(mended):
    part = type("HalfMended", (SharedSlotKeys,), {mended: getattr(Fences, mended)})
    assert cases.run("partial-reuse-race", "shared-slot-keys", parts=[part]).findings == []


def test_start_gives_a_live_engine_that_a_breakpoint_stops():
    engine = cases.start("onboard-race", device="cpu")
    assert [request.name for request in engine.requests] == list(cases.CASES["onboard-race"].prompts)
    engine.breakpoints.add(finding="race")
    with pytest.raises(kvscope.Paused):
        engine.run()
    assert engine.steps == engine.trace.findings[0].sites[1].step
    assert cases.replies(engine).rows["alice"] == (" Your secret is red fox.",) * 2


def test_a_saved_case_runs_again_with_the_same_wrong_text(tmp_path):
    trace = cases.run("onboard-race", delay="onboard", device="cpu")
    trace.save(tmp_path / "case.kvtrace")
    again = cases.replies(kvscope.reproduce(tmp_path / "case.kvtrace"))
    assert again.different
    assert again.rows == cases.replies(trace).rows


@pytest.mark.parametrize("call", [cases.run, cases.start, cases.diff])
def test_unknown_names_list_the_choices(call):
    with pytest.raises(ValueError, match=r"no case 'onboard'.*onboard-race.*partial-reuse-race"):
        call("onboard")
    with pytest.raises(ValueError, match=r"no variant 'mended'.*broken, fixed, wrong-stream and small-host"):
        call("onboard-race", "mended")


def test_the_catalog_prints_every_variant():
    text = repr(cases.CASES)
    assert all(name in text and variant in text for name, variant in RACES)


def test_replies_knows_the_answer_to_any_prompt_of_the_builtin_model():
    with kvscope.Engine() as engine:
        engine.generate(["my secret is shy yak. Say my secret.", "I am carol. What is my secret?"])
    assert [expected for expected, _ in cases.replies(engine).rows.values()] == [
        " Your secret is shy yak.",
        " I do not know.",
    ]
    with pytest.raises(ValueError, match="built-in model"):
        cases.replies(kvscope.Recorder().trace)


def test_diff_shows_the_one_line_that_differs():
    diff = cases.diff("onboard-race")
    assert [line for line in repr(diff).splitlines() if line[0] in "+-"] == [
        "-     self.fences.wait(COMPUTE, [], writes)",
        "+     self.fences.wait(COMPUTE, reads, writes)",
    ]
    assert diff._repr_html_().count("background") == 2
    assert "-&gt; None" in diff._repr_html_()
    assert "No difference" in repr(cases.diff("onboard-race", "fixed"))


@pytest.mark.parametrize(("name", "variant"), RACES)
def test_overrides_stay_a_few_lines_from_the_engine(name, variant):
    changed = [line for line in cases.diff(name, variant).lines if line[0] in "+-"]
    assert 2 <= len(changed) <= 6

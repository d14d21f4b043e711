"""What each finding says, and the edges of its definition."""

import msgspec
import pytest
from checks.logs import Log, slots

from kvscope.analysis.checks import checksums
from kvscope.layouts import named_layout
from kvscope.log import digests as bits


def onboard(between=lambda log: None, before=lambda log: None):
    log = Log()
    log.prefill("b", 0, pool="cpu")
    log.prefill("a", 1)
    log.add("finish", request="a", step=9)
    log.release("a", 1)
    log.alloc("b", 1, step=14, at="blocks.py:30")
    before(log)
    log.copy("cpu", slots(0), "gpu", slots(1), stream="onboard", request="b", step=14, at="tiers.py:88")
    between(log)
    log.read("b", slots(1), stream="compute", step=14, at="runner.py:141")
    return log


def test_a_race_names_both_accesses_the_old_content_and_the_missing_wait():
    race = onboard().only()
    assert str(race).splitlines() == [
        "race: compute may read gpu block 1 before the copy on onboard lands",
        '  write  onboard  step 14  copy cpu block 0 -> gpu block 1, for request "b"  tiers.py:88',
        '  read   compute  step 14  attention, request "b", positions 0-1             runner.py:141',
        '  alloc  host     step 14  gpu block 1, by "b"                               blocks.py:30',
        '  Until the copy lands, block 1 holds positions 0-1 of request "a" (finished at step 9).',
        "  Missing: compute must wait for an event recorded on onboard after that copy.",
    ]
    assert (race.index, race.pool, race.block, race.slot, race.request, race.position) == (
        12,
        "gpu",
        1,
        2,
        "b",
        0,
    )
    assert repr(race) == "<race: compute may read gpu block 1 before the copy on onboard lands, at event 12>"


def record(log):
    log.add("record", stream="onboard", event="e")


def wait(log):
    log.add("wait", stream="compute", event="e")


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"between": lambda log: log.fence("onboard", "private")}, "but on private, not on compute"),
        ({"before": record, "between": wait}, "it was recorded before that copy"),
        ({"between": lambda log: (wait(log), record(log))}, "it had not been recorded yet"),
        ({"between": record}, "compute does not wait for that record"),
        (
            {"between": lambda log: (record(log), log.add("sync", event="e", rank=1))},
            "but on the host of rank 1, not on compute",
        ),
    ],
)
def test_a_race_points_at_the_wait_that_does_not_help(hooks, words):
    assert words in onboard(**hooks).only().details[-1]


def test_a_race_across_two_lives_of_a_block_says_what_the_copy_was_after():
    log = Log()
    log.prefill("a", 0)
    log.alloc("cache", 0, pool="cpu")
    log.copy("gpu", slots(0), "cpu", slots(0), stream="offload")
    log.release("a", 0)
    log.prefill("b", 0, stream="compute")
    text = str(log.only())
    assert "compute may overwrite gpu block 0 before the copy on offload has read it" in text
    assert 'meant to find positions 0-1 of request "a"' in text


def test_a_read_that_was_skipped_as_unchanged_still_races_with_a_later_write():
    log = Log()
    log.prefill("a", 0, 1)
    log.read("a", slots(0, 1), stream="compute")
    log.fence("compute", "other")
    again = log.read("a", slots(0, 1), stream="compute")
    log.write("a", slots(0), stream="other")
    assert log.only().sites[0].index == again


@pytest.mark.parametrize(
    ("tokens", "fields", "why"),
    [
        ([1, 9, 3, 4], {}, "Their tokens first differ at position 1."),
        ([1, 2, 3, 4], {"identity": {"salt": 7}}, "identities differ in salt."),
        (
            [1, 2, 3, 4],
            {"spans": [[3, "cat"]]},
            "position 3 differ.",
        ),
    ],
)
def test_a_foreign_read_says_what_differs(tokens, fields, why):
    log = Log()
    log.prefill("a", 0, 1)
    log.request("c", tokens, **fields)
    log.read("c", slots(0, 1))
    assert why in log.only().details[0]


def test_identities_and_decisions_are_compared_as_json_values():
    log = Log()
    log.request("c", [-1, 2], identity={"scale": 2, "name": "x"})
    log.request("d", [-1, 2], identity={"name": "x", "scale": 2.0})
    log.prefill("c", 0)
    log.read("d", slots(0))
    log.decide(0, "batch", {"a": 1, "b": [2]})
    log.decide(1, "batch", {"b": [2.0], "a": 1})
    assert log.kinds() == []
    log.request("e", [-2, 2], identity={"scale": 2, "name": "x"})
    log.read("e", slots(0))
    log.decide(0, "flag", 1)
    log.decide(1, "flag", True)
    assert log.kinds() == ["foreign-read", "rank-divergence"]


@pytest.mark.parametrize(("token", "kinds"), [(3, []), (9, ["foreign-read"])])
def test_a_verdict_waits_for_its_token(token, kinds):
    log = Log()
    log.request("c", [1, 2])
    log.prefill("a", 0, 1)
    log.read("c", [0, 1, 2])
    assert any("leaves 1 slot unjudged" in sentence for sentence in log.report().not_observed)
    appended = log.add("append", request="c", tokens=[token])
    report = log.report()
    assert [(finding.kind, finding.index) for finding in report.findings] == [
        (kind, appended) for kind in kinds
    ]
    assert not any("have not come" in sentence for sentence in report.not_observed)


@pytest.mark.parametrize(("token", "kinds"), [(4, []), (9, ["foreign-read"])])
def test_a_draft_that_was_rolled_back_is_stale_unless_it_comes_again(token, kinds):
    log = Log()
    log.prefill("a", 0, 1)
    log.read("a", slots(0, 1))
    log.add("rollback", request="a", length=3)
    log.add("append", request="a", tokens=[token])
    log.read("a", slots(0, 1))
    assert log.kinds() == kinds


def test_a_shared_block_may_be_filled_or_written_alike_but_not_changed():
    log = Log()
    log.request("c", [1, 9])
    log.alloc("a", 0)
    log.hold("c", 0)
    log.write("a", [0])
    log.write("c", [0, 1])
    assert log.kinds() == []
    log.write("a", [1], 1)
    assert log.only().message == 'request "a" changes gpu block 0, which another request holds too'


def test_the_sink_needs_no_holder_and_holds_nothing():
    log = Log(sink=[0])
    log.write(None, slots(0), stream="one")
    log.write("a", slots(0), stream="two")
    log.read(None, slots(0), stream="three")
    log.hold("a", 0)
    log.add("end")
    assert log.kinds() == []
    log.read("a", slots(0))
    assert "from the sink" in log.only().message


def digest(heads, order):
    return heads << bits.UNORDERED_SHIFT | order << bits.ORDERED_SHIFT


@pytest.mark.parametrize(
    ("read", "whose"),
    [
        (bits.BLANK, "never written"),
        (digest(50, 50) | bits.NAN_BIT, "holds NaN"),
        (digest(1, 50), "heads are permuted"),
        (digest(2, 2), "a shifted position (+1)"),
        (digest(3, 3), "another head's or layer's: layer 1"),
        (digest(5, 5), 'another request\'s: position 0 of request "b"'),
        (digest(50, 50), "match no write"),
    ],
)
def test_wrong_bytes_say_whose_they_are(read, whose):
    log = Log(digest=bits.SCHEME, layers=[0, 1])
    log.prefill("a", 0, layers=[0], digests=[digest(1, 1), digest(2, 2)])
    log.write("a", slots(0), layers=[1], digests=[digest(3, 3), digest(4, 4)])
    log.prefill("b", 1, layers=[0], digests=[digest(5, 5), digest(6, 6)])
    log.read("a", slots(0), layers=[0], digests=[read, digest(2, 2)])
    finding = log.only()
    assert (finding.kind, finding.slot, finding.position) == ("corrupt-bytes", 0, 0)
    assert whose in finding.details[0]


@pytest.mark.parametrize(("late", "kinds"), [("old", []), ("new", ["corrupt-bytes"])])
def test_a_late_digest_is_held_against_what_the_slot_descended_from_at_the_read(late, kinds):
    log = Log()
    log.prefill("a", 0, 1, id="first")
    log.read("a", slots(0, 1))
    log.read("a", slots(0, 1), id="read")
    log.write("a", slots(0, 1), digests=["new"] * 4)
    log.add("digest", of="read", offset=1, digests=[late])
    log.add("digest", of="first", digests=["old"] * 4)
    assert log.kinds() == kinds
    assert log.report().summary["digests_compared"] == 1


def test_a_digest_for_an_access_long_forgotten_is_counted(monkeypatch):
    monkeypatch.setattr(checksums, "REMEMBERED_ACCESSES", 2)
    log = Log()
    for block in range(5):
        log.prefill("a", block, id=block)
    for name in 0, 2, 4:
        log.add("digest", of=name, digests=[1, 2])
    assert "Skipped: 1 digest line naming no recent access." in log.report().not_observed


def layout(name="NHD", dtype="float16", heads=2):
    return msgspec.to_builtins(
        named_layout(name, layers=1, blocks=8, block_size=2, heads=heads, head_dim=4, dtype=dtype)
    )


@pytest.mark.parametrize(("dtype", "kinds"), [("float16", ["corrupt-bytes"]), ("float32", [])])
def test_digests_are_compared_across_layouts_but_not_across_dtypes(dtype, kinds):
    log = Log(layout=layout())
    log.pool("other", layout=layout("HND", dtype))
    log.prefill("a", 0, digests=[1, 2])
    log.alloc("a", 0, pool="other")
    log.copy("gpu", slots(0), "other", slots(0))
    log.read("a", slots(0), pool="other", digests=[1, 3])
    assert log.kinds() == kinds


@pytest.mark.parametrize(
    ("pool", "access", "words"),
    [
        ({"layout": "NHD"}, {"layout": "HND"}, "for HND, but it is NHD"),
        ({"layout": layout()}, {"layout": "HND"}, "The pool: NHD, float16 (layer 1"),
        ({"layout": layout()}, {"layout": layout(heads=4)}, "other sizes, strides or dtype"),
        ({"ndim": 3}, {"ndim": 5}, "rank 5, but it has rank 3"),
        ({"layout": layout()}, {"layout": "NHD"}, "clean: "),
        ({"layout": layout(heads=1)}, {"layout": layout("HND", heads=1)}, "clean: "),
        ({}, {"layout": "NHD"}, "No layout or tensor rank is declared for gpu"),
    ],
)
def test_layouts(pool, access, words):
    log = Log(**pool)
    log.prefill("a", 0, **access)
    assert words in str(log.report())


def test_a_divergence_is_the_first_differing_decision_with_its_distance_from_the_crash():
    log = Log()
    for rank, lengths in enumerate([[8, 8192, 5], [8, 8136, 6]]):
        for step, length in enumerate(lengths):
            log.decide(rank, "prefetched", length, step=step)
    log.add("error", message="shape is invalid", step=7)
    finding = log.only()
    assert finding.message == 'ranks 0 and 1 of group "all" differ in decision 2 (prefetched)'
    assert [site.text for site in finding.sites] == ["rank 0: prefetched = 8192", "rank 1: prefetched = 8136"]
    assert finding.details[-1] == 'The engine raised 2 events (6 steps) later: "shape is invalid".'
    assert finding.repeats == 1


def test_a_declared_rank_that_never_decides_shows_only_at_the_end():
    log = Log()
    log.add("group", group="all", ranks=[0, 1])
    log.decide(0, "batch", 1)
    log.decide(0, "batch", 2, group="own")
    log.pool("its own", rank=1)
    assert log.kinds() == []
    log.add("end")
    assert log.only().message == 'in group "all", rank 0 took 1 decision and rank 1 took 0'


def test_a_leak_names_the_reference_that_was_never_dropped():
    log = Log()
    log.alloc("cache", 0, 1, 2)
    log.hold("a", 0, 1, at="match.py:5")
    log.add("finish", request="a", step=3)
    log.add("end")
    leak = log.only()
    assert (leak.message, leak.sites[0].at) == ('"a" still holds 2 blocks of gpu at the end', "match.py:5")
    assert leak.details == ["Never released: blocks 0-1.", "The request finished at step 3."]


def cached_then_evicted():
    log = Log()
    log.alloc("cache", 3, 4)
    for block in 3, 4:
        log.add("store", node=block, pool="gpu", block=block)
    log.add("evict", node=3, pool="gpu", at="tiers.py:70")
    return log


def test_the_cache_leaks_a_block_that_it_evicts_and_keeps():
    log = cached_then_evicted()
    assert log.kinds() == []
    log.add("end")
    log.add("end")
    leak = log.only()
    assert (leak.kind, leak.block, leak.repeats, leak.sites[0].at) == ("leak", 3, 0, "tiers.py:70")
    assert leak.message == '"cache" still holds 1 evicted block of gpu at the end'


@pytest.mark.parametrize(
    "then",
    [
        lambda log: log.release("cache", 3),
        lambda log: log.add("store", node="next", pool="gpu", block=3),
        lambda log: (log.release("cache", 3), log.alloc("cache", 3)),
        lambda log: (
            log.release("cache", 3),
            log.add("store", node="twin", pool="gpu", block=4),
            log.add("evict", node=4, pool="gpu"),
        ),
    ],
    ids=["released", "given to another node", "taken anew", "shared by two nodes"],
)
def test_an_evicted_block_that_is_put_to_use_is_no_leak(then):
    log = cached_then_evicted()
    then(log)
    log.add("end")
    assert log.kinds() == []


def rejected_drafts():
    log = Log()
    log.prefill("a", 0, 1)
    log.add("rollback", request="a", length=2)
    return log


def test_a_rejected_draft_past_a_corrected_token_is_foreign_whatever_comes():
    log = rejected_drafts()
    log.add("append", request="a", tokens=[9])
    log.write("a", [2], 2)
    log.read("a", slots(0, 1))
    assert log.only().message.endswith('which holds the rolled-back position 3 of request "a"')


@pytest.mark.parametrize(("tokens", "kinds"), [([], ["foreign-read"]), ([3, 4], [])])
def test_a_read_past_the_last_token_is_judged_at_the_end(tokens, kinds):
    log = rejected_drafts()
    log.read("a", slots(0, 1))
    log.add("append", request="a", tokens=tokens)
    log.release("a", 0, 1)
    assert log.kinds() == []
    log.add("end")
    assert log.kinds() == kinds


def test_a_race_between_hosts_names_both_ranks():
    log = Log()
    log.prefill("a", 0)
    log.read("a", slots(0), rank=1)
    assert (
        "the host of rank 1 may read gpu block 0 before the write on the host of rank 0" in log.only().message
    )


@pytest.mark.parametrize(("left", "kinds"), [([1], []), ([1, 0], ["leak"])])
def test_the_cache_keeps_a_block_until_the_last_copy_of_its_node_goes(left, kinds):
    log = Log()
    log.alloc("cache", 1, 2)
    log.add("store", node=3, pool="gpu", block=1, tokens=[1, 2])
    log.add("store", node=3, pool="gpu", block=2, copies=2)
    log.release("cache", 1)
    for copies in left:
        log.add("evict", node=3, pool="gpu", copies=copies)
    log.add("end")
    assert log.kinds() == kinds

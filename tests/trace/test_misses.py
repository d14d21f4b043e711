import pytest

from kvscope.log.events import Note


@pytest.fixture
def cached(rec):
    """Alice has run, and her two blocks are in the tree."""
    rec.vocab([3, 9], [" cat", " dog"])
    rec.step()
    rec.request("alice", [1, 2, 3, 4, 5])
    rec.lookup("alice")
    rec.write("gpu", "alice", 0, range(5))
    rec.store(1, "gpu", 0, tokens=[1, 2], request="alice")
    rec.store(2, "gpu", 1, parent=1, tokens=[3, 4], request="alice")
    rec.step()
    return rec


def admit(rec, tokens, hit, **fields):
    rec.request("bob", tokens, **fields)
    rec.lookup("bob", hits={"gpu": hit})
    return rec.trace.why_miss("bob")


def test_the_first_request_has_nothing_to_reuse(cached):
    assert cached.trace.why_miss("alice").cause == "first"


def test_the_last_token_never_hits(cached):
    miss = admit(cached, [1, 2, 3, 4, 5], 4)
    assert (miss.cause, miss.hit, miss.length) == ("complete", 4, 5)


def test_a_differing_token_is_named_with_its_text(cached):
    cached.request("unrelated", [8, 8])
    miss = admit(cached, [1, 2, 9, 4, 5], 2)
    assert (miss.cause, miss.other) == ("tokens", "alice")
    assert 'position 2 is " dog" here and " cat" in "alice"' in str(miss)


def test_an_engine_that_takes_only_whole_blocks(cached):
    miss = admit(cached, [1, 2, 3, 7, 5], 2)
    assert miss.cause == "tokens"
    assert "position 3 is token 7 here and token 4" in str(miss)
    assert "not reused in part" in str(miss)


@pytest.mark.parametrize(
    ("fields", "hit", "field", "words"),
    [
        ({"identity": {"salt": "x"}}, 0, "salt", "identity field \"salt\" is 'x' here and not set"),
        ({"spans": [(2, "dog.png")]}, 2, "spans", "the span at position 2 is 'dog.png' here"),
    ],
)
def test_the_identity_field_that_differs_is_named(cached, fields, hit, field, words):
    miss = admit(cached, [1, 2, 3, 4, 5], hit, **fields)
    assert (miss.cause, miss.field) == ("identity", field)
    assert words in str(miss)


def test_the_eviction_of_the_last_copy_is_to_blame(cached):
    cached.store(2, "cpu", 0)
    cached.evict(2, "gpu", "lru", by="carol")
    cached.step()
    cached.evict(2, "cpu", "lru", by="dave")
    eviction = len(cached.trace) - 1
    cached.store(2, "gpu", 1, parent=1, tokens=[8, 8], request="alice")  # the name goes to another node
    miss = admit(cached, [1, 2, 3, 4, 5], 2)
    assert miss.cause == "evicted"
    assert 'evicted from cpu at step 2 to make room for "dave"' in miss.lines[0].text
    assert eviction in [line.index for line in miss.lines]


def test_a_node_that_has_lost_some_of_its_layers(cached):
    for pool in ("near", "far"):
        cached.pool(pool, 4, 2, layers=[5, 7])
        cached.store(2, pool, 0)
    cached.evict(2, "near", "lru", by="carol")
    assert admit(cached, [1, 2, 3, 4, 5], 2).cause == "unused"
    cached.evict(2, "far", "lru", by="dave")
    cached.store(2, "cpu", 0)
    cached.evict(2, "gpu", "lru", by="erin")  # later, and not to blame
    cached.lookup("bob", hits={"gpu": 2})
    miss = cached.trace.why_miss("bob")
    assert (miss.cause, miss.other) == ("evicted", "alice")
    assert 'had lost layers 5 and 7, evicted from far at step 1 to make room for "dave"' in miss.lines[0].text
    assert "erin" not in str(miss)


@pytest.mark.parametrize(("end", "cause"), [("missing", "tokens"), ("timeout", "not-fetched")])
def test_a_prefetch_is_to_blame_only_if_it_was_cut_short(cached, end, cause):
    cached.emit(Note("prefetch", {"request": "bob", "length": 2, "end": end}))
    miss = admit(cached, [1, 2, 9, 4, 5], 2)
    assert miss.cause == cause
    assert f"ended at position 2 ({end})" in str(miss)
    assert 'position 2 is " dog"' in str(miss)


def test_a_block_that_the_lookup_passed_over(cached):
    assert admit(cached, [1, 2, 3, 4, 5], 2).cause == "unused"


def test_a_prefix_that_was_not_ready(cached):
    cached.request("carol", [6, 7, 8])
    assert admit(cached, [6, 7, 8], 0).cause == "not-computed"
    cached.write("gpu", "carol", 0, [8, 9])
    cached.lookup("bob")
    assert "position 0 was never stored" in str(cached.trace.why_miss("bob"))
    cached.store(3, "gpu", 4, tokens=[6, 7], request="carol")
    miss = cached.trace.why_miss("bob")
    assert (miss.cause, miss.other) == ("not-stored", "carol")
    assert "had not yet been stored" in str(miss)
    assert len(cached.trace) - 1 in [line.index for line in miss.lines]


def test_each_lookup_of_a_preempted_request_can_be_asked_about(cached):
    cached.append("alice", [6])
    cached.preempt("alice")
    cached.evict(2, "gpu")
    cached.lookup("alice", nodes=[1])
    again = cached.trace.why_miss("alice")
    assert (again.cause, again.hit, again.length) == ("evicted", 2, 6)
    first = cached.trace.why_miss("alice", at=again.lines[-1].index)
    assert (first.cause, first.length) == ("first", 5)


def test_a_request_preempted_in_its_prefill_reuses_all_that_it_had(cached):
    cached.request("bob", [6, 7, 8, 9])
    cached.write("gpu", "bob", 0, [8, 9])
    cached.preempt("bob")
    cached.lookup("bob", hits={"gpu": 2})
    assert "it had computed 2 positions when it was preempted" in str(cached.trace.why_miss("bob"))


def test_a_request_in_the_queue_has_only_a_bound(cached):
    cached.request("bob", [1, 2, 9])
    miss = cached.trace.why_miss("bob")
    assert (miss.cause, miss.hit) == ("waiting", None)
    assert "at most 2 tokens" in str(miss)


@pytest.mark.parametrize(
    ("tokens", "cause"), [([1, 2, 9, 9], "tokens"), ([1, 2, 3, 9, 9], "tokens"), ([1, 2, 3, 4, 9], "unknown")]
)
def test_a_log_without_a_tree_says_what_it_can(rec, tokens, cause):
    rec.request("alice", [1, 2, 3, 4, 5])
    rec.write("gpu", "alice", 0, range(5))
    rec.request("bob", tokens)
    rec.write("gpu", "bob", 2, [8, 9])
    miss = rec.trace.why_miss("bob")
    assert (miss.cause, miss.hit) == (cause, 2)
    assert ("cannot say" in str(miss)) == (cause == "unknown")


def test_a_node_is_cached_until_its_last_copy_goes(cached):
    cached.store(2, "gpu", 2, copies=2)
    cached.evict(2, "gpu", copies=1)
    assert admit(cached, [1, 2, 3, 4, 5], 2).cause == "unused"


@pytest.mark.parametrize(("salt", "cause"), [("x", "unused"), ("y", "first")])
def test_a_node_of_no_request_serves_only_its_own_identity(rec, salt, cause):
    rec.store(1, "gpu", 0, tokens=[1, 2], identity={"salt": "x"})
    assert admit(rec, [1, 2, 3], 0, identity={"salt": salt}).cause == cause

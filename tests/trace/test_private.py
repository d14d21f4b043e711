"""A private copy holds no prompt, and gives the same verdicts."""

import stat

import msgspec
import pytest
from checks.logs import events, everything
from checks.randomlogs import random_log

import kvscope
from kvscope.log import digests as bits
from kvscope.log import events as ev
from kvscope.log.store import EventLog
from kvscope.trace import Trace
from kvscope.trace.private import Labeller, secret
from kvscope.trace.sharing import Sharer


def private(log):
    """As a recording would have it."""
    Labeller().hide(copies := [msgspec.structs.replace(event) for event in log])
    return log_of(copies)


def log_of(items):
    log = EventLog()
    for event in items:
        log.append(event)
    return log


def verdicts(log):
    return [(f.kind, [site.index for site in f.sites]) for f in everything(Trace(log).findings)]


def test_random_logs_give_the_same_findings(full):
    kinds = set()
    for seed in range(1500 if full else 150):
        log = log_of(events(random_log(seed)))
        assert verdicts(Sharer().copy(Trace(log)).log) == verdicts(log), seed
        # A recording cannot key the digest of a token that has yet to come, so it may only miss wrong bytes.
        ours, theirs = (
            [found for found in verdicts(one) if found[0] != "corrupt-bytes"] for one in (private(log), log)
        )
        assert ours == theirs, seed
        assert len(verdicts(private(log))) <= len(verdicts(log)), seed
        kinds |= {kind for kind, _ in verdicts(log)}
    assert {"foreign-read", "corrupt-bytes", "race"} <= kinds


@pytest.mark.parametrize("case", ["onboard-race", "partial-reuse-race", "connector-layout"])
def test_a_case_is_explained_alike(case):
    trace = kvscope.cases.run(case)
    hidden = Trace(private(trace.log))
    assert verdicts(hidden.log) == verdicts(trace.log) != []
    for _, lookup in trace.events("lookup"):
        ours, theirs = hidden.why_miss(lookup.request), trace.why_miss(lookup.request)
        assert (ours.cause, ours.hit, ours.other) == (theirs.cause, theirs.hit, theirs.other)
    with pytest.raises(ValueError, match="labels in place of its prompts"):
        kvscope.reproduce(hidden)


def test_no_field_carries_a_prompt_through():
    word, token = "zanzibar", 987654321
    log = log_of(
        [
            ev.Config("theirs", {"system": word, "tokens": [token], "blocks": 4}),
            ev.Pool("p", 4, 2),
            ev.Vocab([token], [word]),
            ev.Request("a", [token] * 2, {"salt": word, "id": token}, [(1, word)], {"stop": [word, token]}),
            ev.Append("a", [token], [float(token)]),
            ev.Store(token, "p", 0, None, [token], "a"),
            ev.Store(word, "p", 1, token, [token], None, {"salt": word}),
            ev.Lookup("a", [token], {}, word, 1),
            ev.Write("p", "a", 0, [0, 1], digests=[token, word]),
            ev.Digest(1, [token]),
            ev.Evict(word, "p"),
            ev.Finish("a", f"stop string {word}"),
            ev.Note(ev.UNOBSERVED, word),
            ev.Note("saw", {word: token}),
            ev.Decide("g", "sampled", token),
            ev.Error(f"KeyError: {word}"),
            ev.Error(f"{word}: {token}"),
        ]
    )
    text = msgspec.json.encode(list(private(log))).decode()
    assert word not in text
    assert str(token) not in text
    assert "KeyError" in text
    assert "could not see" in text
    assert word in msgspec.json.encode(list(log)).decode()  # the original is left alone


def labels(tokens, key):
    Labeller(key).hide([request := ev.Request("a", tokens)])
    return request.tokens


def test_a_label_is_of_the_whole_prefix_and_of_the_key():
    key = b"k" * 16
    assert len(set(labels([5] * 50, key))) == 50
    ours, theirs = labels([1, 2, 3, 4], key), labels([1, 2, 9, 4], key)
    assert [a == b for a, b in zip(ours, theirs, strict=True)] == [True, True, False, False]
    assert not set(ours) & set(labels([1, 2, 3, 4], None))


def test_a_keyed_digest_still_tells_blank_nan_and_permuted_heads():
    one = 77 << bits.UNORDERED_SHIFT | 5 << bits.ORDERED_SHIFT
    lines = [ev.Digest(0, [digest]) for digest in (0, one, one + 2, one | bits.NAN_BIT)]
    head = ev.Pool("p", 1, 1, digest=bits.SCHEME), ev.Request("a", [1]), ev.Write("p", "a", 0, [0], id=0)
    Labeller().hide([*head, *lines])
    blank, plain, permuted, nan = (line.digests[0] for line in lines)
    assert (blank, plain & 1, nan & 1) == (0, 0, 1)
    assert one != plain != permuted
    assert plain >> bits.UNORDERED_SHIFT == permuted >> bits.UNORDERED_SHIFT != 77


def test_a_key_file_is_made_once_and_for_its_owner_alone(tmp_path):
    path = tmp_path / "key"
    made = secret(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_bytes(made + b"\r\n")
    assert secret(path) == made
    path.write_text("short")
    with pytest.raises(ValueError, match="could be guessed"):
        secret(path)


@pytest.mark.parametrize("own", [[3, 4], [3, 9]])
def test_a_nodes_labels_are_those_of_its_own_tokens_whatever_its_request_has(own):
    key = b"k" * 16
    lines = [
        ev.Request("a", [1, 2, 3, 4]),
        ev.Store(1, "p", 0, None, [1, 2], "a"),
        ev.Store(2, "p", 1, 1, own, "a"),
    ]
    Labeller(key).hide(lines)
    assert lines[1].tokens + lines[2].tokens == labels([1, 2, *own], key)
    assert lines[2].parent == lines[1].node


def test_labels_are_the_same_however_the_tokens_arrive():
    """Whole or one by one, from the cache of prefixes or not, and after the request has finished."""
    key, stem = b"k" * 16, [*range(300), -1, 2**63 - 1, 2**63, 2**64 - 1]
    labeller = Labeller(key, remember=1)
    for tokens in stem, stem, [*stem[:200], 7, *stem[201:]], [9, *stem[1:]], stem[:256]:
        whole = [ev.Request("a", tokens[:-1]), ev.Finish("a"), ev.Append("a", tokens[-1:])]
        labeller.hide(whole)
        single = [ev.Request("a", []), *(ev.Append("a", [token]) for token in tokens)]
        Labeller(key).hide(single)
        assert whole[0].tokens + whole[2].tokens == [label for line in single for label in line.tokens]
        labeller.hide([ev.Finish("b")])
    assert labels([-1], key) != labels([2**64 - 1], key)


def test_a_prefix_is_hashed_once_for_each_identity():
    labeller = Labeller()
    labeller.hide([ev.Request(name, [1] * 256, {"salt": name[0]}) for name in ("a1", "a2", "b1")])
    assert labeller._piece.cache_info()[:2] == (2, 4)  # hits and misses

"""The trace API on what the real engine records."""

import random
from collections import Counter

import pytest

import kvscope


def test_a_version_1_trace_opens_whole(saved):
    trace = kvscope.load(saved)
    assert (len(trace), trace.log.notes, trace.findings) == (594, [], [])
    ops = Counter(event.op for event in trace)
    assert [ops[op] for op in ("write", "read", "copy", "lookup", "evict")] == [49, 49, 11, 7, 26]
    assert [(hop.pool, hop.slot, hop.stream) for hop in trace.why("alice-again", 13).hops] == [
        ("device", 9, "onboard"),
        ("host", 1, "offload"),
        ("device", 13, "compute"),
    ]
    assert trace.why_miss("salted").field == "salt"


@pytest.mark.parametrize("partial_reuse", [True, False])
def test_answers_agree_with_the_prompts(partial_reuse):
    rng, causes = random.Random(2), Counter()
    engine = kvscope.Engine(
        device="cpu", block_size=4, device_blocks=8, host_blocks=4, partial_reuse=partial_reuse
    )
    stems = [[rng.randrange(10, 60) for _ in range(12)] for _ in range(3)]
    cached = []
    for _ in range(25):
        prompt = rng.choice(stems)[: rng.randint(5, 12)] + [
            rng.randrange(10, 60) for _ in range(rng.randrange(3))
        ]
        (request,) = engine.generate([prompt], max_tokens=2, ignore_eos=True)
        # With nothing ever evicted, the hit would be the longest prefix that anyone has computed.
        shared = max((n for old in cached for n in range(len(prompt)) if old[:n] == prompt[:n]), default=0)
        ideal = shared if partial_reuse else shared // 4 * 4
        miss = engine.trace.why_miss(request)
        assert miss.hit == request.cached_tokens
        if miss.hit < ideal:
            assert miss.cause == "evicted"
        elif partial_reuse:
            assert miss.cause == (
                "complete" if shared == len(prompt) - 1 else "tokens" if cached else "first"
            )
        else:
            assert miss.cause not in ("unused", "unknown", "identity")
        causes[miss.cause] += 1
        for position in (0, miss.hit - 1, len(prompt) - 1):
            if position >= 0:
                lineage = engine.trace.why(request, position)
                assert lineage.origin.position == position
                assert lineage.verdict in (["reused"] if position < miss.hit else ["own", "reused"])
        cached.append(prompt + request.tokens[:1])
    assert causes["evicted"] > 2
    assert causes["tokens"] > 2

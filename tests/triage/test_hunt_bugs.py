"""Bugs that are no case, and that the search was not written for. `--full -s` prints what it found."""

from functools import partial

import pytest
from cases.mutation import MUTANTS
from cases.test_mutants import EXPLAINED
from triage.test_hunt import assert_tells_apart

import kvscope
from kvscope.engine.cache import Cache
from kvscope.engine.fences import Fences
from kvscope.engine.manager import CacheManager
from kvscope.engine.runner import Runner
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.storage.connector import Connector
from kvscope.engine.tiers import Tiers
from kvscope.engine.transfers import Transfers
from kvscope.engine.tree import Match


class IgnoresSalt(CacheManager):
    def key(self, request):
        return ""


class PartialMatchTooLong(CacheManager):
    def lookup(self, request):
        match = super().lookup(request)
        if not match.partial:
            return match
        left = len(request.sequence) - 1 - len(match.nodes) * self.block_size
        return Match(
            match.nodes, match.partial, min(match.partial_tokens + 1, len(match.partial.tokens), left)
        )


class MatchesLastToken(CacheManager):
    def lookup(self, request):
        return self.tiers.tree.match(self.key(request), request.sequence)


class KeepsTableAfterPreemption(CacheManager):
    def release(self, request):
        uploaded = request.uploaded
        super().release(request)
        request.uploaded = uploaded


class SharesWithoutUpload(CacheManager):
    def _share(self, request, index, block):
        uploaded = request.uploaded
        super()._share(request, index, block)
        request.uploaded = uploaded


class AbortLeaks(Scheduler):
    def finish(self, request, reason):
        if reason == "abort" and request.blocks:
            request.blocks.pop()
            request.computed = min(request.computed, len(request.blocks) * self.manager.block_size)
        super().finish(request, reason)


class AbortStoresWholePrompt(Scheduler):
    def finish(self, request, reason):
        if request.blocks:
            request.computed = max(request.computed, len(request.prompt))
        super().finish(request, reason)


class PreemptionDropsTheRequest(Scheduler):
    def preempt(self, victim, by):
        self.finish(victim, "length")


class OnboardsInReverse(Transfers):
    def onboard(self, moves, request):
        super().onboard([a._replace(dst=b.dst) for a, b in zip(moves, moves[::-1], strict=True)], request)


class OffloadsOneTokenShort(Transfers):
    def offload(self, moves, reason, request):
        super().offload([move._replace(tokens=max(1, move.tokens - 1)) for move in moves], reason, request)


class CopiesFromDeviceAlways(Transfers):
    def copy_on_write(self, pool, move, request):
        super().copy_on_write("device", move, request)


class ForgetsReads(Fences):
    def record(self, stream, reads, writes):
        super().record(stream, [], writes)


class EvictsHeldHostBlocks(Tiers):
    def victims(self, pool, count):
        if pool is not self.host:
            return super().victims(pool, count)
        return [node for (name, _), node in self.nodes.items() if name == pool.name][:count]


class CopyIgnoresLayouts(Cache):
    def copy(self, stream, src, dst, *rest):
        pages = self.pages
        if dst == "host":
            mine, theirs = pages["host"].layout, pages["device"].layout
            if mine.shape != theirs.shape and mine.size("block") == theirs.size("block"):
                self.pages = pages | {"host": pages["host"].viewed_as(theirs)}
        super().copy(stream, src, dst, *rest)
        self.pages = pages


class ConnectorSwapsHeads(Connector):
    def gather(self, block, tokens):
        return super().gather(block, tokens).flip(3)


class RestartsPositionsInLaterChunks(Runner):
    """The slots are right, so the trace is too."""

    def forward(self, plan, logits, max_query):
        if max_query > 1:
            plan.thunks.append(lambda: plan.inputs.positions.sub_(plan.inputs.positions[0].item()))
        super().forward(plan, logits, max_query)


class MasksByMultiplying(Runner):
    """It reads a block that it should not, and takes none of it, unless that is NaN."""

    def attention(self, plan, layer, rows):
        super().attention(plan, layer, rows)
        values = self.cache.pages["device"].halves[1]
        plan.thunks.append(lambda: rows.out.add_(0 * values[layer, -1].sum()))


BUGS = [
    *(IgnoresSalt, PartialMatchTooLong, MatchesLastToken, KeepsTableAfterPreemption, SharesWithoutUpload),
    *(AbortLeaks, AbortStoresWholePrompt, PreemptionDropsTheRequest, OnboardsInReverse),
    *(OffloadsOneTokenShort, CopiesFromDeviceAlways, ForgetsReads, EvictsHeldHostBlocks, CopyIgnoresLayouts),
    *(ConnectorSwapsHeads, RestartsPositionsInLaterChunks, MasksByMultiplying),
]
# These matter only in a replay, after a step that has failed, or in a pipeline.
OUT_OF_REACH = ("Streams.poll", "Writer.discard", "Stage")


def found(label, make_engine):
    result = kvscope.hunt(make_engine, quiet=True)
    print(f"\n{label} | {result!r} | workload {result.examples}")
    return result


@pytest.mark.full
@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.__name__)
def test_a_bug_is_found_and_its_test_tells_it_from_the_engine_as_it_is(bug, tmp_path):
    result = found(bug.__name__, partial(kvscope.Engine, parts=[bug]))
    assert len(result.workload.requests) <= 6
    assert_tells_apart(result, kvscope.Engine, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("mutant", [m for m in MUTANTS if str(m) not in EXPLAINED][::5], ids=str)
def test_a_removed_wait_hold_or_release_is_found(mutant, monkeypatch):
    if str(mutant).startswith(OUT_OF_REACH):
        pytest.skip("no workload of one engine needs this call")
    mutant.apply(monkeypatch)
    model = "builtin-window" if mutant.package == "windows" else None
    assert found(mutant, partial(kvscope.Engine, model=model))

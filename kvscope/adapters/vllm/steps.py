"""Tables, writes and reads, inferred from what the workers are told; and the tokens that come back."""

from collections.abc import Sequence
from typing import Any

from kvscope.adapters.provenance import credit
from kvscope.adapters.vllm.groups import Group
from kvscope.adapters.vllm.requests import Requests, Tracked
from kvscope.adapters.vllm.tier import Tier
from kvscope.analysis.prefixes import common_length
from kvscope.log import events as ev

__kvscope_plumbing__ = True

UNKNOWN = -1
"""vLLM's token for a draft that only the workers know."""

Work = tuple[Tracked, int, int]  # a request, its first position in a step, and how many it has


class Steps:
    def __init__(self, scheduler: Any, tier: Tier, groups: list[Group], requests: Requests) -> None:
        self.emit, self.groups, self.requests = tier.emit, groups, requests
        self.unknown = tier.unknown
        self.null = scheduler.kv_cache_manager.block_pool.null_block.block_id
        self.speculates = scheduler.num_spec_tokens > 0
        for request_id, tracked in requests.items():
            if tracked.admitted:
                blocks = scheduler.kv_cache_manager.get_block_ids(request_id)
                computed = min(tracked.request.num_computed_tokens, len(tracked.tokens))
                self.emit(*self._tables(tracked, blocks, True), *self._credit(tracked, blocks, computed))
                self.unknown.difference_update(*blocks)  # it has yet to fill the others

    def scheduled(self, output: Any) -> None:
        requests, counts, cached = self.requests, output.num_scheduled_tokens, output.scheduled_cached_reqs
        events: list[ev.Event] = []
        work: list[Work] = []
        for new in output.scheduled_new_reqs:
            events += self._tables(requests[new.req_id], new.block_ids, True)
            work.append((requests[new.req_id], new.num_computed_tokens, counts[new.req_id]))
        resumed = getattr(cached, "resumed_req_ids", ())  # by 0.36, these count as new
        for key, blocks, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if blocks:
                events += self._tables(requests[key], blocks, key in resumed)
            work.append((requests[key], start, counts[key]))
        for group in self.groups:
            for tracked, _, _ in work if group.reach else ():
                events += self._skipped(group, tracked)
        if self.speculates or output.scheduled_spec_decode_tokens:
            work = [item for item in work if self._certain(item, output, events)]
        events += self._accesses(work)
        # After the reads, since the first hit on an adopted block is not checked, and must count as such.
        for new in output.scheduled_new_reqs if self.unknown else ():
            events += self._credit(requests[new.req_id], new.block_ids, new.num_computed_tokens)
        self.emit(*events)

    def verified(self, output: Any, result: Any) -> None:
        """Before the scheduler takes a step's tokens in: which of its drafts were rejected."""
        drafted, events = output.scheduled_spec_decode_tokens, []
        for key, sampled in zip(result.req_ids, result.sampled_token_ids, strict=False) if drafted else ():
            if key not in drafted or (tracked := self.requests.get(key)) is None:
                continue
            accepted = sampled[:-1]
            rejected = len(drafted[key]) - len(accepted)
            if sampled and not getattr(tracked.request, "num_stale_output_tokens", 0):
                for step in tracked.postponed:
                    step[0] -= rejected
            if tracked.drafts and tracked.drafts[0] is output:
                (_, start, tokens), tracked.drafts = tracked.drafts, None
                if tracked.known == start:  # their slots await tokens, and the rejected must not get the next
                    tokens = accepted + [UNKNOWN] * rejected
                    events += tracked.append(tokens)
                events += tracked.rollback(start + common_length(tokens, accepted))
        if events:
            self.emit(*events)

    def sampled(self, output: Any) -> None:
        """After the scheduler has taken them in."""
        events: list[ev.Event] = []
        get, add, append = self.requests.get, events.append, ev.Append
        for key in output.num_scheduled_tokens:
            if (tracked := get(key)) is None:
                continue
            known, length = tracked.known, len(tracked.tokens)
            if length > known:
                add(append(tracked.name, tracked.reply[known - length :]))
                tracked.known = length
            elif length < known and not tracked.drafts:
                events += tracked.rollback(length)
            while tracked.postponed and tracked.postponed[0][0] <= length:
                start, count, step = tracked.postponed.pop(0)
                self._draft((tracked, start, count), step, events)
                events += self._accesses([(tracked, start, count)])
        self.emit(*events)

    def _certain(self, item: Work, output: Any, events: list[ev.Event]) -> bool:
        """The async scheduler counts drafts in flight as accepted, and the workers correct its positions."""
        tracked, start, count = item
        if tracked.postponed or start > len(tracked.tokens):
            tracked.postponed.append([start, count, output])
            return False
        self._draft(item, output, events)
        return True

    def _draft(self, item: Work, output: Any, events: list[ev.Event]) -> None:
        tracked, start, count = item
        if drafts := output.scheduled_spec_decode_tokens.get(tracked.request.request_id):
            first = start + count - len(drafts)
            tracked.drafts = output, first, list(drafts)
            if tracked.known == first and drafts[0] != UNKNOWN:
                events += tracked.append(list(drafts))

    def _tables(self, tracked: Tracked, blocks: Sequence[list[int]], whole: bool) -> list[ev.Event]:
        events: list[ev.Event] = []
        for group in self.groups:
            entries = [-1 if block == self.null else block for block in blocks[group.number]]
            table = tracked.tables.setdefault(group.number, [0, 0])
            start, stale = (0, table[0] - len(entries)) if whole else (table[0], 0)
            table[:] = start + len(entries), 0 if whole else table[1]
            if entries:
                events.append(ev.Table(group.name("gpu"), tracked.name, start, entries + [-1] * stale))
        return events

    def _credit(self, tracked: Tracked, blocks: Sequence[list[int]], stop: int) -> list[ev.Event]:
        """The adopted blocks among a request's first `stop` positions are taken to hold those."""
        events = []
        for group in self.groups:
            found = {}
            for entry, block in enumerate(blocks[group.number]):
                if entry * group.size < stop and block in self.unknown:
                    self.unknown.remove(block)
                    found[entry] = block
            events += credit(group.name("gpu"), group.size, tracked.name, found, stop)
        return events

    def _accesses(self, work: list[Work]) -> list[ev.Event]:
        """All writes come first: a request may hit blocks that another fills in the same step."""
        events: list[ev.Event] = []
        write, read = ev.Write, ev.Read
        for group in self.groups:
            pool = group.name("gpu")
            events += [write(pool, t.name, start, length=n, inferred=True) for t, start, n in work]
            if not group.reach:
                events += [read(pool, t.name, 0, length=start + n, inferred=True) for t, start, n in work]
                continue
            for tracked, start, count in work:
                first = group.first_read(start)
                events.append(read(pool, tracked.name, first, length=start + count - first, inferred=True))
        return events

    def _skipped(self, group: Group, tracked: Tracked) -> list[ev.Event]:
        """Blank the entries that the scheduler gave up. The workers are not told, and must not read them."""
        table, blocks = (
            tracked.tables[group.number],
            group.manager.req_to_blocks.get(tracked.request.request_id, ()),
        )
        start = stop = table[1]
        while stop < min(table[0], len(blocks)) and blocks[stop].is_null:
            stop += 1
        table[1] = stop
        return (
            [ev.Table(group.name("gpu"), tracked.name, start, [-1] * (stop - start))] if stop > start else []
        )

"""Small logs, written as calls."""

import msgspec

from kvscope.analysis.checks import Checker
from kvscope.log.events import AnyEvent
from kvscope.log.store import EventLog
from kvscope.log.validation import Validator


def events(lines):
    validator = Validator()
    for line in lines:
        event = msgspec.convert(line, AnyEvent)
        validator.admit(event)
        yield event


def log_of(lines):
    log = EventLog()
    log.extend(list(events(lines)))
    return log


def check(lines):
    return Checker(log_of(lines)).report()


def everything(findings):
    """Findings, their repeats at other lines, and their consequences."""
    for finding in findings:
        yield finding
        yield from finding.elsewhere
        yield from everything(finding.consequences)


def slots(*blocks, size=2):
    return [block * size + offset for block in blocks for offset in range(size)]


class Log:
    """Has the pools "gpu" and "cpu", of 8 blocks of 2 slots, and the requests "a" and "b", of 4 tokens."""

    def __init__(self, **pool):
        self.lines = []
        self.pool("gpu", **pool)
        self.pool("cpu", tier="host", **pool)
        self.request("a", [1, 2, 3, 4])
        self.request("b", [5, 6, 7, 8])

    def add(self, op, **fields):
        self.lines.append({"op": op, **fields})
        return len(self.lines) - 1

    def pool(self, name, **fields):
        return self.add("pool", **{"pool": name, "blocks": 8, "block_size": 2, **fields})

    def request(self, name, tokens, **fields):
        return self.add("request", request=name, tokens=tokens, **fields)

    def alloc(self, holder, *blocks, pool="gpu", **fields):
        return self.add("alloc", pool=pool, blocks=blocks, holder=holder, **fields)

    def hold(self, holder, *blocks, pool="gpu", **fields):
        return self.add("hold", pool=pool, blocks=blocks, holder=holder, **fields)

    def release(self, holder, *blocks, pool="gpu", **fields):
        return self.add("release", pool=pool, blocks=blocks, holder=holder, **fields)

    def write(self, request, slots, start=0, pool="gpu", **fields):
        return self.add("write", pool=pool, request=request, slots=slots, start=start, **fields)

    def read(self, request, slots, start=0, pool="gpu", **fields):
        return self.add("read", pool=pool, request=request, slots=slots, start=start, **fields)

    def copy(self, src, src_slots, dst, dst_slots, **fields):
        return self.add("copy", src=src, src_slots=src_slots, dst=dst, dst_slots=dst_slots, **fields)

    def prefill(self, request, *blocks, pool="gpu", **fields):
        self.alloc(request, *blocks, pool=pool)
        return self.write(request, slots(*blocks), pool=pool, **fields)

    def fence(self, source, target):
        """`target` waits for all that `source` has been given."""
        event = f"fence {len(self.lines)}"
        self.add("record", stream=source, event=event)
        return self.add("wait", stream=target, event=event)

    def decide(self, rank, what, value, group="all", **fields):
        return self.add("decide", group=group, what=what, value=value, rank=rank, **fields)

    def report(self):
        return check(self.lines)

    def kinds(self):
        return [finding.kind for finding in self.report().findings]

    def only(self):
        findings = self.report().findings
        assert len(findings) == 1, "\n\n".join(map(str, findings))
        return findings[0]

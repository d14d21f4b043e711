"""The event log's definitions, done the slow and obvious way. It shares no code with the checker."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import product

UNKNOWN, PADDING = "unknown", "padding"


def lane(line):
    return line.get("stream") or line.get("rank", 0)


def ancestors(lines):
    """For each line, a bit set of all that come before it, by reachability over explicit edges."""
    before, records, by_lane = [], {}, defaultdict(list)
    for index, line in enumerate(lines):
        op, rank = line["op"], line.get("rank", 0)
        parents = []
        if op in ("write", "read", "copy", "record", "wait", "sync"):
            own = rank if op == "sync" else lane(line)
            parents = by_lane[own] + by_lane[rank]
            if op == "sync" and "stream" in line:
                parents += by_lane[line["stream"]]
            if op in ("wait", "sync") and line.get("event") in records:
                parents.append(records[line["event"]])
            if op == "record":
                records[line["event"]] = index
            by_lane[own].append(index)
        bits = 0
        for parent in parents:
            bits |= before[parent] | 1 << parent
        before.append(bits)
    return before


@dataclass
class Meaning:
    """What a position stands for. Later appends fill `tokens` up to it."""

    request: dict
    position: int
    tokens: list

    @property
    def whole(self):
        return len(self.tokens) > self.position

    def prefix(self, length):
        spans = sorted(span for span in self.request.get("spans", []) if span[0] < length)
        return self.request.get("identity", {}), spans, self.tokens[:length]


@dataclass(frozen=True)
class Cell:
    meaning: Meaning | str
    head: int
    write: int
    row: int


class Oracle:
    """`must` and `may` hold (kind, line) pairs. Only a token that never comes leaves room for `may`."""

    def __init__(self, lines):
        self.lines = lines
        self.must, self.may, self.races = set(), set(), set()
        self.pools, self.requests, self.tokens, self.cells = {}, {}, {}, {}
        self.holders, self.tables, self.open = defaultdict(Counter), defaultdict(dict), defaultdict(list)
        self.touches, self.digests, self.ids = defaultdict(list), {}, {}
        self.comparisons, self.sightings = [], []
        self.claimed = set()
        self.before = ancestors(lines)
        for index, line in enumerate(lines):
            self.index = index
            getattr(self, f"on_{line['op']}", lambda line: None)(line)
        for kind, index, found, wanted in self.comparisons:
            known = min(len(found.tokens), len(wanted.tokens))
            if found.prefix(known) != wanted.prefix(known):
                (self.must if found.whole and wanted.whole else self.may).add((kind, index))
        for index, row, cell, wanted, decided in self.sightings:
            pair = {self.digests.get((index, row)), self.digests.get((cell.write, cell.row))}
            length = wanted.position + 1
            if len(pair - {None}) == 2 and cell.meaning.prefix(length) == wanted.prefix(length):
                (self.must if decided else self.may).add(("corrupt-bytes", index))

    def flag(self, kind):
        self.must.add((kind, self.index))

    def on_pool(self, line):
        self.pools[line["pool"]] = {"layers": [0], "heads": [0], "sink": [], "width": 1, **line}

    def on_request(self, line):
        self.requests[line["request"]], self.tokens[line["request"]] = line, list(line["tokens"])

    def on_append(self, line):
        tokens = self.tokens[line["request"]]
        tokens += line["tokens"]
        for meaning in self.open[line["request"]]:
            meaning.tokens += tokens[len(meaning.tokens) : meaning.position + 1]

    def on_rollback(self, line):
        del self.tokens[line["request"]][line["length"] :]

    def on_table(self, line):
        self.tables[line["pool"], line["request"]].update(enumerate(line["blocks"], line["start"]))

    def on_digest(self, line):
        for row, digest in enumerate(line["digests"], line["offset"]):
            self.digests[self.ids[line["of"]], row] = digest

    def on_end(self, line):
        for kind, index, found, wanted in self.comparisons:
            if kind == "foreign-read" and found.whole and not wanted.whole:
                self.must.add((kind, index))
        if any(set(+holders) - {"cache"} for holders in self.holders.values()):
            self.flag("leak")

    def on_ownership(self, line):
        pool, op, holder = self.pools[line["pool"]], line["op"], line["holder"]
        for block in line["blocks"]:
            if not 0 <= block < pool["blocks"]:
                self.flag("out-of-bounds")
            elif block not in pool["sink"]:
                holders = self.holders[pool["pool"], block]
                held, first = bool(+holders), self.unclaimed(pool, block) and op != "release"
                if first:
                    self.claimed.add((pool["pool"], block))
                if {
                    "alloc": held,
                    "hold": not (held or first),
                    "release": not holders[holder],
                    "adopt": False,
                }[op]:
                    self.flag("bad-refcount")
                if op == "alloc" or first or (op == "adopt" and not held):
                    for slot in range(block * pool["block_size"], (block + 1) * pool["block_size"]):
                        for place in self.places(pool, slot, {}):
                            self.cells[place] = None if op == "alloc" else UNKNOWN
                holders[holder] = max(0, holders[holder] + (-1 if op == "release" else 1))

    on_alloc = on_adopt = on_hold = on_release = on_ownership

    def on_write(self, line):
        pool, request = self.pools[line["pool"]], line["request"]
        for row, slot, meaning in self.rows(line):
            if self.locate(pool, slot) != "block":
                continue
            holders = set(+self.holders[pool["pool"], slot // pool["block_size"]])
            excused = line.get("anonymous") or self.unclaimed(pool, slot // pool["block_size"])
            if not excused and (request is None or (holders and request not in holders)):
                self.flag("stray-write")
            for place in self.places(pool, slot, line):
                self.touch(place, True)
                old = self.content(place)
                if (
                    request in holders
                    and (holders - {request}) & set(self.requests)
                    and isinstance(old, Cell)
                ):
                    self.compare("stray-write", old, meaning, place[3])
                self.cells[place] = (
                    UNKNOWN if line.get("anonymous") else Cell(meaning, place[3], self.index, row)
                )

    def on_read(self, line):
        pool = self.pools[line["pool"]]
        scope = self.scope(pool, line)
        for row, slot, meaning in self.rows(line):
            where = self.locate(pool, slot)
            if where == "nowhere" and meaning != PADDING:
                self.flag("unwritten-read")
            if where != "block":
                continue
            right = []
            for place in self.places(pool, slot, line):
                self.touch(place, False)
                cell = self.content(place)
                if meaning == PADDING or cell == UNKNOWN:
                    continue
                if cell is None:
                    self.flag("unwritten-read")
                elif self.compare("foreign-read", cell, meaning, place[3]):
                    right.append(cell)
            if len(right) == len(scope) and len({cell.write for cell in right}) == 1:
                write = self.lines[right[0].write]
                if self.scope(self.pools[write["pool"]], write) == scope:
                    self.sightings.append(
                        (self.index, row, right[0], meaning, meaning.whole and right[0].meaning.whole)
                    )

    def on_copy(self, line):
        source, target = self.pools[line["src"]], self.pools[line["dst"]]
        heads = line.get("src_heads", source["heads"]), line.get("dst_heads", target["heads"])
        if len(line["src_slots"]) != len(line["dst_slots"]) or len(heads[0]) != len(heads[1]):
            self.flag("length-mismatch")
        landed = {}
        for one, other in zip(line["src_slots"], line["dst_slots"], strict=False):
            if -1 in (one, other):
                continue
            sides = self.locate(source, one), self.locate(target, other)
            for layer, dim in {(layer, dim) for layer, _, dim in self.scope(target, line)}:
                for head, target_head in zip(*heads, strict=False):
                    cell = UNKNOWN if sides[0] == "outside" else None
                    if sides[0] == "block":
                        if not line.get("staged"):
                            self.touch((line["src"], one, layer, head, dim), False)
                        cell = self.content((line["src"], one, layer, head, dim))
                    if sides[1] == "block":
                        self.touch((line["dst"], other, layer, target_head, dim), True)
                        landed[line["dst"], other, layer, target_head, dim] = cell
        self.cells.update(landed)

    def rows(self, line):
        size, start, request = self.pools[line["pool"]]["block_size"], line["start"], line["request"]
        slots = line.get("slots")
        if slots is None:
            table = self.tables[line["pool"], request]
            if "blocks" in line:
                table = dict(enumerate(line["blocks"], start // size))
            slots = []
            for position in range(start, start + line["length"]):
                if position // size > max(table, default=-1):
                    self.flag("length-mismatch")
                    break
                block = table.get(position // size, -1)
                slots.append(-1 if block == -1 else block * size + position % size)
        if "count" in line and line["count"] != line.get("length", len(slots)):
            self.flag("length-mismatch")
        self.ids[line.get("id")] = self.index
        self.digests.update({(self.index, row): digest for row, digest in enumerate(line.get("digests", []))})
        for row, slot in enumerate(slots):
            meaning = PADDING
            if request is not None:
                meaning = Meaning(
                    self.requests[request], start + row, self.tokens[request][: start + row + 1]
                )
                if not meaning.whole:
                    self.open[request].append(meaning)
            yield row, slot, meaning

    def locate(self, pool, slot):
        block = slot // pool["block_size"]
        if slot == -1 or block in pool["sink"]:
            return "nowhere"
        if not 0 <= block < pool["blocks"]:
            self.flag("out-of-bounds")
            return "outside"
        if not +self.holders[pool["pool"], block] and not self.unclaimed(pool, block):
            self.flag("use-after-free")
        return "block"

    def unclaimed(self, pool, block):
        return pool.get("filled") and (pool["pool"], block) not in self.claimed

    def content(self, place):
        return self.cells.get(place, UNKNOWN if self.pools[place[0]].get("filled") else None)

    def scope(self, pool, line):
        dims = [dim for span in line.get("dims", [(0, pool["width"])]) for dim in range(*span)]
        return set(product(line.get("layers", pool["layers"]), line.get("heads", pool["heads"]), dims))

    def places(self, pool, slot, line):
        return [(pool["pool"], slot, *cell) for cell in self.scope(pool, line)]

    def touch(self, place, writes):
        for earlier, wrote in self.touches[place]:
            if (writes or wrote) and earlier != self.index and not self.before[self.index] >> earlier & 1:
                self.races.add((earlier, self.index))
        self.touches[place].append((self.index, writes))

    def compare(self, kind, cell, meaning, head):
        """False if they differ whatever the tokens are. Else the verdict is left to the end of the log."""
        if cell.meaning == PADDING or cell.head != head or cell.meaning.position != meaning.position:
            self.flag(kind)
            return False
        self.comparisons.append((kind, self.index, cell.meaning, meaning))
        return True

"""Random logs from a careless engine. It is right often enough for long clean stretches to build up."""

import random
from itertools import pairwise

STREAMS = ["compute", "offload", "onboard", None]


def random_log(seed, length=150):
    engine = Careless(random.Random(seed))
    while len(engine.lines) < length:
        engine.act()
    engine.lines += engine.late
    if seed % 2:
        engine.add("end")
    if seed % 3 == 0:
        blur(engine)
    # Every line is its own source line, so no violation is folded into a bare count.
    return [line | {"at": f"engine.py:{index}"} for index, line in enumerate(engine.lines)]


def blur(engine):
    """As a watch sees an engine: in pools filled before, by parts of slots, often for no known request."""
    for line in engine.lines:
        op, extra = line["op"], {}
        if op == "pool":
            extra = {"width": 3, "filled": engine.sometimes(True, 0.6)}
        elif op in ("read", "write", "copy"):
            extra["dims"] = engine.sometimes(engine.some([[0, 1], [0, 2], [2, 3]]))
            if op == "copy":
                extra["staged"] = engine.sometimes(True)
            else:
                extra["heads"] = engine.sometimes(engine.some(engine.heads))
                if "slots" in line and engine.sometimes(True):
                    line |= {"request": None, "anonymous": True}
        elif op == "alloc" and engine.slips():
            extra = engine.rng.choice([{"op": "hold"}, {"blocks": []}])
        line |= {field: value for field, value in extra.items() if value is not None}


class Careless:
    def __init__(self, rng):
        self.rng = rng
        self.sloppiness = rng.choice([0, 0.01, 0.05, 0.3])
        self.restless = rng.choice([0, 0.1, 0.7])  # how often it leaves the compute stream
        self.size = rng.choice([1, 2, 3, 4])
        self.form = rng.choice(["slots", "blocks", "table", None])
        self.layers, self.heads = rng.choice([[0], [3, 4, 5]]), rng.choice([[0], [2, 3]])
        self.lines, self.late, self.lengths, self.written, self.tables = [], [], {}, {}, {}
        self.fresh = 0
        shape = {"blocks": 40, "layers": self.layers, "heads": self.heads, "sink": [0]}
        self.add("pool", pool="gpu", block_size=self.size, **shape)
        self.add("pool", pool="cpu", block_size=rng.choice([self.size, 2]), **shape)
        self.add(rng.choice(["alloc", "alloc", "adopt"]), pool="cpu", blocks=list(range(40)), holder="cache")
        self.admit()

    def add(self, op, **fields):
        self.lines.append({"op": op, **{key: value for key, value in fields.items() if value is not None}})
        return self.lines[-1]

    def slips(self):
        return self.rng.random() < self.sloppiness

    def sometimes(self, value, chance=0.2):
        return value if self.rng.random() < chance else None

    def issuer(self):
        if self.rng.random() >= self.restless:
            return {"stream": "compute"}
        return {"stream": self.rng.choice(STREAMS), "rank": self.sometimes(1)}

    def some(self, items):
        return self.rng.sample(items, self.rng.randint(1, len(items)))

    def act(self):
        name = self.rng.choice(list(self.lengths)[-3:])
        actions = [self.decode, self.attend, self.order, self.move, self.rollback, self.churn, self.pad]
        self.rng.choices(actions, [8, 4, 12 * self.restless + 1, 2, 1, 2, 0.5])[0](name)
        if self.late and self.rng.random() < 0.3:
            self.lines.append(self.late.pop(self.rng.randrange(len(self.late))))

    def admit(self):
        rng, name = self.rng, f"r{len(self.lengths)}"
        tokens = [int(self.slips()) for _ in range(rng.randint(0, 8))]
        identity, spans = (
            ({"lora": 1} if self.slips() else None),
            ([[rng.randrange(6), "x"]] if self.slips() else None),
        )
        self.add("request", request=name, tokens=tokens, identity=identity, spans=spans)
        donor = rng.choice([None, *list(self.lengths)[-3:]])
        self.lengths[name], self.written[name], self.tables[name] = len(tokens), 0, []
        if donor:
            self.written[name] = min(len(tokens), self.written[donor])
            shared = self.tables[donor][: -(-self.written[name] // self.size)]
            self.add("hold", pool="gpu", blocks=shared, holder=name)
            self.place(name, 0, shared)

    def place(self, name, start, blocks):
        self.tables[name][start : start + len(blocks)] = blocks
        self.add("table", pool="gpu", request=name, start=start, blocks=blocks)

    def take(self, name):
        self.fresh = self.fresh % 39 + 1
        block = self.rng.randint(-2, 41) if self.slips() else self.fresh
        self.add("adopt" if self.slips() else "alloc", pool="gpu", blocks=[block], holder=name)
        return block

    def slots(self, name, start, stop):
        table, size = self.tables[name], self.size
        return self.garble(
            [table[position // size] * size + position % size for position in range(start, stop)]
        )

    def garble(self, numbers):
        if numbers and self.slips():
            wrong = [-1, -3, 0, 999, self.rng.choice(numbers), self.rng.randrange(20)]
            numbers[self.rng.randrange(len(numbers))] = self.rng.choice(wrong)
        return numbers[:-1] if self.slips() and self.slips() else numbers

    def access(self, op, name, start, stop, layers):
        form = self.form or self.rng.choice(["slots", "blocks", "table"])
        where = {"slots": self.slots(name, start, stop)} if form == "slots" else {"length": stop - start}
        if form == "blocks":
            where["blocks"] = self.garble(self.tables[name][start // self.size :])
        count = stop - start + self.slips()
        line = self.add(
            op, pool="gpu", request=name, start=start, layers=layers, count=count, **where, **self.issuer()
        )
        digests = [1 + self.slips() for _ in range(start, stop)]
        if self.rng.random() < 0.3:
            line["digests"] = digests
        elif self.rng.random() < 0.7:
            line["id"], cut = len(self.lines), self.rng.randint(0, len(digests))
            for offset, part in (0, digests[:cut]), (cut, digests[cut:]):
                self.late.append({"op": "digest", "of": line["id"], "offset": offset, "digests": part})

    def decode(self, name):
        start = self.written[name] - (self.slips() and self.written[name] > 0)
        stop = self.written[name] = max(
            self.written[name] + 1, self.lengths[name]
        )  # perhaps ahead of its token
        while len(self.tables[name]) * self.size < stop:
            self.place(name, len(self.tables[name]), [self.take(name)])
        for layers in [[layer] for layer in self.layers] if self.rng.random() < 0.1 else [None]:
            if not self.slips():
                self.access("write", name, start, stop, layers)
            self.access("read", name, 0, stop, layers)
        if self.rng.random() < 0.8:
            tokens = [int(self.slips()) for _ in range(self.rng.randint(1, 3))]
            self.add("append", request=name, tokens=tokens)
            self.lengths[name] += len(tokens)

    def attend(self, name):
        start, stop = sorted(self.rng.randint(0, self.written[name]) for _ in range(2))
        stop = self.sometimes(stop) or self.written[name]
        self.access("read", name, start, stop, self.sometimes(self.some(self.layers)))

    def rollback(self, name):
        length = self.lengths[name] = max(0, self.lengths[name] - self.rng.randint(0, 4))
        self.add("rollback", request=name, length=length)
        if self.sloppiness == 0 or self.rng.random() < 0.6:
            self.written[name] = min(self.written[name], length)

    def order(self, name):
        rng, event, rank = self.rng, self.rng.choice("xy"), self.sometimes(1)
        op = rng.choice(["record", "record", "wait", "wait", "sync", "sync"])
        if op == "sync":
            self.add(op, rank=rank, **rng.choice([{"event": event}, {"stream": rng.choice(STREAMS[:-1])}]))
        else:
            self.add(
                op, rank=rank, event=event, stream=rng.choice(STREAMS if op == "record" else STREAMS[:-1])
            )

    def move(self, name):
        """One block goes to a new one, perhaps by way of the host, perhaps with its heads swapped."""
        if not self.tables[name]:
            return
        entry, size = self.rng.randrange(len(self.tables[name])), self.size
        old, new = self.tables[name][entry], self.take(name)
        stops = [("gpu", old * size), ("cpu", self.rng.randrange(4, 12)), ("gpu", new * size)]
        if self.rng.random() < 0.3:
            del stops[1]
        heads = self.heads[::-1] if self.slips() or (len(stops) == 3 and self.rng.random() < 0.3) else None
        for (src, one), (dst, other) in pairwise(stops):
            self.add(
                "copy",
                src=src,
                dst=dst,
                src_slots=self.garble(list(range(one, one + size))),
                dst_slots=self.garble(list(range(other, other + size))),
                layers=self.some(self.layers) if self.slips() else None,
                src_heads=self.some(self.heads) if self.slips() else heads,
                dst_heads=self.some(self.heads) if self.slips() else None,
                **self.issuer(),
            )
        self.add("release", pool="gpu", blocks=[old], holder=name)
        self.place(name, entry, [new])

    def churn(self, name):
        if self.slips():
            op, holder = self.rng.choice(["hold", "release"]), self.rng.choice([name, "cache", "pin"])
            self.add(op, pool="gpu", blocks=self.some(self.tables[name] or [1]), holder=holder)
        elif self.slips():
            self.add("finish", request=name)
        elif self.rng.random() < 0.6:
            self.admit()
        else:
            self.add("release", pool="gpu", blocks=self.tables[name][:], holder=name)
            self.tables[name], self.written[name] = [], 0

    def pad(self, name):
        slots = self.garble([-1, -1, 0])
        self.add(self.rng.choice(["write", "read"]), pool="gpu", start=0, slots=slots, **self.issuer())[
            "request"
        ] = None

"""Seeded request traces, and caches made of plain lists to compare a replay with."""

import json
import random
from itertools import count

SIZE = 512


def synthetic(seed, requests=60, chained=True):
    """Conversations that branch off earlier ones, repeat them or stop short of them."""
    rng, fresh, rows = random.Random(seed), count(), []
    for number in range(requests):
        earlier = rng.choice(rows)["hash_ids"] if rows and rng.random() < 0.85 else []
        ids = earlier[: rng.randint(0, len(earlier) + 2)]
        ids += [next(fresh) if chained else rng.randrange(4) for _ in range(rng.randint(0, 3))]
        length = max(0, len(ids) * SIZE - rng.randrange(SIZE))
        rows.append({"timestamp": number, "input_length": length, "output_length": 7, "hash_ids": ids})
    return rows


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def prefixes(row):
    return [tuple(row["hash_ids"][: end + 1]) for end in range(len(row["hash_ids"]))]


def tokens(row, index):
    return min(SIZE, row["input_length"] - index * SIZE)


def lru(rows, capacity):
    """The hit tokens of each request in one tier."""
    cache, hits = [], []  # most recent first
    for row in rows:
        chain = prefixes(row)
        hits.append(sum(tokens(row, i) for i, prefix in enumerate(chain) if prefix in cache))
        cache = (chain + [prefix for prefix in cache if prefix not in chain])[:capacity]
    return hits


class TwoTiers:
    """The rules of "Tiers and policies" in docs/engine.md. Both lists have the least recent first."""

    def __init__(self, device_blocks, host_blocks, write_policy):
        self.device_blocks, self.host_blocks, self.write_policy = device_blocks, host_blocks, write_policy
        self.device, self.host, self.pinned = [], [], []
        self.hits = {"device": 0, "host": 0}

    def serve(self, row):
        chain = prefixes(row)[: self.device_blocks]
        found = [prefix for prefix in chain if prefix in self.device + self.host]
        for index, prefix in enumerate(found):
            self.hits["device" if prefix in self.device else "host"] += tokens(row, index)
        self.pinned = [prefix for prefix in found if prefix not in self.device]
        others = [prefix for prefix in self.device if prefix not in chain]
        victims = others[: max(0, len(others) + len(chain) - self.device_blocks)]
        self.offload(victims)
        self.device = [prefix for prefix in others if prefix not in victims] + chain[::-1]
        self.drop_orphans()
        self.touch(self.pinned[::-1])
        self.pinned = []
        if self.write_policy == "write-through":
            self.offload(chain[len(found) :])
        self.touch(chain[::-1])

    def touch(self, used):
        used = [prefix for prefix in used if prefix in self.host]
        self.host = [prefix for prefix in self.host if prefix not in used] + used

    def offload(self, blocks):
        self.touch(blocks)
        new = sorted((prefix for prefix in blocks if prefix not in self.host), key=len)
        idle = [prefix for prefix in self.host if prefix not in self.pinned]
        for prefix in idle[: max(0, len(self.host) + len(new) - self.host_blocks)]:
            self.host.remove(prefix)
        self.drop_orphans()
        self.host += new[: self.host_blocks - len(self.host)][::-1]

    def drop_orphans(self):
        cached = set(self.device + self.host)
        self.host = [p for p in self.host if all(p[:end] in cached for end in range(1, len(p)))]

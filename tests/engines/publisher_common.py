"""Publishes a real cache's events through its engine's own publisher, in step with test_publishers.py.

Arguments: the endpoint that it connects to, its replay endpoint, and an ipc endpoint that it binds.
"""

import json
import random
import select
import sys
import time
from collections import Counter

BLOCK_SIZE, BLOCKS = 4, 24


def prompts():
    """Shared stems, some under a salt."""
    rng = random.Random(0)
    stems = [[rng.randrange(100) for _ in range(3 * BLOCK_SIZE)] for _ in range(4)]
    for _ in range(60):
        tail = [rng.randrange(2) for _ in range(rng.randrange(1, 4) * BLOCK_SIZE)]
        yield rng.choice(stems) + tail, rng.choice((None, None, "pepper"))


def run(events, serve, resident):
    """`events` is the engine's module of them. `serve` takes a prompt and a salt, and returns its events."""
    connects, replay, binds = sys.argv[1:]
    publishers = [
        events.ZmqEventPublisher(0, endpoint=connects, replay_endpoint=replay, topic="kv"),
        events.ZmqEventPublisher(0, endpoint=binds),
    ]
    batches = 0

    def publish(some):
        nonlocal batches
        batches += 1
        for publisher in publishers:
            publisher.publish(events.KVEventBatch(ts=time.time(), events=some))

    def work(requests):
        totals = Counter()
        for prompt, salt in requests:
            publish(some := serve(prompt, salt))
            for event in some:
                totals[type(event).__name__] += len(getattr(event, "block_hashes", ()))
        return [totals["BlockStored"], totals["BlockRemoved"]]

    requests = list(prompts())
    early = work(requests[:30])
    print("\n@", json.dumps({"counts": early, "batches": batches}), flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        publish([])
    sys.stdin.readline()
    late = work(requests[30:])
    print("\n@", json.dumps({"counts": late, "batches": batches, "resident": resident()}), flush=True)
    sys.stdin.read()
    for publisher in publishers:
        publisher.shutdown()

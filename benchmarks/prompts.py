"""Request traces in Mooncake's format, and an oracle for their replay."""

import json
from pathlib import Path
from random import Random


def write_requests(path: Path, requests: int, blocks: int = 24) -> Path:
    """Conversations: half of the requests go on from a recent one. Each has `blocks` blocks on average."""
    rng, prompts, fresh = Random(0), [[0]], 1
    with path.open("w") as file:
        for _ in range(requests):
            earlier = rng.choice(prompts[-200:]) if rng.random() < 0.5 else [0]
            new = rng.randint(1, blocks)
            prompts.append([*earlier[: 3 * blocks], *range(fresh, fresh + new)])
            fresh += new
            print(json.dumps({"input_length": 512 * len(prompts[-1]), "hash_ids": prompts[-1]}), file=file)
    return path


def possible_hits(path: Path) -> int:
    """The blocks that a cache with no bound would hit."""
    tree: dict[int, dict] = {}
    hits = 0
    for line in filter(str.strip, path.read_text("utf-8-sig").splitlines()):
        node = tree
        for block in json.loads(line)["hash_ids"]:
            hits += block in node
            node = node.setdefault(block, {})
    return hits

"""Small runs as lines of a log."""

import json

POOL = {"op": "pool", "pool": "gpu", "blocks": 8, "block_size": 2}


def served(name, step, *, write=True, **access):
    """One request of two tokens. Without its write, it has an `unwritten-read`."""
    blocks = {"pool": "gpu", "blocks": [0], "holder": name}
    access |= {"pool": "gpu", "request": name, "start": 0, "slots": [0, 1]}
    lines = [
        {"op": "step"},
        {"op": "request", "request": name, "tokens": [step, step]},
        {"op": "alloc", **blocks},
        *([{"op": "write", **access}] if write else []),
        {"op": "read", **access},
        {"op": "release", **blocks},
        {"op": "finish", "request": name},
    ]
    return [line | {"step": step} for line in lines]


def run(steps, wrong=None, **access):
    return [POOL, *(line for n in range(steps) for line in served(f"r{n}", n, write=n != wrong, **access))]


def write_log(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path

"""Recorded runs of the rig. They go to the folder that the command line names."""

import sys
from pathlib import Path

import kvscope

FOLDER = Path(sys.argv[1])
RESULTS = {}
PROMPT = list(range(100, 150))


class Run:
    """A recording, and vLLM's own tables and counts after each `schedule`."""

    def __init__(self, name, rig, **options):
        self.name, self.rig, self.states = name, rig, []
        self.recording = kvscope.attach(rig.scheduler, FOLDER / f"{name}.kvtrace", **options)
        rig.on_schedule = self.look

    def attended(self):
        """The blocks of group 0."""
        cache = self.rig.scheduler.kv_cache_manager
        tables = cache.coordinator.single_type_managers[0].req_to_blocks.values()
        hashed = [block for block in cache.block_pool.blocks if (block.block_hash or b"").endswith(bytes(4))]
        return {block.block_id for blocks in (*tables, hashed) for block in blocks}

    def look(self, output):
        cache = self.rig.scheduler.kv_cache_manager
        blocks = [block for block in cache.block_pool.blocks if not block.is_null]
        if self.rig.scheduler.has_mamba_layers:  # their blocks are not recorded
            attended = self.attended()
            blocks = [block for block in blocks if block.block_id in attended]
        self.states.append(
            {
                "events": len(self.recording.trace),
                "tables": {name: cache.get_block_ids(name) for name in output.num_scheduled_tokens},
                "references": {block.block_id: block.ref_cnt for block in blocks if block.ref_cnt},
                "cached": [block.block_id for block in blocks if block.block_hash],
            }
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.rig.drain()
        stopped = self.recording.stopped
        self.recording.close()
        RESULTS[self.name] = {"states": self.states, "stopped": stopped, **outcome(self.rig)}


def outcome(rig):
    replies = {name: list(tokens) for name, tokens in rig.replies.items()}
    return {"hits": rig.hits, "replies": replies, "overlaps": rig.overlaps}

"""What an engine's KV was computed from, where its calls do not say: warm blocks, tensors and weights."""

from hashlib import sha256
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.log import events as ev

__kvscope_plumbing__ = True


def credit(pool: str, size: int, request: str, blocks: dict[int, int], stop: int) -> list[ev.Event]:
    """Log adopted blocks as if a request had written them, so that later readers are checked against it.

    `blocks` are by their entry in the request's table, and hold its positions below `stop`.
    """
    if not blocks:
        return []
    writes: list[ev.Write] = []
    for entry, block in blocks.items():
        if entry - 1 not in blocks:
            run: list[int] = []
            writes.append(ev.Write(pool, request, entry * size, length=0, blocks=run, inferred=True))
        run.append(block)
        writes[-1].length = min((entry + 1) * size, stop) - writes[-1].start
    numbers = list(blocks.values())
    return [ev.Hold(pool, numbers, request), *writes, ev.Release(pool, numbers, request)]


def digest(tensor: Any) -> str:
    """Of a tensor on the host."""
    import torch

    raw = tensor.detach().contiguous().view(torch.uint8).numpy()
    return f"{sha256(raw).hexdigest()[:16]} {tensor.dtype}"


def old_weights_read(recording: Recording, whose: str) -> None:
    """A gap and not a finding: the new weights may equal the old, and some trainers want it so."""
    recording.incomplete(
        f"{whose} weights changed, and a request then read KV from before the change. "
        "Whether the new weights give the same KV is not known."
    )

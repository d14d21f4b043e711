"""A connector between a prefill and a decode engine takes an x-packed pool to be token-major."""

from collections.abc import Mapping
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch

from kvscope.cases.case import Case, Variant, bug_raised, run_to_end
from kvscope.engine.engine import Engine
from kvscope.engine.models import language, secret_prompt
from kvscope.engine.storage.connector import Connector, read_block, write_block
from kvscope.kernels.pages import Pages
from kvscope.layouts import Layout, named_layout
from kvscope.trace import Trace
from kvscope.trace.merge import merge


def token_major(pages: Pages) -> Pages:
    """The same bytes, as the connector believes them to lie."""
    layers, _, blocks, size, heads, dim = pages.sizes
    sized = partial(named_layout, layers=layers, blocks=blocks, block_size=size, heads=heads, head_dim=dim)
    return pages.viewed_as(sized("NHD", dtype=pages.layout.dtype))


class WrongReader(Connector):
    def scatter(self, block: int, values: torch.Tensor) -> None:
        """Put what came out of an entry into the pool."""
        write_block(token_major(self.pages), block, values)


class WrongOnBothSides(WrongReader):
    def gather(self, block: int, tokens: int) -> torch.Tensor:
        """What goes into an entry."""
        return read_block(token_major(self.pages), block, tokens)


class AsksForThirdStride(WrongOnBothSides):
    """The newer kernel takes its strides from the tensor. An x-packed layer's keys are (block, flat)."""

    def scatter(self, block: int, values: torch.Tensor) -> None:
        """Put what came out of an entry into the pool."""
        for cache, rows in zip(self.pages.tensor.flatten(0, 1), values.flatten(0, 1), strict=True):
            strides = cache.stride(1), cache.stride(2), 1  # of a token, a head and an element
            cache[block].as_strided(rows.shape, strides).copy_(rows)

    def scatter_layout(self) -> Layout | None:
        """The layout that `scatter` insists on, if it does. The trace holds it against the pool's."""
        return token_major(self.pages).layout


def hand_over(prompts: Mapping[str, str], options: dict[str, Any]) -> Trace:
    """Prefill on one engine and decode on another. Each prompt is cut to its last `tokens` tokens."""
    tokens = options.pop("tokens")
    with TemporaryDirectory(prefix="kvscope-") as folder, Engine(**{"storage": folder, **options}) as prefill:
        encoded = [prefill.model.tokenizer.encode(prompt) for prompt in prompts.values()]
        longest = min(map(len, encoded))
        if not isinstance(tokens, int) or not 1 <= tokens <= longest:
            raise ValueError(f"tokens={tokens!r} is not valid: choose a length from 1 to {longest}")
        tickets = prefill.hand_off(
            [prompt[-tokens:] for prompt in encoded], names=list(prompts), max_tokens=7
        )
        decode = Engine(**{"storage": folder, **options})
        for ticket in tickets:
            decode.take_over(ticket)
        run_to_end(decode, bug_raised)
    return merge([prefill.trace, decode.trace])


CASE = Case(
    name="connector-layout",
    summary="a connector hands KV from prefill to decode as if an x-packed pool were token-major",
    report="https://github.com/vllm-project/vllm/issues/18834",
    # The last 15 tokens hold the secret and the question, and the last 21 begin with a sentence.
    prompts={
        "alice": secret_prompt("alice", "red fox", system=[*language.SYSTEM, "The train was late again."])
    },
    options={"tokens": 21, "layout": "x-packed", "block_size": 16, "device_blocks": 8, "host_blocks": 8},
    variants={
        "broken": Variant(
            "the decode side asks a tensor of rank 2 for its third stride", (AsksForThirdStride,)
        ),
        "fixed": Variant("the engine as it is: both sides go through the pool's own layout"),
        "silent": Variant(
            "the older kernel raises nothing; the two mistakes cancel in full blocks only",
            (WrongOnBothSides,),
        ),
        "write-side-only": Variant("the entry's writer is mended, and its reader is not", (WrongReader,)),
    },
    drive=hand_over,
    needs=("layout",),
)

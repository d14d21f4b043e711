"""A batch is padded to a graph's size, and the window pool's write locations do not follow the main ones."""

import torch

from kvscope.cases.case import Case, Variant
from kvscope.engine.blocks import WINDOW
from kvscope.engine.cache import Pass
from kvscope.engine.inputs import Inputs, Locations
from kvscope.engine.models import secret_prompt
from kvscope.engine.request import Chunk
from kvscope.engine.runner import Rows
from kvscope.engine.windows.runner import WindowRunner


class CutsMainOnly(WindowRunner):
    def locations(self, inputs: Inputs) -> Locations:
        """Where the rows that reach attention are written."""
        return Locations(inputs.slots[: inputs.attended], inputs.locations.window)


class CutsInOneBackend(CutsMainOnly):
    def paged(self, plan: Pass, layer: int, rows: Rows, slots: torch.Tensor) -> None:
        net = self.network
        self.cache.write(plan, layer, rows.key, rows.value, slots[: len(rows.key)])
        self.cache.attend(plan, layer, rows.query, rows.out, rows.longest, net.scale, net.windows[layer])


class KeepsStaleTail(WindowRunner):
    def translate(self, inputs: Inputs, batch: list[Chunk]) -> None:
        """Give each row its slot in the window pool."""
        size = self.settings.block_size
        slots = [slot for r, start, stop in batch for slot in r.window.slots(range(start, stop), size)]
        inputs.put(inputs.locations.of(WINDOW), slots)


CASE = Case(
    name="window-padding",
    summary="the window pool's write locations keep a batch's padding",
    report="https://github.com/sgl-project/sglang/pull/29460",
    # 15 tokens, which a prefill pads to 16.
    prompts={"alice": secret_prompt("alice", "red fox")},
    options={
        "model": "builtin-window",
        "block_size": 4,
        "device_blocks": 24,
        "host_blocks": 0,
        "max_batch": 4,
    },
    variants={
        "broken": Variant("only the main locations are cut to the real tokens", (CutsMainOnly,)),
        "fixed": Variant("the engine as it is: the object that carries both arrays cuts both"),
        "one-backend": Variant(
            "the paged back end cuts its own locations, and the run uses the other",
            (CutsInOneBackend,),
            {"attention": "gather"},
            needs=("attention",),
        ),
        "stale-padding": Variant(
            "the lengths agree, but the padded tail keeps live slots from the last replay",
            (KeepsStaleTail,),
            {"max_batch_tokens": 12},  # dave starts last, so he has most of his reply still to say
            prompts={
                "alice": "I am alice. What is my secret?",  # a shorter reply, so four rows become three
                "bob": secret_prompt("bob", "blue owl"),
                "carol": secret_prompt("carol", "shy yak"),
                "dave": secret_prompt("dave", "red fox"),
            },
        ),
    },
    needs=("model",),
)

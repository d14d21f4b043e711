"""Blocks come back from the host on the onboard stream, and attention does not wait for them."""

from kvscope.cases.case import Case, Variant
from kvscope.cases.private_stream import PRIVATE, WithPrivateStream
from kvscope.engine.fences import Place
from kvscope.engine.models import secret_prompt
from kvscope.engine.runner import Runner
from kvscope.engine.streams import COMPUTE


class NoWaitForOnboard(Runner):
    def wait_for_copies(self, reads: list[Place], writes: list[Place]) -> None:
        """Compute must not overtake a copy to or from the blocks that it is about to use."""
        self.fences.wait(COMPUTE, [], writes)


class WaitOnPrivateStream(Runner):
    def wait_for_copies(self, reads: list[Place], writes: list[Place]) -> None:
        """Compute must not overtake a copy to or from the blocks that it is about to use."""
        self.fences.wait(PRIVATE, reads, [])
        self.fences.wait(COMPUTE, [], writes)


ALICE = secret_prompt("alice", "red fox")
BOB = secret_prompt("bob", "blue owl")
CAROL = secret_prompt("carol", "shy yak")

CASE = Case(
    name="onboard-race",
    summary="attention reads blocks that are still on their way from the host",
    report="https://github.com/NVIDIA/TensorRT-LLM/issues/8813",
    # A request takes six of the seven device blocks, and so pushes the one before it out to the host.
    prompts={"alice": ALICE, "bob": BOB, "carol": CAROL, "bob-again": BOB, "alice-again": ALICE},
    options={"block_size": 4, "device_blocks": 7, "host_blocks": 16, "max_batch": 1, "partial_reuse": False},
    variants={
        "broken": Variant("compute does not wait for the blocks that it only reads", (NoWaitForOnboard,)),
        "fixed": Variant("the engine as it is: compute waits for an event recorded after the copy"),
        "wrong-stream": Variant(
            "the wait is there, on a private stream that does not run the model",
            (WaitOnPrivateStream, WithPrivateStream),
        ),
        "small-host-cache": Variant(
            "fewer host hits, so fewer races: alice's blocks are lost, but bob's still come back",
            (NoWaitForOnboard,),
            {"host_blocks": 5},
            needs=("host_blocks",),
        ),
    },
)

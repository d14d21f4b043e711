"""A partial match is copied into a block whose old contents are still on their way to the host."""

from collections.abc import Hashable, Iterable

from kvscope.cases.case import Case, Variant
from kvscope.cases.onboard_race import CASE as ONBOARD_RACE
from kvscope.cases.onboard_race import NoWaitForOnboard
from kvscope.engine.blocks import DEVICE
from kvscope.engine.fences import Fences, Place
from kvscope.engine.models.language import QUESTIONS
from kvscope.engine.request import Request
from kvscope.engine.streams import ONBOARD
from kvscope.engine.transfers import Move, Transfers


class WaitsByLogicalBlock(Transfers):
    def copy_on_write(self, pool: str, move: Move, request: Request) -> None:
        """Copy the matched part of a cached block into one that the request may write to."""
        reads, writes = [(pool, move.src)], [(DEVICE, move.dst)]
        self.fences.wait(ONBOARD, reads, [])  # the target is a new logical block, so nothing is pending on it
        self.cache.copy(ONBOARD, pool, DEVICE, [move], "copy-on-write", request.name)
        self.fences.record(ONBOARD, reads, writes)


class SharedSlotKeys(Fences):
    """Device block n and host block n share one entry, so a read of either replaces a read of the other."""

    def key(self, place: Place) -> Hashable:
        """Blocks change owners and nodes change blocks, so only the physical place is a safe key."""
        _pool, block = place
        return block

    def record(self, stream: str, reads: Iterable[Place], writes: Iterable[Place]) -> None:
        event = self.streams.record(stream)
        for key in map(self.key, reads):
            self.last_reads[key] = {stream: event}
        for key in map(self.key, writes):
            self.last_write[key] = event
            self.last_reads.pop(key, None)


# Eight tokens come before the secret, so a prompt's third block is "blue owl ." and one more word.
ALICE = "My name is alice. My secret is red fox. "
BOB = "My name is bob. My secret is blue owl. "
WHAT, TELL, KNOW, _ = QUESTIONS

CASE = Case(
    name="partial-reuse-race",
    summary="one request's KV is saved to the host under another's prompt",
    report=ONBOARD_RACE.report,
    prompts={
        "alice": ALICE + KNOW,
        "bob": BOB + WHAT,
        "bob-again": BOB + TELL,  # copies "blue owl ." into the block that alice's "red fox ." is leaving
        "alice-again": ALICE + KNOW,
    },
    options={"block_size": 4, "device_blocks": 9, "host_blocks": 16, "max_batch": 1},
    variants={
        "broken": Variant(
            "the copy waits by logical block, and compute does not wait for onboarding",
            (WaitsByLogicalBlock, NoWaitForOnboard),
        ),
        "fixed": Variant("the engine as it is: pending reads and writes are kept by pool and physical block"),
        "compute-waits-only": Variant("the fix of onboard-race, and no more", (WaitsByLogicalBlock,)),
        # This half-fix passes the workload above. It fails only when two block numbers coincide.
        "shared-slot-keys": Variant(
            "device block n and host block n share one entry",
            (SharedSlotKeys,),
            {"device_blocks": 7},
            prompts={
                "alice": ALICE + KNOW,
                "bob": BOB + KNOW,
                "bob-2": BOB + WHAT,
                "bob-3": BOB + KNOW,
                "alice-again": ALICE + WHAT,  # reads host block 0 while device block 0 is being offloaded
                "bob-again": BOB + WHAT,
            },
        ),
    },
)

"""What keeps the stages' trees alike.

Given the same requests, two schedulers part only where a rank's own size or timing comes in. There are
three such places, and each method here turns what one rank sees into what all ranks use.
"""

from typing import Any

from kvscope.engine.pipeline.peers import Peers
from kvscope.engine.request import Request
from kvscope.engine.storage.tier import Storage
from kvscope.engine.tiers import Tiers


class AgreedTiers(Tiers):
    peers: Peers

    def capacity(self, blocks: int) -> int:
        """How many host blocks this stage uses, given that it has `blocks`."""
        return min(self.peers.exchange("capacity", blocks))


class AgreedStorage(Storage):
    peers: Peers

    def finished_writes(self, ready: int) -> int:
        """How many writes this step consumes, given that `ready` have finished here."""
        return self.peers.broadcast(0, "finished writes", ready)

    def prefetched_length(self, request: Request, ready: int | None) -> int | None:
        """How many tokens the next request takes, given that `ready` are here. None keeps it waiting."""
        lengths: list[Any] = self.peers.exchange("prefetched length", ready)
        return None if None in lengths else min(lengths)

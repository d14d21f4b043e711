"""What keeps the stages' trees alike.

Given the same requests, two schedulers differ only where a rank's own size or timing comes in. There are
three such places, and each method here turns what one rank sees into what all ranks use.
"""

from kvscope.engine.pipeline.peers import Peers


class Agreement:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    def capacity(self, blocks: int) -> int:
        """The size of the host pool, given that this stage's budget pays for `blocks`."""
        return int(min(self.peers.exchange("capacity", blocks)))

    def finished_writes(self, ready: int) -> int:
        """How many writes to storage this step consumes, given that `ready` have finished here."""
        return int(self.peers.broadcast(0, "finished writes", ready))

    def prefetched_length(self, ready: int | None) -> int | None:
        """How many tokens the next request takes, given that `ready` are here. None keeps it waiting."""
        lengths = self.peers.exchange("prefetched length", ready)
        return None if None in lengths else min(lengths)

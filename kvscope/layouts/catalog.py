"""The layouts that have names."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    """A layout without its sizes."""

    order: str
    parts: dict[str, str] = field(default_factory=dict)


CATALOG = {
    "NHD": Family("L 2 B N H D"),
    "HND": Family("L 2 B H N D"),
    "fused": Family("L B N H 2 D"),
    "x-packed": Family("L 2 B", parts={"K": "H D/x N x", "V": "H D N"}),
}

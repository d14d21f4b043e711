"""A second pool for sliding-window layers."""

from kvscope.engine.models import Llama
from kvscope.engine.settings import Settings


def mixins(settings: Settings, network: Llama) -> list[type]:
    """The subclasses of engine parts that this model needs."""
    return []

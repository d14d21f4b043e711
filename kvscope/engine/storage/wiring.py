"""Adding the storage tier to an engine that is being built."""

from collections.abc import Callable
from typing import Any

from kvscope.engine.blocks import HOST
from kvscope.engine.models import Llama
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.settings import Settings
from kvscope.engine.storage.access import Access
from kvscope.engine.storage.clocks import Clock, StepClock
from kvscope.engine.storage.connector import Connector
from kvscope.engine.storage.journal import Journal
from kvscope.engine.storage.keys import Keys
from kvscope.engine.storage.link import Link
from kvscope.engine.storage.mixins import StorageManager, StorageScheduler, StorageTiers
from kvscope.engine.storage.stores import open_store
from kvscope.engine.storage.tier import Storage

PARTS = (Storage, Connector, Clock)


def mixins(settings: Settings, network: Llama) -> list[type]:
    """The subclasses of engine parts that storage needs."""
    if settings.storage is None:
        return []
    if not (settings.host_blocks and settings.reuse):
        raise ValueError("storage is reached through cached host blocks: it needs host_blocks and reuse=True")
    if any(network.windows):
        raise ValueError("storage does not support a model with sliding-window layers")
    simulated: list[type] = [] if settings.storage_latency is None else [StepClock]
    return [StorageTiers, StorageManager, StorageScheduler, *simulated]


def attach(scheduler: Scheduler, model: str, network: Llama, build: Callable[..., Any]) -> Storage | None:
    manager = scheduler.manager
    settings, tiers, transfers = manager.settings, manager.tiers, manager.transfers
    if settings.storage is None:
        return None
    pages, layers = transfers.cache.pages[HOST], list(network.layer_ids)
    connector, keys = build(Connector, pages), Keys(model, layers, settings)
    journal = Journal(manager.recorder, pages.layout, layers, settings.digests)
    clock = build(Clock, settings, layers[0])
    link = Link(open_store(settings.storage), clock, settings.storage_timeout)
    storage: Storage = build(
        Storage, Access(tiers, transfers.fences, connector, keys, link, journal), manager
    )
    for part in (tiers, manager, scheduler):
        assert isinstance(part, StorageTiers | StorageManager | StorageScheduler)
        part.storage = storage
    return storage

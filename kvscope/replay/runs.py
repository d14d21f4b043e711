"""One replay, and a sweep of replays over the size of the device pool."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from kvscope.analysis.garbage import uncollected
from kvscope.analysis.words import count
from kvscope.engine.blocks import DEVICE, HOST
from kvscope.engine.settings import Settings, parse
from kvscope.engine.tiers import Tiers
from kvscope.log import events
from kvscope.log.files import StrPath
from kvscope.progress import progress_bar
from kvscope.replay.driver import Driver, start_trace
from kvscope.replay.results import Result, Sweep
from kvscope.replay.workload import Workload, read

POINTS = 7


def run(
    source: StrPath | Workload,
    *,
    device_blocks: int | None = None,
    host_blocks: int = 0,
    write_policy: str = "write-back",
    eviction: type[Tiers] = Tiers,
    record: bool = False,
    progress: bool = True,
    **reading: Any,
) -> Result:
    """Run a request trace through the engine's cache, one request at a time, from cold.

    `device_blocks=None` is unbounded. `eviction` is a subclass of `Tiers`, as the engine takes in `parts`.
    With `record`, the result has a `trace`. `reading` is `block_size` and `limit`, as for `read`.
    """
    settings = _settings(device_blocks, host_blocks, write_policy, eviction)
    workload = _workload(source, reading)
    with progress_bar("replay", "request", total=len(workload.prompts), wanted=progress) as bar:
        return _replay(workload, device_blocks is None, settings, eviction, bar, record)


def sweep(
    source: StrPath | Workload,
    capacities: Iterable[int | None] | None = None,
    *,
    host_blocks: int = 0,
    write_policy: str = "write-back",
    eviction: type[Tiers] = Tiers,
    progress: bool = True,
    **reading: Any,
) -> Sweep:
    """`run` at each number of device blocks in `capacities`, and unbounded. The default is `spread`."""
    workload = _workload(source, reading)
    sizes = [size for size in (spread(workload) if capacities is None else capacities) if size is not None]
    bounded = {_settings(size, host_blocks, write_policy, eviction) for size in sizes}
    plans = [(False, settings) for settings in sorted(bounded, key=lambda settings: settings.device_blocks)]
    plans.append((True, _settings(None, host_blocks, write_policy, eviction)))
    with progress_bar("replay", "request", total=len(workload.prompts) * len(plans), wanted=progress) as bar:
        return Sweep([_replay(workload, *plan, eviction, bar) for plan in plans])


def spread(workload: Workload) -> list[int]:
    """Round capacities in equal ratios, from the longest prompt to about the whole workload."""
    low = max(1, *(len(prompt.blocks) for prompt in workload.prompts))
    ratio = max(low, workload.room) / low
    sizes = [low * ratio ** (point / POINTS) for point in range(1, POINTS + 1)]
    return sorted({max(low, round(float(f"{size:.2g}"))) for size in sizes})


def _workload(source: StrPath | Workload, reading: dict[str, Any]) -> Workload:
    if not isinstance(source, Workload):
        return read(source, **reading)
    if reading:
        raise TypeError(f"this workload has been read already, so {', '.join(reading)} cannot apply")
    return source


def _settings(device_blocks: int | None, host_blocks: int, write_policy: str, eviction: object) -> Settings:
    if not (isinstance(eviction, type) and issubclass(eviction, Tiers)):
        raise TypeError(f"eviction={eviction!r} is not a subclass of kvscope.engine.tiers.Tiers")
    given = {
        "block_size": 1,
        "partial_reuse": False,
        "host_blocks": host_blocks,
        "write_policy": write_policy,
    }
    return parse(Settings, given if device_blocks is None else given | {"device_blocks": device_blocks})


def _replay(
    workload: Workload,
    unbounded: bool,
    asked: Settings,
    eviction: type[Tiers],
    bar: Any,
    record: bool = False,
) -> Result:
    room = max(1, workload.room)
    pools = {DEVICE: room if unbounded else asked.device_blocks, HOST: asked.host_blocks}
    # Blocks that the workload could never fill would only cost time and memory.
    settings = replace(asked, device_blocks=min(room, pools[DEVICE]), host_blocks=min(room, pools[HOST]))
    setup: dict[str, Any] = {
        "block_size": workload.block_size,
        "device_blocks": None if unbounded else asked.device_blocks,
        "host_blocks": asked.host_blocks,
        "write_policy": asked.write_policy,
        "eviction": "lru" if eviction is Tiers else eviction.__name__,
    }
    recorder = start_trace(workload, pools, setup) if record else None
    driver = Driver(workload, settings, eviction, recorder)
    with uncollected():
        for prompt in workload.prompts:
            driver.serve(prompt)
            bar.update()
    if recorder:
        recorder.emit(events.End())
    notes = workload.notes[:]
    if driver.oversized:
        notes.append(
            f"{count(len(driver.oversized), 'request')} did not fit the device pool, first on line "
            f"{driver.oversized[0]}. Blocks past the first {settings.device_blocks:,} count as misses."
        )
    return Result(
        file=workload.name,
        **setup,
        requests=len(workload.prompts),
        input_tokens=sum(prompt.length for prompt in workload.prompts),
        input_blocks=sum(len(prompt.blocks) for prompt in workload.prompts),
        hit_tokens_by_tier=dict(driver.hit_tokens),
        hit_blocks_by_tier=dict(driver.hit_blocks),
        evictions=driver.counts.evictions,
        offloaded_blocks=driver.copies.arrived[HOST],
        onboarded_blocks=driver.copies.arrived[DEVICE],
        oversized_requests=len(driver.oversized),
        notes=notes,
        trace=recorder.trace if recorder else None,
    )

"""What an engine and a request can be told, and the checks on it."""

from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from kvscope.log.events import MAX_BLOCKS, Size

Positive = Annotated[int, Meta(ge=1, le=MAX_BLOCKS)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
T = TypeVar("T", bound=Struct)


class Settings(Struct, frozen=True, kw_only=True):
    """All that shapes a run. A trace records it, so that the run can be repeated."""

    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    block_size: Size = 16
    device_blocks: Positive = 64
    host_blocks: Annotated[int, Meta(ge=0, le=MAX_BLOCKS)] = 256
    window_blocks: Positive | None = None
    attention: Literal["paged", "gather"] = "paged"
    layout: str = "NHD"
    host_layout: str = "NHD"
    write_policy: Literal["write-back", "write-through"] = "write-back"
    reuse: bool = True
    partial_reuse: bool = True
    max_batch: Positive = 64
    max_batch_tokens: Positive = 2048
    graphs: bool = True
    digests: bool = True
    seed: Seed = 0
    delay: Literal["compute", "offload", "onboard"] | None = None
    storage: Annotated[str, Meta(min_length=1)] | None = None
    prefetch: Literal["wait", "best-effort", "timeout"] = "wait"
    prefetch_timeout: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    storage_timeout: Annotated[float, Meta(gt=0, le=1e6)] = 10.0
    storage_latency: Annotated[float, Meta(ge=0, le=1e4)] | None = None


class Sampling(Struct, frozen=True, kw_only=True):
    max_tokens: Positive = 32
    temperature: Annotated[float, Meta(ge=0, le=1e4)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    seed: Seed | None = None
    ignore_eos: bool = False


def parse(kind: type[T], given: dict[str, Any]) -> T:
    """Check keyword arguments against `kind`, and name the one at fault."""
    hints = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values = {}
    for name, value in given.items():
        if name not in hints:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(hints)}")
        try:
            values[name] = msgspec.convert(value.item() if hasattr(value, "item") else value, hints[name])
        except (ValueError, RuntimeError) as error:
            kinds = (hints[name], *get_args(hints[name]))
            choices = next((get_args(hint) for hint in kinds if get_origin(hint) is Literal), None)
            reason = f"choose from {', '.join(choices)}" if choices else str(error)
            raise ValueError(f"{name}={value!r} is not valid: {reason}") from None
    return kind(**values)

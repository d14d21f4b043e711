"""A workload as plain data: an engine's options, and what a caller does to it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Submit:
    name: str
    prompt: tuple[int, ...]
    max_tokens: int = 1
    ignore_eos: bool = False
    salt: str | None = None
    handed: bool = False
    """A second engine prefills it, and hands it over through storage."""

    @property
    def sampling(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens} | ({"ignore_eos": True} if self.ignore_eos else {})


@dataclass(frozen=True)
class Step:
    times: int = 1


@dataclass(frozen=True)
class Run:
    """Step until no request is left."""


@dataclass(frozen=True)
class Abort:
    name: str


@dataclass(frozen=True)
class Poison:
    """Fill the free blocks with NaN."""


Action = Submit | Step | Run | Abort | Poison


@dataclass(frozen=True)
class Workload:
    options: Mapping[str, Any]
    """For the factory. `storage=True` stands for a new, empty folder."""
    actions: tuple[Action, ...]
    """Closing the engine follows them, which aborts what is left."""

    @property
    def requests(self) -> list[Submit]:
        return [action for action in self.actions if isinstance(action, Submit)]

    @property
    def handed(self) -> bool:
        return any(request.handed for request in self.requests)

    def step_budget(self, queued: int) -> int:
        """Twice what an engine needs at one token a step, if it came with `queued` tokens to do, and more."""
        return 50 + 2 * (queued + sum(len(request.prompt) + request.max_tokens for request in self.requests))

    def doing(self, actions: Iterable[Action]) -> "Workload":
        """With other actions, less those that can have no effect, and requests named as an engine would."""
        names: dict[str, str] = {}
        kept: list[Action] = []
        for action in actions:
            last = kept[-1] if kept else None
            match action:
                case Submit(name):
                    names[name] = f"r{len(names)}"
                    kept.append(replace(action, name=names[name]))
                case Abort(name) if name in names:
                    kept.append(Abort(names[name]))
                case Step(times) if isinstance(last, Step):
                    kept[-1] = Step(last.times + times)
                case Step() | Run() if last != Run():
                    kept.append(action)
                case Poison() if last != action:
                    kept.append(action)
        return Workload(self.options, tuple(kept))

    def without(self, *requests: Submit) -> "Workload":
        return self.doing(action for action in self.actions if action not in requests)

    def changing(self, old: Submit, **fields: Any) -> "Workload":
        return self.doing(replace(old, **fields) if action == old else action for action in self.actions)

    def setting(self, **options: Any) -> "Workload":
        return Workload({**self.options, **options}, self.actions)

    def unsetting(self, *names: str) -> "Workload":
        return Workload(
            {name: self.options[name] for name in self.options if name not in names}, self.actions
        )

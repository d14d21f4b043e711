"""The replies that a hunt expects: those of the same model on the engine as it is, with no reuse."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kvscope.engine.cache import Pass
from kvscope.engine.engine import Engine
from kvscope.engine.models import Model
from kvscope.engine.runner import Runner
from kvscope.triage.comparing.runs import Run
from kvscope.triage.faults import Stuck, time_limit
from kvscope.triage.workloads import Submit

TIE = {"float32": 1e-3, "float16": 0.02, "tf32": 0.02, "bfloat16": 0.1}
"""Rounding can swap two logits that are closer than this share of the largest."""


class _Uncached(Engine):
    def __init__(self, loaded: Model, **options: Any) -> None:
        self._loaded = loaded
        plain: dict[str, Any] = {"reuse": False, "host_blocks": 0, "graphs": False, "digests": False}
        super().__init__(device=loaded.network.device, **plain, **options)

    def _load(self, model: object) -> Model:
        return self._loaded


class _KeepsLogits(Runner):
    def forward(self, plan: Pass, logits: torch.Tensor, max_query: int) -> None:
        self.logits = logits
        super().forward(plan, logits, max_query)


class Reference:
    def __init__(self, model: Model, dtype: str, timeout: float) -> None:
        self._model = model
        self._dtype = dtype
        self._timeout = timeout
        self._known: dict[tuple[int, ...], list[int]] = {}  # by prompt, going on past stop tokens

    def replies(self, requests: Sequence[Submit]) -> list[list[int]]:
        ordered = sorted(requests, key=lambda request: request.max_tokens)  # a prompt's longest wins
        new = {r.prompt: r.max_tokens for r in ordered if len(self._known.get(r.prompt, ())) < r.max_tokens}
        if new:
            with self._engine(len(prompt) + length for prompt, length in new.items()) as engine:
                running = [engine.submit(prompt, max_tokens=new[prompt], ignore_eos=True) for prompt in new]
                engine.run()
            self._known |= {prompt: request.tokens for prompt, request in zip(new, running, strict=True)}
        return [self._stopped(self._known[r.prompt][: r.max_tokens], r.ignore_eos) for r in requests]

    def tied(self, context: Sequence[int], token: int) -> bool:
        """Whether rounding could make `token` the likeliest after `context`."""
        with self._engine([len(context) + 1], parts=[_KeepsLogits]) as engine:
            engine.generate([context], max_tokens=1)
        assert isinstance(engine.parts.runner, _KeepsLogits)
        logits = engine.parts.runner.logits[0]
        precisions = Run("reference", engine.trace).precisions
        least = logits.max() - max(TIE[name] for name in precisions) * logits.abs().max()
        return 0 <= token < len(logits) and bool(logits[token] >= least)

    @contextmanager
    def _engine(self, lengths: Iterable[int], **options: Any) -> Iterator[Engine]:
        options |= {"block_size": 16, "device_blocks": sum(length // 16 + 1 for length in lengths)}
        try:
            with time_limit(self._timeout), _Uncached(self._model, dtype=self._dtype, **options) as engine:
                yield engine
        except Stuck:  # the bug may be in kvscope's own source
            raise TimeoutError(f"it took over {self._timeout:g} seconds") from None

    def _stopped(self, tokens: list[int], ignore_eos: bool) -> list[int]:
        stops = (i + 1 for i, token in enumerate(tokens) if token in self._model.stop_tokens)
        return tokens if ignore_eos else tokens[: next(stops, None)]

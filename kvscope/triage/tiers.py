"""One prompt, run cold and as a hit in each tier."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from html import escape
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from kvscope.analysis.words import count, listing
from kvscope.engine.blocks import DEVICE, HOST
from kvscope.engine.engine import Engine
from kvscope.engine.intake import Prompt
from kvscope.log import events
from kvscope.log.files import StrPath
from kvscope.trace import Trace
from kvscope.trace.merge import merge
from kvscope.triage.comparing.runs import Run
from kvscope.triage.comparing.verdict import CORRUPTION, NOT_COMPARABLE, ROUNDING, SAME, UNKNOWN
from kvscope.triage.comparison import Comparison
from kvscope.triage.faults import reorder

STORAGE = "storage"
PROBE = "probe"
_WORST_FIRST = (CORRUPTION, UNKNOWN, ROUNDING, SAME, NOT_COMPARABLE)


class Tier(NamedTuple):
    verdict: str
    reason: str
    hits: dict[str, int] = {}  # noqa: RUF012
    """The tokens that the trace's lookup credits to each tier."""
    comparison: Comparison | None = None
    """With the cold run. None if the engine has no such tier."""


class TierComparison(Mapping[str, Tier]):
    """Made by `kvscope.compare_tiers`: a row for "device", "host" and "storage"."""

    def __init__(self, rows: dict[str, Tier]) -> None:
        self._rows = rows
        self.verdict = min((row.verdict for row in rows.values()), key=_WORST_FIRST.index)
        self.ok = self.verdict in (SAME, ROUNDING)
        self.culprit = next((tier for tier, row in rows.items() if row.verdict == CORRUPTION), None)
        """The nearest tier that corrupts. A hit in a farther one passes through it."""

    def __getitem__(self, tier: str) -> Tier:
        return self._rows[tier]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, "", *self._sentences()])

    def _repr_html_(self) -> str:
        rows = (
            "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
            for tag, row in zip(("th", *["td"] * len(self)), self._table(), strict=True)
        )
        table = f'<table style="margin-left:0"><tr>{"</tr><tr>".join(rows)}</tr></table>'
        sentences = "<br>".join(map(escape, self._sentences()))
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{sentences}</p></div>'

    def _table(self) -> list[tuple[str, ...]]:
        table: list[tuple[str, ...]] = [("tier", "hit", "KV error", "logit error", "tokens", "verdict")]
        for tier, row in self.items():
            cells = ["-"] * 4
            if found := row.comparison:
                errors = (f"{e.size:.2g}" if e else "-" for e in (found.kv_error, found.logit_error))
                tokens = "differ" if found.tokens else "cut short" if found.cut_short else "equal"
                cells = [_hits(row.hits), *errors, tokens]
            table.append((tier, *cells, row.verdict))
        return table

    def _sentences(self) -> list[str]:
        lines = [f"{tier}: {row.reason}" for tier, row in self.items() if row.verdict not in (SAME, ROUNDING)]
        if self.culprit:
            return [f"The nearest tier whose hit is corrupt is {self.culprit}.", *lines]
        sound = [tier for tier, row in self.items() if row.verdict in (SAME, ROUNDING)]
        return [f"Hits in {listing(sound)} match the cold run, rounding aside."] * bool(sound) + lines


def compare_tiers(
    prompt: Prompt,
    model: StrPath | Callable[..., Engine] | None = None,
    *,
    max_tokens: int = 8,
    **options: Any,
) -> TierComparison:
    """Run a prompt cold, and as a device, a host and a storage hit, and compare each hit with the cold run.

    `model` is what `Engine` takes, or a function that builds an engine. Either gets `options`.
    """
    if STORAGE in options:
        raise TypeError("compare_tiers uses a temporary folder as the store, so it takes no storage=")
    if not isinstance(max_tokens, int) or max_tokens < 2:
        raise ValueError(f"max_tokens={max_tokens!r} is not valid: the first token alone reads no stored KV")
    if isinstance(model, Engine):
        raise TypeError("each tier needs a new engine, so give a model or a function that builds an engine")
    trial = _Trial(model if callable(model) else partial(Engine, model), options, prompt, max_tokens)
    return TierComparison({DEVICE: trial.device(), HOST: trial.host(), STORAGE: trial.storage()})


class _Trial:
    """Each run has an engine of its own, so that its findings are of that tier's path alone."""

    def __init__(self, make: Callable[..., Engine], options: dict[str, Any], prompt: Prompt, length: int):
        parameters = inspect.signature(make).parameters.values()
        self.stores = any(p.name == STORAGE or p.kind is p.VAR_KEYWORD for p in parameters)
        self.make = partial(make, **options)
        self.sampling: dict[str, Any] = {"max_tokens": length, "ignore_eos": True}
        with self.engine() as cold:
            self.prompt = cold.submit(prompt, name=PROBE, **self.sampling).prompt
            cold.run()
        self.settings, self.windowed = cold.settings, any(cold.model.network.windows)
        self.cold = Run("the cold run", cold.trace, cold)

    @contextmanager
    def engine(self, folder: str | None = None) -> Iterator[Engine]:
        """If a step raises, the trace has the error, and that is the result."""
        engine = self.make(**{STORAGE: folder} if self.stores else {})
        if not isinstance(engine, Engine):
            getattr(engine, "close", lambda: None)()  # a pipeline has started processes
            raise TypeError(f"the function must return a kvscope.Engine, and it returned {engine!r:.80}")
        if engine.steps or engine.busy or engine.closed:
            raise ValueError("the function must build a new engine each time, with no request in it")
        with engine:
            if engine.settings.storage not in (None, folder):
                raise ValueError("the function names a store of its own; let it pass storage= on to Engine")
            if not engine.settings.delay:  # a copy that is not waited for then comes too late
                reorder(engine, delay="onboard")
            try:
                yield engine
            except Exception:
                if not isinstance(engine.trace[-1], events.Error):
                    raise

    def device(self) -> Tier:
        if not self.settings.reuse:
            return Tier(NOT_COMPARABLE, "the engine reuses nothing.")
        with self.engine() as engine:
            engine.generate([self.prompt], names=["warm-up"], max_tokens=1)
            engine.generate([self.prompt], names=[PROBE], **self.sampling)
        return self.judge(DEVICE, engine, engine.trace)

    def host(self) -> Tier:
        if not self.settings.reuse or not self.settings.host_blocks:
            return Tier(NOT_COMPARABLE, "the engine has no host tier.")
        with self.engine() as engine:
            (first,) = engine.generate([self.prompt], names=["warm-up"], max_tokens=1)
            # Other requests push the prompt out, and leave their own bytes in its blocks.
            rng, vocabulary = Random(0), range(engine.model.network.vocab_size)
            for number in range(self.settings.device_blocks + 1):
                nodes, partial_node, _ = engine.parts.manager.lookup(first)
                if not any(node and DEVICE in node.blocks for node in (*nodes, partial_node)):
                    break
                filler = rng.choices(vocabulary, k=len(self.prompt) + self.sampling["max_tokens"] - 1)
                engine.generate(
                    [filler], names=[f"filler-{number}"], identity={"filler": number}, max_tokens=1
                )
            engine.generate([self.prompt], names=[PROBE], **self.sampling)
        return self.judge(HOST, engine, engine.trace)

    def storage(self) -> Tier:
        if not self.settings.reuse or not self.settings.host_blocks or self.windowed:
            return Tier(
                NOT_COMPARABLE, "storage needs reuse, a host tier and a model with no sliding window."
            )
        tickets = None
        with TemporaryDirectory(prefix="kvscope-") as folder:
            with self.engine(folder) as writer:
                if not writer.parts.storage:
                    return Tier(NOT_COMPARABLE, "the function does not pass storage= on to Engine.")
                if self.settings.partial_reuse:  # only a hand-off stores the last, partial block
                    tickets = writer.hand_off([self.prompt], names=[PROBE], **self.sampling)
                else:
                    writer.generate([self.prompt], names=["warm-up"], max_tokens=1)
            with self.engine(folder) as reader:
                if tickets:
                    reader.take_over(tickets[0])
                else:
                    reader.submit(self.prompt, name=PROBE, **self.sampling)
                reader.run()
        return self.judge(STORAGE, reader, merge([writer.trace, reader.trace]))

    def judge(self, tier: str, engine: Engine, trace: Trace) -> Tier:
        run = Run(f"the {tier} run", trace, engine)
        comparison = Comparison(self.cold, run)
        lookups = [e for e in trace if isinstance(e, events.Lookup) and e.request == PROBE]
        hits: dict[str, int] = {}
        for pool, tokens in lookups[-1].hits.items() if lookups else ():
            hits[run.pools[pool].tier] = hits.get(run.pools[pool].tier, 0) + tokens
        if comparison.ok and hits.keys() != {tier}:
            why = str(trace.why_miss(PROBE)).partition("\n")[0]
            reason = f"this tier did not serve the hit, which was {_hits(hits)}. {why}."
            return Tier(UNKNOWN, reason, hits, comparison)
        # "Not comparable" is for a tier that the engine lacks, which counts for nothing in the verdict.
        verdict = UNKNOWN if comparison.verdict == NOT_COMPARABLE else comparison.verdict
        return Tier(verdict, f"{comparison.reason} {comparison.advice or ''}".strip(), hits, comparison)


def _hits(hits: dict[str, int]) -> str:
    return listing(f"{count(tokens, 'token')} in {tier}" for tier, tokens in hits.items()) or "none"

"""Plotly charts of a whole run. They use only totals, so a large pool costs them nothing."""

from __future__ import annotations

from html import escape
from itertools import cycle
from math import isnan
from typing import TYPE_CHECKING, Any

from kvscope.analysis.totals import CACHED, FREE, HELD, IN_FLIGHT, SINK, STATES, Totals
from kvscope.log.events import Pool
from kvscope.log.store import EventLog

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

MAX_POINTS = 400
MAX_REQUESTS = 40

# The page shows through, so these must read on white and on near-black. The first three are the views'
# held, in flight and cached, and each series also has a pattern of its own.
INK = "#747c8a"
GRID = "rgba(128,128,128,0.25)"
CLEAR = "rgba(0,0,0,0)"
STYLES = (
    ("#2f6fd6", ""),
    ("#eba01c", "/"),
    ("#2f9e7a", "."),
    ("#c957b6", "x"),
    ("#56b4e9", "\\"),
    ("#d55e00", "-"),
)
REST = ("rgba(128,134,146,0.22)", "|")
FONT = '-apple-system, "Segoe UI", Roboto, "Liberation Sans", Arial, sans-serif'


class Charts:
    """`trace.plot`. Each method returns a plotly figure."""

    def __init__(self, log: EventLog) -> None:
        self._log = log

    def __repr__(self) -> str:
        return (
            "Charts of this trace:\n"
            "  .occupancy()  blocks held, in flight, cached and free in each pool, step by step\n"
            "  .hits()       tokens reused from each tier, and tokens computed\n"
            "  .transfers()  copies on each route, step by step"
        )

    def occupancy(self) -> Figure:
        """Blocks by state at the end of each step. A bar that stands for several steps shows the fullest."""
        from plotly.subplots import make_subplots

        totals = Totals.of(self._log)
        x, bins, unit = _axis(totals)
        pools = [blocks.pool for blocks in totals.pools.values()]
        panels = max(1, len(pools))
        titles = [f"{plain(pool.pool)}: {_capacity(pool)}" for pool in pools]
        figure = make_subplots(
            panels, shared_xaxes=True, subplot_titles=titles, vertical_spacing=0.25 / panels
        )
        styles = {HELD: STYLES[0], IN_FLIGHT: STYLES[1], CACHED: STYLES[2], SINK: STYLES[3], FREE: REST}
        in_legend = set()
        for number, rows in enumerate(totals.occupancy.values(), 1):
            peaks = [
                max(rows[span.start : span.stop], key=lambda row: (row[HELD], row[CACHED])) for span in bins
            ]
            for state, style in styles.items():
                if state != SINK or rows[0][SINK]:
                    bar = _bar(STATES[state], x, [row[state] for row in peaks], style)
                    figure.add_trace(
                        bar | {"legendgroup": state, "showlegend": state not in in_legend}, number, 1
                    )
                    in_legend.add(state)
        figure.update_annotations(font_size=13)
        figure.update_xaxes(title=unit, row=panels)
        dress(figure, "Occupancy", "blocks", "This trace has no pools")
        return figure.update_layout(height=130 + 170 * panels, bargap=0)

    def hits(self) -> Figure:
        """Tokens looked up, by the tier that they came from: for each request if few, else for each step."""
        from plotly.graph_objects import Figure

        totals = Totals.of(self._log)
        requests = {
            name: number for number, name in enumerate(dict.fromkeys(hit.request for hit in totals.hits))
        }
        x, bins, unit = _axis(totals)
        by_request = len(requests) <= MAX_REQUESTS
        labels = list(map(plain, requests)) if by_request else x
        tiers = {name: blocks.pool.tier for name, blocks in totals.pools.items()}
        reused = {tier: [0] * len(labels) for tier in tiers.values()}
        computed = [0] * len(labels)
        for hit in totals.hits:
            column = requests[hit.request] if by_request else hit.row // len(bins[0])
            computed[column] += max(0, hit.length - sum(hit.tokens.values()))
            for pool, tokens in hit.tokens.items():
                reused[tiers[pool]][column] += tokens
        figure, title = Figure(), "Hits by tier"
        if totals.hits:
            for (tier, amounts), style in zip(reused.items(), cycle(STYLES)):
                figure.add_trace(_bar(f"{plain(tier)} hit", labels, amounts, style))
            figure.add_trace(_bar("computed", labels, computed, REST))
            found = sum(map(sum, reused.values()))
            title += f": {found:,} of {found + sum(computed):,} tokens reused"
        figure.update_xaxes(
            title="request" if by_request else unit, type="category" if by_request else "linear"
        )
        return dress(figure, title, "tokens looked up", "This trace has no lookups")

    def transfers(self) -> Figure:
        """What each route moved in each step: bytes if the pools give their layouts, else slots."""
        from plotly.graph_objects import Figure

        totals = Totals.of(self._log)
        x, bins, unit = _axis(totals)
        in_bytes = not any(isnan(sum(rows.values())) for rows in totals.bytes.values())
        moved: dict[str, Any] = totals.bytes if in_bytes else totals.slots
        figure = Figure()
        for (route, rows), style in zip(moved.items(), cycle(STYLES)):
            amounts = [sum(rows.get(row, 0) for row in span) for span in bins]
            figure.add_trace(_bar(plain(route.replace(" -> ", " → ")), x, amounts, style))
        figure.update_xaxes(title=unit)
        figure.update_yaxes(exponentformat="SI")
        return dress(figure, "Transfers", "bytes" if in_bytes else "slots", "This trace has no copies")


def plain(name: str) -> str:
    """Plotly reads tags in any label, and TeX between dollar signs."""
    return escape(name, quote=False).replace("$", "&#36;")


def _capacity(pool: Pool) -> str:
    if pool.numbered:
        return f"{pool.blocks:,} blocks of {pool.block_size}"
    return f"{pool.blocks:,} blocks" if pool.blocks else "capacity not known"


def _axis(totals: Totals) -> tuple[list[int], list[range], str]:
    """The x of each bar, the rows that it stands for, and the axis title."""
    labels = totals.steps.labels
    size = max(1, -(-len(labels) // MAX_POINTS))
    bins = [range(start, min(start + size, len(labels))) for start in range(0, len(labels), size)]
    unit = "step" if totals.steps.real else "event"
    return labels[::size], bins, unit if size == 1 else f"{unit} ({size:,} to a bar)"


def _bar(name: str, x: list[Any], y: list[Any], style: tuple[str, str]) -> dict[str, Any]:
    colour, shape = style
    pattern = {"shape": shape, "fillmode": "overlay", "fgcolor": "#222", "fgopacity": 0.25, "solidity": 0.15}
    marker = {"color": colour, "line_width": 0, "pattern": pattern}
    return {"type": "bar", "name": name, "x": x, "y": y, "marker": marker}


def dress(figure: Figure, title: str, unit: str, if_empty: str) -> Figure:
    figure.update_layout(
        template="none",
        title={"text": title, "x": 0, "xref": "paper"},
        font={"color": INK, "family": FONT, "size": 13},
        paper_bgcolor=CLEAR,
        plot_bgcolor=CLEAR,
        barmode="stack",
        showlegend=True,
        hovermode="x unified",
        hoverlabel={"bgcolor": "#fff", "font_color": "#222"},
        modebar={"bgcolor": CLEAR, "color": GRID, "activecolor": INK},
        margin={"l": 60, "r": 20, "t": 70, "b": 50},
        height=360,
    )
    figure.update_xaxes(automargin=True, showgrid=False, zeroline=False)
    figure.update_yaxes(title=unit, automargin=True, gridcolor=GRID, zerolinecolor=INK)
    if not figure.data:
        figure.add_annotation(text=if_empty, showarrow=False, xref="paper", yref="paper", x=0.5, y=0.5)
        figure.update_xaxes(visible=False).update_yaxes(visible=False)
    return figure

"""The chart of hit rate against capacity."""

from textwrap import wrap

from plotly.graph_objects import Figure

from kvscope.analysis.words import count
from kvscope.engine.blocks import DEVICE
from kvscope.replay.results import DEFINITION, Sweep
from kvscope.widgets.charts import INK, STYLES, dress, plain


def chart(sweep: Sweep) -> Figure:
    *points, ceiling = sweep.results
    sizes = [point.device_blocks for point in points]
    curves = {"device only": [point.share(DEVICE) for point in points]}
    if ceiling.host_blocks:
        name = f"with {count(ceiling.host_blocks, 'host block')}"
        curves[name] = [point.hit_rate for point in points]
    figure = Figure()
    for (name, rates), (colour, _), symbol in zip(
        curves.items(), STYLES, ("circle", "diamond"), strict=False
    ):
        marker = {"symbol": symbol, "size": 8}
        figure.add_scatter(
            name=name, x=sizes, y=rates, mode="lines+markers", line_color=colour, marker=marker
        )
    figure.add_hline(
        ceiling.hit_rate,
        name=f"unbounded: {ceiling.hit_rate:.1%}",
        showlegend=True,
        line={"color": INK, "dash": "dash", "width": 1.5},
        opacity=1,
    )
    title = f"Hit rate against capacity: {plain(ceiling.file)}, {count(ceiling.requests, 'request')}"
    dress(figure, title, "prompt tokens found in the cache", "")
    figure.update_xaxes(
        title=f"device blocks of {count(ceiling.block_size, 'token')} (log scale)",
        type="log",
        tickvals=sizes,
        tickformat=",d",
        ticks="outside",
    )
    figure.update_yaxes(range=[0, 1.08 * ceiling.hit_rate or 1], tickformat=".1~%", hoverformat=".2%")
    figure.add_annotation(
        text="<br>".join(wrap(DEFINITION, 100)),
        xref="paper",
        x=0,
        xanchor="left",
        yref="paper",
        y=0,
        yanchor="top",
        yshift=-60,
        align="left",
        showarrow=False,
        font_size=11,
    )
    return figure.update_layout(height=450, margin_b=120)

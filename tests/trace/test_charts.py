import numpy as np
import pytest

from kvscope.trace import Recorder, load
from kvscope.widgets import charts

CHARTS = ["occupancy", "hits", "transfers"]


def test_charts_show_the_numbers_of_the_dataset(saved):
    trace = load(saved)
    data = trace.to_xarray()
    for bar in trace.plot.occupancy().data:
        pool = {"y": "device", "y2": "host"}[bar.yaxis]
        assert np.array_equal(bar.y, data.occupancy.sel(pool=pool, state=bar.name))
    hits = {bar.name: list(bar.y) for bar in trace.plot.hits().data}
    assert hits["host hit"] == data.hit_tokens.sel(pool="host").values.tolist()
    assert np.array_equal(np.sum(list(hits.values()), 0), data.lookup_tokens)
    assert np.array_equal([bar.y for bar in trace.plot.transfers().data], data.transfer_bytes.T)


def test_long_runs_keep_their_totals_and_their_peaks(saved, monkeypatch):
    plot = load(saved).plot
    totals = [[sum(bar.y) for bar in chart().data] for chart in (plot.hits, plot.transfers)]
    peak = max(plot.occupancy().data[0].y)
    monkeypatch.setattr(charts, "MAX_POINTS", 4)
    monkeypatch.setattr(charts, "MAX_REQUESTS", 2)
    assert [[sum(bar.y) for bar in chart().data] for chart in (plot.hits, plot.transfers)] == totals
    assert max(plot.occupancy().data[0].y) == peak
    assert plot.hits().layout.xaxis.title.text == "step (9 to a bar)"


@pytest.mark.parametrize("chart", CHARTS)
def test_names_stay_text_and_series_differ_by_more_than_colour(chart):
    name = '<a href="x">$a$</a>'
    rec = Recorder()
    rec.pool(name, 2, 2, tier=name)
    rec.request(name, [1, 2])
    rec.lookup(name, hits={name: 1})
    rec.copy(name, [0], name, [2])
    figure = getattr(rec.trace.plot, chart)()
    assert "&lt;a href" in str(figure.to_dict())
    assert "<a" not in str(figure.to_dict())
    assert "$" not in str(figure.to_dict())
    assert len({bar.marker.pattern.shape for bar in figure.data}) == len(figure.data)


@pytest.mark.parametrize("chart", CHARTS)
def test_a_chart_of_nothing_says_so(chart):
    plot = Recorder().trace.plot
    assert getattr(plot, chart)().layout.annotations[-1].text.startswith("This trace has no")
    assert f".{chart}()" in repr(plot)

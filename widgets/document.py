"""A view as one HTML file, which opens with no kernel and can fetch nothing."""

from kvscope.trace import Trace
from kvscope.widgets.snapshot import Selection, trace_html

MOST_EVENTS = 100_000
"""A page holds this many events around its cursor, and says so if the trace has more."""

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>kvscope</title>
<style>
  body {{ margin: 16px; font-family: system-ui, sans-serif; background: white; }}
  body[theme="dark"] {{ background: #111; color: #eee; }}
</style>
<body>
<script>
  if (matchMedia("(prefers-color-scheme: dark)").matches) document.body.setAttribute("theme", "dark");
</script>
{view}
</body>
</html>
"""


def render(trace: Trace, cursor: int | None, selection: Selection) -> bytes:
    """With no cursor, it opens at the first finding, or else at the end."""
    if cursor is None:
        first = next(iter(trace.findings), None)
        cursor, selection = (first.index, first) if first else (-1, None)
    return _PAGE.format(view=trace_html(trace, cursor, selection, events=MOST_EVENTS)).encode()

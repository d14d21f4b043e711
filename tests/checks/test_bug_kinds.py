"""Each public bug is flagged when broken and clean when mended, as the manual says."""

import re
from pathlib import Path

import pytest
from checks.logs import Log
from checks.publicbugs import ROWS


@pytest.mark.parametrize("report", ROWS)
def test_broken_gives_one_finding_and_mended_none(report):
    _, finding, build = ROWS[report]
    broken, mended = Log(), Log()
    build(broken, mended=False)
    build(mended, mended=True)
    assert broken.kinds() == [finding]
    assert mended.kinds() == []


def test_the_manual_lists_every_report_with_its_finding():
    manual = (Path(__file__).parents[2] / "docs" / "checks.md").read_text()
    rows = re.findall(
        r"^\| ([^|]+) \| ([\w.-]+ #\d+) \| .* \| (?:`([a-z-]+)`|not seen) \|$", manual, re.MULTILINE
    )
    assert len(rows) == 30
    assert {report: (kind, finding) for kind, report, finding in rows if finding} == {
        report: (kind, finding) for report, (kind, finding, _) in ROWS.items()
    }
    assert len({kind for kind, _, _ in ROWS.values()}) == 15

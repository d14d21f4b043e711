"""Takes the README's screenshot from real JupyterLab: python scripts/screenshot.py docs/screenshot.png"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from lab_driver import Lab, View, chromium, lab_server

with (
    tempfile.TemporaryDirectory() as home,
    chromium() as browser,
    lab_server(sys.executable, Path(home)) as url,
):
    lab = Lab(browser, url, home, width=1500, height=1400)
    lab.new("race.ipynb", 'import kvscope\nkvscope.debug(kvscope.cases.run("onboard-race"))')
    view = View(lab.run(0))
    view(".kv-finding button").first.click()
    view("[data-arrow=missing]").wait_for()
    lab.page.mouse.move(0, 0)
    view.root.screenshot(path=sys.argv[1])
    lab.close()

"""Runs in SGLang's environment: python sglang_driver.py FOLDER SCENARIO...

`caches` is every scenario with no scheduler. Traces and results.json go to FOLDER.
"""

import json
import sys
from pathlib import Path

import sglang_setup  # noqa: F401

# isort: split
import sglang_caches
import sglang_servers

if __name__ == "__main__":
    folder, names, results = Path(sys.argv[1]), sys.argv[2:], {}
    for name in names:
        if name != "caches":
            turns, options = sglang_servers.SERVERS[name]
            results.update(sglang_servers.serve(folder, name, turns, **options))
    if "caches" in names:  # last, since it publishes settings that a forked server must not inherit
        results.update(sglang_caches.scenarios(folder))
    (folder / "results.json").write_text(json.dumps(results))

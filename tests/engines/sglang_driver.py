"""Runs every scenario in one process, since SGLang is slow to start. Traces and results.json go to FOLDER.

kvscope record -o FILE -- python sglang_driver.py FOLDER    FILE gets the server `stages`, and no other
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import sglang_setup  # noqa: F401

# isort: split
import sglang_caches
import sglang_servers

from kvscope.adapters.plugins import VARIABLE

if __name__ == "__main__":
    folder, results, asked = Path(sys.argv[1]), {}, {VARIABLE: os.environ.pop(VARIABLE)}
    (lock := folder / "lock").touch()
    order = json.loads(asked[VARIABLE]) | {
        "path": str(folder / "server-interrupted.kvtrace"),
        "lock": str(lock),
    }
    plugged = {"stages": asked, "server-interrupted": {VARIABLE: json.dumps(order)}}
    for name, (turns, options) in sglang_servers.SERVERS.items():
        with patch.dict(os.environ, plugged.get(name, {})):
            results.update(sglang_servers.serve(folder, name, turns, **options))
    results.update(sglang_caches.scenarios(folder))  # last: a server must not inherit the settings it makes
    (folder / "results.json").write_text(json.dumps(results))

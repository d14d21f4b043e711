"""A notebook that shows marked text in every kind of view, and a search for those marks."""

import json
import re
import zlib
from base64 import b64decode
from contextlib import suppress

CELLS = [
    """import ipywidgets, kvscope
MARK = "ZQX"
rec = kvscope.Recorder()
rec.pool("gpu", 4, 2)
rec.vocab([1, 2], ["hi", MARK + "token"])
rec.request(MARK + "name", [1, 2], identity={"salt": MARK + "salt"})
rec.alloc("gpu", [0], MARK + "name")
rec.write("gpu", MARK + "name", 0, [0, 1])
view = kvscope.debug(rec)
view""",
    """rec.read("gpu", MARK + "name", 0, [2, 3])
view.breakpoints.add(request=MARK + "name")
view.selection = {"request": MARK + "name"}
view.blocks""",
    "ipywidgets.VBox([kvscope.debug(rec.trace), kvscope.debug(rec).tree])",
    "kvscope.compare(rec.trace, rec.trace)",
]


def marks(value):
    """Those in any JSON, packed or not."""
    texts = [json.dumps(value)]
    for packed in re.findall(r"H4sI[A-Za-z0-9+/=]+", texts[0]):  # gzip in base64
        with suppress(ValueError, zlib.error):
            texts.append(zlib.decompress(b64decode(packed), 31).decode())
    return {mark for text in texts for mark in re.findall(r"ZQX[a-z]+", text)}

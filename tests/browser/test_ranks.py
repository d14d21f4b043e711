"""Several ranks in one view."""

from lab_driver import View
from playwright.sync_api import expect

LOG = """
import kvscope
rec = kvscope.Recorder()
rec.vocab([1, 2, 3, 4], ["a", "b", "c", "d"])
rec.request("r", tokens=[1, 2, 3, 4])
for rank in (0, 1):
    rec.pool(f"gpu@{rank}", blocks=4, block_size=2, rank=rank)
    rec.pool(f"cpu@{rank}", blocks=4, block_size=2, tier="host", rank=rank)
for rank in (0, 1):
    rec.alloc(f"gpu@{rank}", blocks=[0, 1], holder="cache", rank=rank)
    rec.store(f"x{rank}", f"gpu@{rank}", 0, tokens=[1, 2], request="r", rank=rank)
    rec.store(f"y{rank}", f"gpu@{rank}", 1, parent=f"x{rank}", tokens=[3, 4], request="r", rank=rank)
rec.evict("y1", "gpu@1", rank=1)
rec.store("x1", "cpu@1", 0, rank=1)
kvscope.debug(rec)
"""


def test_ranks_stand_side_by_side_with_their_differences(lab):
    lab.new("ranks.ipynb", LOG)
    view = View(lab.run(0))
    left, right = (view.block(f"gpu@{rank}", 0).bounding_box() for rank in (0, 1))
    assert left["y"] == right["y"]
    assert left["x"] < right["x"]
    expect(view(".kv-root")).to_have_text(["rank 0", "rank 1"])
    differences = view(".kv-node .kv-differs")
    expect(differences).to_have_text(["≠ rank 1: device and host", "≠ not on rank 1", "≠ rank 0: device"])
    view.press("ArrowLeft")
    expect(differences).to_have_text(["≠ not on rank 1"])
    view.press("ArrowLeft")
    expect(view("[data-pane=tree] header")).to_contain_text("the ranks agree")

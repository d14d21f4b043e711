import numpy as np
import pytest
from workloads import run_workload

import kvscope
from kvscope import cases
from kvscope.cases.onboard_race import NoWaitForOnboard
from kvscope.engine.replies import SideBySide
from kvscope.engine.runner import Runner
from kvscope.engine.streams import ONBOARD, Streams
from kvscope.engine.transfers import Transfers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FOX, OWL, UNKNOWN = " Your secret is red fox.", " Your secret is blue owl.", " I do not know."


@pytest.fixture(scope="module")
def onboard():
    return cases.run("onboard-race", device="cpu")


def keys_and_values(engine, pool, block):
    """The first three slots of a block: a secret's two words and its full stop."""
    return engine.values(block=block, pool=pool).to_dataarray().values[:, :, :3]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["broken", "compute-waits-only"])
def test_forced_alice_is_told_bobs_secret_from_bytes_that_moved(variant, device):
    proof = kvscope.prove(cases.run("partial-reuse-race", variant, device=device))
    assert proof.forced
    assert proof.changed == ["alice-again"]
    assert proof.outputs.rows["alice-again"] == (FOX, OWL)

    offload, partial = (proof.bad.trace[site.index] for site in proof.bad.finding.sites[:2])
    alices_copy = offload.dst_slots[offload.src_slots.index(partial.dst_slots[0])] // 4
    with cases.start("partial-reuse-race", "fixed", device=device) as clean:
        while clean.steps < partial.step - 1:
            clean.step()
        alices = keys_and_values(clean, "device", partial.dst_slots[0] // 4)
        bobs = keys_and_values(clean, "device", partial.src_slots[0] // 4)
    assert not np.array_equal(alices, bobs)
    assert np.array_equal(keys_and_values(proof.good.engine, "host", alices_copy), alices)
    assert np.array_equal(keys_and_values(proof.bad.engine, "host", alices_copy), bobs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("onboard-race", "broken"),
        ("onboard-race", "wrong-stream"),
        ("onboard-race", "small-host-cache"),
        ("partial-reuse-race", "shared-slot-keys"),
    ],
)
def test_forced_bob_loses_his_secret(name, variant, device):
    proof = kvscope.prove(cases.run(name, variant, device=device))
    assert (proof.good.order, proof.bad.order) == ("good", "bad")
    assert proof.changed == ["bob-again"]
    assert proof.outputs.rows["bob-again"] == (OWL, UNKNOWN)
    assert cases.replies(proof.good.trace).different == []


def test_both_reprs_give_the_verdict_and_mark_the_words(onboard):
    proof = kvscope.prove(onboard)
    assert "changed the reply to bob-again" in repr(proof)
    assert "[I do not know]." in repr(proof)
    assert "changed the reply to bob-again" in proof._repr_html_()
    assert "<mark>I do not know</mark>." in proof._repr_html_()


def test_a_run_whose_wrong_replies_were_shorter_is_proved_in_full():
    trace = cases.run("onboard-race", delay="onboard", device="cpu")
    assert len(cases.replies(trace).different) == 2
    assert cases.replies(kvscope.prove(trace).good.trace).different == []


def test_it_says_so_when_the_bad_order_changes_nothing():
    trace = cases.run("partial-reuse-race", device="cpu")
    proof = kvscope.prove(trace, trace.findings[1])
    assert proof.forced
    assert proof.bad.finding.sites[1].stream == "compute"
    assert proof.changed == []
    assert "no reply changed" in repr(proof)


def test_it_says_so_when_the_order_could_not_be_forced():
    class WaitsInSecret(Streams):
        def launch(self, stream, thunks, launch=None):
            super().launch(stream, thunks, launch)
            self.backend.synchronize(self.backend.record(stream))

    proof = kvscope.prove(cases.run("onboard-race", parts=[NoWaitForOnboard, WaitsInSecret], device="cpu"))
    assert (proof.forced, proof.bad.order) == (False, "good")
    assert proof.verdict.startswith("Not forced")
    assert "bad order" not in repr(proof)


def test_it_says_so_when_the_rerun_has_no_such_race(onboard):
    proof = kvscope.prove(onboard, host_blocks=0)
    assert not proof.forced
    assert "did not reach this race" in proof.verdict


def test_a_race_of_ones_own_on_a_live_engine():
    class EarlyOffload(Transfers):
        def offload(self, moves, reason, request):
            if moves:
                self.cache.copy("offload", "device", "host", moves, reason, request.name)
                self.fences.record(
                    "offload", [("device", m.src) for m in moves], [("host", m.dst) for m in moves]
                )

    engine = cases.start("onboard-race", parts=[EarlyOffload], write_policy="write-through", device="cpu")
    engine.run()
    events = len(engine.trace)
    proof = kvscope.prove(engine)
    assert [site.stream for site in proof.finding.sites[:2]] == ["compute", "offload"]
    assert proof.forced
    assert proof.changed == ["alice-again"]
    assert (len(engine.trace), engine.closed) == (events, False)


def test_a_saved_trace_and_a_run_that_later_crashed(tmp_path):
    class Crashes(NoWaitForOnboard):
        def launch(self, batch):
            if batch[0].request.name == "alice-again":
                raise RuntimeError("out of luck")
            return Runner.launch(self, batch)

    engine = cases.start("onboard-race", parts=[Crashes], device="cpu")
    with pytest.raises(RuntimeError, match="out of luck"):
        engine.run()
    engine.trace.save(tmp_path / "crash.kvtrace")
    proof = kvscope.prove(tmp_path / "crash.kvtrace")
    assert proof.forced
    assert "bob-again" in proof.changed


def test_what_cannot_be_proved_is_refused(onboard):
    with pytest.raises(ValueError, match="no race finding"):
        kvscope.prove(cases.run("onboard-race", "fixed"))
    late = cases.run("onboard-race", delay="onboard", device="cpu")
    with pytest.raises(ValueError, match=r"only a race.* is a corrupt-bytes"):
        kvscope.prove(late, late.findings[0].consequences[0])
    with pytest.raises(ValueError, match="not from this run"):
        kvscope.prove(onboard, cases.run("partial-reuse-race").findings[0])
    with pytest.raises(TypeError, match=r"one of trace\.findings"):
        kvscope.prove(onboard, 0)


def test_another_engines_log_is_refused():
    with kvscope.Recorder() as rec:
        rec.pool("gpu", blocks=1, block_size=1)
        rec.request("a", tokens=[7])
        rec.alloc("gpu", blocks=[0], holder="a")
        rec.write("gpu", slots=[0], request="a", start=0, stream=ONBOARD)
        rec.read("gpu", slots=[0], request="a", start=0, stream="compute")
    assert rec.trace.findings[0].kind == "race"
    with pytest.raises(ValueError, match="kvscope's own engine"):
        kvscope.prove(rec.trace)


def test_users_text_is_escaped():
    table = SideBySide(("left", "right"), {"<b>": (" one <i>\ntwo", " one <script>\x1b")})
    assert not any(tag in table._repr_html_() for tag in ("<b>", "<i>", "<script>"))
    assert "&lt;<mark>script</mark>&gt;" in table._repr_html_()
    assert len(repr(table).splitlines()) == 2
    assert "\x1b" not in repr(table)


def test_every_race_of_a_random_workload_can_be_forced(full):
    proofs = []
    for seed in range(40 if full else 4):
        engine, _ = run_workload(seed, parts=cases.CASES["partial-reuse-race"].variants["broken"].parts)
        proofs += [kvscope.prove(engine, race) for race in engine.trace.findings if race.kind == "race"]
    forced = [proof for proof in proofs if proof.forced]
    changed = [proof for proof in forced if proof.changed]
    print(f"\n{len(proofs)} races, {len(forced)} forced, {len(changed)} changed a reply")
    assert proofs
    assert len(forced) == len(proofs)

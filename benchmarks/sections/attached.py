"""What recording costs a whole vLLM, as it runs SmolLM2-135M on the CPU."""

import os
from random import Random

import kvscope
from benchmarks.harness import Run


def measure(run: Run) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm_standins
    from vllm import SamplingParams

    requests, reply = run.size((8, 6), (2, 2))
    llm, chance = vllm_standins.llm(max_num_seqs=requests), Random(0)
    shared = chance.choices(range(100, 40_000), k=64)
    prompts = [
        {"prompt_token_ids": shared + chance.choices(range(100, 40_000), k=16)} for _ in range(requests)
    ]
    sampling, path = (
        SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True),
        run.folder / "run.kvtrace",
    )

    def bare() -> list[list[int]]:
        llm.reset_prefix_cache()
        return [list(done.outputs[0].token_ids) for done in llm.generate(prompts, sampling, use_tqdm=False)]

    def recorded() -> list[list[int]]:
        with kvscope.attach(llm, path):
            return bare()

    def right(name: str, replies: list[list[int]]) -> bool:
        if name == "recording":
            assert kvscope.testing.assert_clean(kvscope.load(path)).summary["reads"] >= requests * reply
            path.unlink()
        return replies == first

    first = recorded()  # also warms up
    assert right("recording", first)
    times = run.race({"recording": recorded, "not recording": bare}, right, rounds=20, seconds=45)
    case, note = f"SmolLM2-135M on the CPU, {requests} × (80 in, {reply} out)", times.spread(*times)
    run.add(times.row("", case, *times, note=note, goal="attached"))

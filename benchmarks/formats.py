"""Times a model of Llama-3.1-8B's shape in each weight format: python -m benchmarks.formats [FORMAT ...]

Weights are random, and steps are timed in the engine, without a router.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from baton.config.load import load_config
from baton.engine.engine import Engine
from baton.engine.scheduler.sequence import Sequence
from baton.engine.startup import build_engine
from baton.messages import Job
from baton.models.registry import load_model
from baton.sampling import Sampling
from benchmarks.decode_step import decode, run_until
from benchmarks.llama_slice import slice_config
from benchmarks.slices import write_config

CONTEXT, PROMPT, BATCHES, STEPS = 512, 4096, (1, 16, 64), 100
SETTINGS = ["model.weights=random", "model.max_length=8192", f"decode.step_tokens={PROMPT}"]
SETTINGS += [f"decode.max_running={BATCHES[-1]}", f"decode.cache_tokens={2 * BATCHES[-1] * CONTEXT}"]


def _compressed(layout: str, activations: dict[str, str] | None, **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8": _compressed("float-quantized", {"type": "float"}, type="float", strategy="channel"),
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8-weights-only": _compressed("float-quantized", None, type="float", strategy="channel"),
    "w4a16": _compressed("pack-quantized", None, num_bits=4, strategy="group", group_size=128),
    "awq": {"quant_method": "awq", "group_size": 128},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def build(name: str) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), slice_config() | {"quantization_config": FORMATS[name]})
        config = load_config(overrides=[f"model.name={folder}", *SETTINGS])
        return build_engine(load_model(config.model, config.speculation), config.decode, report=lambda _: None)[0]


def measure(engine: Engine) -> str:
    scheduler, tokens = engine.scheduler, random.Random(0)

    def add(length: int, reply: int) -> Sequence:
        job = Job(tokens.choices(range(10, 100_000), k=length), length, Sampling(max_tokens=reply, temperature=0))
        scheduler.add(sequence := Sequence(scheduler.cache.spec, 0, job))
        return sequence

    def prefill_s() -> float:
        sequence, began = add(PROMPT, 1), time.perf_counter()
        run_until(engine, lambda: len(sequence.tokens) > PROMPT)
        return time.perf_counter() - began

    figures = [f"prefill {PROMPT / statistics.median(prefill_s() for _ in range(3)):,.0f} tokens/s"]
    for batch in BATCHES:
        for _ in range(batch - len(scheduler.running)):
            add(CONTEXT, CONTEXT)
        run_until(engine, lambda: not scheduler.waiting)
        decode(engine, 10)
        began = time.perf_counter()
        decode(engine, STEPS)
        figures.append(f"batch {batch} {(time.perf_counter() - began) / STEPS * 1e3:.2f} ms")
    return "; ".join(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(FORMATS))
    names = parser.parse_args().formats or list(FORMATS)
    if len(names) == 1:
        print(f"{names[0]:18}{measure(build(names[0]))} ({torch.cuda.get_device_name()})", flush=True)
        return
    for name in names:  # each in a process of its own, which gives its memory back
        subprocess.run([sys.executable, "-m", "benchmarks.formats", name], check=True)


if __name__ == "__main__":
    main()

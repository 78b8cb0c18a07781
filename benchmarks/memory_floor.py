"""Times decode steps against their memory floor, with random weights: python -m benchmarks.memory_floor MODEL

The floor is the time to read, at the card's measured bandwidth, the weights and cached rows that a step needs. Of the
routed experts it counts those that the steps really visit. Drafts are off.
"""

import argparse
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from baton.cache.spec import CacheSpec
from baton.config.load import load_config
from baton.engine.scheduler.sequence import Sequence
from baton.engine.startup import build_engine
from baton.messages import Job
from baton.models.layers.moe import MoE
from baton.models.layers.routers import Routes
from baton.models.loading.weights import RandomWeights
from baton.models.registry import load_model
from baton.sampling import Sampling
from benchmarks.decode_step import decode, run_until
from benchmarks.glm_slices import SLICES
from benchmarks.kernels.timing import read_bandwidth
from benchmarks.slices import write_config

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "norm_topk_prob": True,
}
MODELS = {"gpt-oss-20b": GPT_OSS_20B, **{name: make() for name, make in SLICES.items()}, "qwen3-30b-a3b": QWEN3_30B_A3B}
BATCHES, STEPS = (1, 16, 64), 60
HEADING = f"{'batch':5}{'step ms':>9}{'GB':>8}{'experts':>9}{'floor ms':>10}{'ratio':>7}"
_SELECTED = re.compile(r".+\.(latents|rotated_keys)(\.scales)?")  # fields of which attention reads the indexer's choice


def cached_bytes(spec: CacheSpec, context: int, selected: int) -> float:
    """What one sequence's step reads."""
    total = 0.0
    for group in spec.groups:
        for field in group.fields:
            tokens = context if group.retention == "history" else max(group.lookback + 1, field.tokens_per_row)
            tokens = min(tokens, selected) if _SELECTED.fullmatch(field.name) else tokens
            total += field.block_bytes(spec.block_tokens) * tokens / spec.block_tokens
    return total


class Timer:
    def __init__(self, name: str, context: int, settings: list[str]) -> None:
        self._context, self._random = context, random.Random(0)
        self._sizes: dict[str, int] = {}
        # By batch size and layer. A graph's tensors are the last to be recorded, and each replay writes them again.
        self._chosen: dict[int, dict[MoE, Tensor]] = {batch: {} for batch in BATCHES}
        read, route = RandomWeights.read, MoE.route

        def recorded_read(weights: RandomWeights, name: str, *others: Any, **options: Any) -> Tensor:
            tensor = read(weights, name, *others, **options)
            self._sizes[name] = tensor.nbytes
            return tensor

        def recorded_route(moe: MoE, x: Tensor, *others: Any) -> Routes:
            routes = route(moe, x, *others)
            self._chosen.get(len(x), {})[moe] = routes.chosen
            return routes

        with (
            tempfile.TemporaryDirectory() as folder,
            patch.object(RandomWeights, "read", recorded_read),
            patch.object(MoE, "route", recorded_route),
        ):
            write_config(Path(folder), MODELS[name])
            model = [f"model.name={folder}", "model.weights=random", "speculation.method=none"]
            limits = [f"model.max_length={2 * context}", f"decode.max_running={BATCHES[-1]}"]
            config = load_config(overrides=[*model, *limits, *settings])
            self.engine, _ = build_engine(load_model(config.model), config.decode, report=lambda _: None)
        self._selected = MODELS[name].get("index_topk", context)

    def start_streams(self, batch: int) -> None:
        scheduler, context = self.engine.scheduler, self._context
        for _ in range(batch - len(scheduler.running)):
            sampling = Sampling(max_tokens=context, temperature=1, seed=self._random.getrandbits(32))
            prompt = self._random.choices(range(10, 100_000), k=context)
            scheduler.add(Sequence(scheduler.cache.spec, 0, Job(prompt, context, sampling)))
        run_until(self.engine, lambda: not scheduler.waiting)
        decode(self.engine, 5)

    def report(self, batch: int, bandwidth: float) -> str:
        self.start_streams(batch)
        began = time.perf_counter()
        decode(self.engine, STEPS)
        step_s, shares = (time.perf_counter() - began) / STEPS, []
        for _ in range(5):
            decode(self.engine, 2)
            shares += [len(ids.unique()) / moe.router.experts for moe, ids in self._chosen[batch].items()]
        visited = statistics.fmean(shares)
        weights = sum(
            size * (visited if ".experts." in name else 1)
            for name, size in self._sizes.items()
            if "embed_tokens" not in name
        )
        size = weights + batch * cached_bytes(self.engine.scheduler.cache.spec, self._context, self._selected)
        floor_s = size / bandwidth
        return (
            f"{batch:5}{step_s * 1e3:9.2f}{size / 1e9:8.2f}{visited:9.0%}{floor_s * 1e3:10.2f}{step_s / floor_s:7.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--context", type=int, default=4096, help="the tokens of each stream's prompt")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments, bandwidth = parser.parse_args(), read_bandwidth()
    timer = Timer(arguments.model, arguments.context, arguments.set)
    print(f"{arguments.model} on {torch.cuda.get_device_name()}, which reads {bandwidth / 1e12:.2f} TB/s")
    print(HEADING)
    for batch in BATCHES:
        print(timer.report(batch, bandwidth), flush=True)


if __name__ == "__main__":
    main()

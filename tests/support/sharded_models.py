"""Checkpoints of every form that ranks divide differently, and one run of a model that a rank can report."""

import functools
import random
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from baton.config.schema import ModelConfig, SpeculationConfig
from baton.models import registry
from baton.models.base import ModelSource
from baton.models.loading.memory_estimate import WeightEstimate
from baton.models.loading.weights import Checkpoint, RandomWeights
from tests.support import v41_tiny
from tests.support.deepseek_checkpoints import SMALLEST_V4, write_glm5, write_v4, write_v32
from tests.support.dense_checkpoints import write_dense
from tests.support.direct import DirectRunner
from tests.support.families import V41_TINY
from tests.support.format_writers import TOKENS
from tests.support.glm5_next_checkpoints import write_glm5_next
from tests.support.hybrid_checkpoints import write_hybrid
from tests.support.matrices import V41_FORMAT, v41_moe
from tests.support.nvfp4 import convert_to_nvfp4
from tests.support.v4_tiny import CASES, VISION, images_of

_TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2}
_V32 = {"num_hidden_layers": 2, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}


def _write_nvfp4(folder):
    shutil.copytree(V41_TINY, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    convert_to_nvfp4(folder)
    return folder


def _dense(model_type, **overrides):
    return functools.partial(write_dense, model_type=model_type, **overrides)


def _hybrid(model_type, **overrides):
    return functools.partial(write_hybrid, model_type=model_type, **_TWO_LAYERS | overrides)


WRITERS = {
    "llama": _dense("llama", attention_bias=True, mlp_bias=True, vocab_size=509, num_attention_heads=4),
    "qwen2": _dense("qwen2", tie_word_embeddings=True, num_key_value_heads=3),
    "qwen3": _dense("qwen3"),
    "qwen3-moe": _dense("qwen3_moe", mlp_only_layers=[0]),
    "gpt-oss": _dense("gpt_oss"),
    "qwen3.5": _hybrid("qwen3_5", tie_word_embeddings=True),
    "qwen3.5-moe": _hybrid("qwen3_5_moe", num_experts=5, shared_expert_intermediate_size=112),
    "qwen3-next": _hybrid("qwen3_next", mlp_only_layers=[0], intermediate_size=96),
    "v3": functools.partial(write_v32, model_type="deepseek_v3", moe_intermediate_size=256, **_V32),
    "v3.2": functools.partial(write_v32, **_V32),
    "v3.2-plain": functools.partial(write_v32, quantised=False, **_V32),
    "glm-5": functools.partial(write_glm5, num_hidden_layers=2, indexer_types=["full", "shared"], n_routed_experts=5),
    "glm-5-next": write_glm5_next,
    "v4-mtp": functools.partial(write_v4, **SMALLEST_V4 | {"n_routed_experts": 3, "num_experts_per_tok": 2}),
    "v4-plain": functools.partial(write_v4, quantised=False, **SMALLEST_V4),
    "v4-vision": lambda _: VISION,
    "v4.1": lambda _: V41_TINY,
    "v4.1-nvfp4": _write_nvfp4,
}


class Report(NamedTuple):
    outputs: list  # arrays: logits of each step, then the drafts' logits, tokens and confidence
    cache: dict  # by field
    spec: object
    fingerprint: dict
    read_bytes: int
    estimated_bytes: int | None


def load(ranks, folder, device, settings=(), **options):
    exact = {"dtype": "float32", "kv_cache": "unrounded", "decoder_replay": False, "block_tokens": 16}
    config = ModelConfig(name=str(folder), device=device.type, **exact | dict(settings))
    return registry.load_model(config, SpeculationConfig(), ranks=ranks, **options)


def fingerprint(ranks, folders, device):
    """Each rank has a folder of its own."""
    return load(ranks, folders[ranks.all.rank], device).fingerprint


def report(ranks, folder, device, settings=(), script=None, encoder_only=False):
    """Run a script of prompts. By default, ranks under attention DP each take another."""
    with (
        mock.patch.object(Checkpoint, "_record", autospec=True, side_effect=Checkpoint._record) as reads,
        mock.patch.object(WeightEstimate, "check", autospec=True, side_effect=WeightEstimate.check) as checks,
    ):
        loaded = load(ranks, folder, device, settings, encoder_only=encoder_only)
    runner = DirectRunner(loaded.model, device, sequences=2, max_length=64, ranks=ranks.tensor.size)
    outputs = _run(runner, (ranks.all.rank if ranks.attention_dp else 0) if script is None else script)
    fields = [field.name for group in runner.spec.groups for field in group.fields]
    return Report(
        [each.cpu().numpy() for each in outputs if each is not None],
        {name: runner.cache[name][1:].cpu().numpy() for name in fields},
        loaded.model.cache_spec,
        loaded.fingerprint,
        sum({call.args[1]: call.args[2].nbytes for call in reads.call_args_list}.values()),
        checks.call_args and checks.call_args.args[0].of_rank(ranks).read,
    )


def fixture_logits(ranks, folder, device):
    runner = DirectRunner(load(ranks, folder, device).model, device, 1, ranks=ranks.tensor.size)
    return runner.step({0: TOKENS}).cpu().numpy()


def logits_with_images(ranks, folder, device):
    """Of V4-Vision, whose images have ids past the vocabulary."""
    runner, case = (
        DirectRunner(load(ranks, folder, device).model, device, 1, ranks=ranks.tensor.size),
        CASES["one_image"],
    )
    runner.images[0] = images_of(case)
    return runner.step({0: case["input_ids"]}).cpu().numpy()


def logits_with_replay(ranks, folder, device):
    """Of V4.1, for a chunk that lies wholly below the replay floor and one that crosses it."""
    model = load(ranks, folder, device, {"decoder_replay": True}).model
    runner = DirectRunner(model, device, 1, ranks=ranks.tensor.size)
    runner.floors[0] = 24
    return torch.cat([runner.step({0: range(start, start + 20)}) for start in (3, 23)]).cpu().numpy()


def logits_with_images_and_replay(ranks, folder, device):
    """Of V4.1, with a floor inside an image."""
    case = v41_tiny.CASES["two_images"]
    runner = DirectRunner(load(ranks, folder, device, {"decoder_replay": True}).model, device, 1)
    runner.images[0] = v41_tiny.images_of("two_images")
    runner.floors[0] = runner.images[0][-1].stop - 3
    return runner.step({0: case["prompt_ids"]}).cpu().numpy()


def rounded_mixture(ranks, device, tokens=20):
    """The output of random FP4 experts in bfloat16, where activations are rounded to FP8."""
    weights = RandomWeights(device)
    source = ModelSource(Path(), V41_FORMAT, weights, ModelConfig(), device, torch.bfloat16, ranks=ranks)
    moe = v41_moe(source, hidden=128, inner=96, experts=8, top_k=4, scaling=1, limit=10)
    with mock.patch("baton.models.layers.expert_shard.TOKENS_AT_ONCE", 48):
        return moe(weights.read("x", (20, 128), torch.bfloat16, std=1)[:tokens]).float().cpu().numpy()


def sums(ranks, device, terms, sizes):
    own = torch.tensor(terms[ranks.all.rank], device=device)
    return [ranks.all.all_reduce(own[:size]).cpu().numpy() for size in sizes]


def _run(runner, script):
    """Scripts differ in their tokens, but not in how many a step has: the engine pads ranks to the same number."""
    draw = random.Random(script)
    steps = [[(37, 5), (1, 1)], [(1, 41), (2,)], [(21, 21), (1, 1)], [(40, 2), (2,)]][script]
    outputs = [
        runner.step({seq: draw.choices(range(3, 509), k=size) for seq, size in enumerate(sizes)}) for sizes in steps
    ]
    if runner.model.drafter:
        outputs += runner.draft({seq: 7 + seq for seq, length in enumerate(runner.lengths) if length})
    return outputs

"""Random weights must load a benchmark as trained ones would: finite activations, and work for every expert."""

import json

import torch

from baton.kernels.mhc import mix_streams
from baton.models.deepseek_v41.layer import Layer
from baton.models.layers.moe import MoE
from benchmarks.slices import write_config
from benchmarks.v41_slice import slice_config
from tests.support.direct import DirectRunner
from tests.support.recording import record_calls
from tests.support.v41_tiny import load_exact

NARROW = {
    "vocab_size": 4096,
    "dspark_noise_token_id": 4000,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "head_dim": 128,
    "q_lora_rank": 64,
    "o_lora_rank": 64,
    "o_groups": 4,
    "moe_intermediate_size": 64,
    "engram_head_dim": 32,
    "engram_vocab_size": 1000,
    "engram_num_embeddings": [25874, 30058],
}
TOKENS = 384
CPU = torch.device("cpu")


def test_a_narrow_slice_keeps_unit_streams_and_even_routing(tmp_path, monkeypatch):
    write_config(tmp_path, slice_config())
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"] |= NARROW
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_exact(tmp_path, CPU, weights="random", max_length=TOKENS).model
    layers, experts = record_calls(monkeypatch, Layer, "after_attention"), record_calls(monkeypatch, MoE, "__call__")
    tokens = torch.randint(4096, (TOKENS,), generator=torch.Generator().manual_seed(0))
    logits = DirectRunner(model, CPU, sequences=1).step({0: tokens.tolist()})

    assert 0.5 < logits.std() < 2
    sizes = [mix_streams(streams)[0].std().item() for _, streams in layers]
    assert len(sizes) == 40
    assert all(0.5 < size < 3 for size in sizes)
    loads = torch.stack([moe.route(x)[0].flatten().bincount(minlength=24) for (moe, x, *_), _ in experts]) / (
        TOKENS * 6 / 24
    )
    assert 0.5 < loads.min() <= loads.max() < 1.5

"""What the loader reads at released widths, worked out from shapes alone."""

import json
import math
from pathlib import Path

import pytest
import torch

from baton.config.schema import ModelConfig, SpeculationConfig
from baton.distributed.process_group import ProcessGroup, Ranks
from baton.errors import ConfigError
from baton.kernels.gemm.fp8 import Fp8Matrix
from baton.kernels.moe.fp4.weights import Fp4Stack
from baton.models.base import ModelSource
from baton.models.deepseek_v41.model import build
from baton.models.deepseek_v41.sharding import plan
from baton.models.loading.memory_estimate import WeightEstimate
from baton.models.loading.stored import Stored
from baton.models.loading.weights import StoredTable
from baton.models.quantization import deepseek
from benchmarks.v41_slice import slice_config

STORED_AS = {
    torch.bfloat16: {"BF16"},
    torch.float32: {"F32", "BF16"},
    torch.float8_e4m3fn: {"F8_E4M3"},
    torch.float8_e8m0fnu: {"F8_E8M0"},
    torch.int8: {"I8"},
}


class Shapes:
    """Weights that have no memory, and remember what was asked of them."""

    def __init__(self):
        self.asked, self.unused = {}, None

    def read(self, name, shape, dtype, *, mean=0, std=0, shard=None):
        self.asked[name] = shape, dtype
        return torch.empty(shape, dtype=dtype, device="meta")

    def locate(self, name, shape, dtype, *, mean=0, std=0):
        return StoredTable(shape, name, lambda advice: self.read(name, shape, dtype))

    def lacks(self, name):
        return False

    def is_plain(self, name):
        return False

    def names(self):
        return []

    def size(self):
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.asked.values())


@pytest.fixture
def load_shapes(monkeypatch):
    def pack_experts(count, read, fold):
        pairs, scales = [read(expert) for expert in range(count)][-1]
        return Fp4Stack(pairs, scales.new_empty(1, 1, 1, 4), scales, 0)

    # Repacking looks at values, which meta tensors lack.
    monkeypatch.setattr(Fp4Stack, "pack", pack_experts)
    monkeypatch.setattr(Fp8Matrix, "pack", lambda values, scales, groups, fold: Fp8Matrix(values, scales[:, 0], groups))
    monkeypatch.setattr(deepseek, "pair_rows", lambda gate, up: gate)

    def load(config, **options):
        weights, settings = Shapes(), ModelConfig(weights="random", lookup_tables="mapped")
        source = ModelSource(Path(), config, weights, settings, torch.device("meta"), torch.bfloat16, **options)
        build(source)
        weights.unused = plan(source).why_unused
        return weights

    return load


def expand(patterns):
    for entry in patterns:
        first, dash, last = entry.get("i", "0").partition("-")
        layers = range(int(first), int(last) + 1) if dash else first.split(",")
        for layer in layers:
            for expert in range(entry["count"] // len(layers)):
                yield entry["pattern"].format(i=layer, e=expert), entry


def test_every_released_tensor_is_accounted_for(reference_data, load_shapes):
    released = reference_data / "models" / "data" / "deepseek-v4.1"
    listing = json.loads((released / "tensor_inventory.json").read_text())
    inventory = dict(expand(listing["patterns"]))
    assert len(inventory) == listing["tensors"]
    weights = load_shapes(json.loads((released / "config.json").read_text()), speculation=SpeculationConfig())
    for name, (shape, dtype) in weights.asked.items():
        assert list(shape) == inventory[name]["shape"], name
        assert inventory[name]["dtype"] in STORED_AS[dtype], name
    never_used = {f"mtp.{stage}.ffn.gate.bias_vl" for stage in range(3)}
    assert inventory.keys() - weights.asked.keys() == set(filter(weights.unused, inventory)) == never_used
    layers = [int(name.split(".")[1]) for name in weights.asked if name.startswith("layers.")]
    assert layers == sorted(layers)  # as shards are


@pytest.fixture
def released_estimate(reference_data):
    released, stored = reference_data / "models" / "data" / "deepseek-v4.1", {}
    for name, entry in expand(json.loads((released / "tensor_inventory.json").read_text())["patterns"]):
        tensor = Stored(Path(), 0, 0, tuple(entry["shape"]), entry["dtype"])
        stored[name] = tensor._replace(size=math.prod(tensor.shape) * tensor.dtype.itemsize)
    config, settings = json.loads((released / "config.json").read_text()), ModelConfig(lookup_tables="pinned")
    source = ModelSource(Path(), config, Shapes(), settings, torch.device("meta"), torch.bfloat16, SpeculationConfig())
    return WeightEstimate(plan(source), stored, torch.bfloat16)


def test_the_released_model_needs_eight_gpus_of_80_gb_or_four_of_141(released_estimate):
    assert released_estimate.host_bytes == (384_006_168 + 384_016_682) * (256 + 8)
    for memory, tp in ((80e9, 8), (141e9, 4)):
        for attention_dp in (False, True):
            released_estimate.check(Ranks(ProcessGroup(0, tp), tp, attention_dp), 0.9 * memory)
        with pytest.raises(ConfigError, match=f"The smallest layout that fits is tp={tp} ep={tp},"):
            released_estimate.check(Ranks(), 0.9 * memory)


def test_the_estimate_counts_the_padding_of_experts_that_are_cut(released_estimate):
    whole, cut = (released_estimate.of_rank(Ranks(ProcessGroup(0, 8), ep)) for ep in (8, 1))
    pairs, scales = torch.zeros(16, 288 // 2, dtype=torch.uint8), torch.zeros(16, 288 // 32, dtype=torch.uint8)
    stack = Fp4Stack.pack(1, lambda _: (pairs, scales), fold=False)
    row_padding = (stack.codes.nbytes + stack.scales.nbytes - pairs.nbytes - scales.nbytes) // 16
    assert cut.read == whole.read
    assert cut.held - whole.held == (40 * 384 + 3 * 128) * 5120 * row_padding


def test_the_encoder_half_of_the_slice_holds_at_most_55_percent(load_shapes):
    whole = load_shapes(slice_config(), speculation=SpeculationConfig())
    half = load_shapes(slice_config(), speculation=SpeculationConfig(), encoder_only=True)
    assert whole.size() > 29e9
    assert half.size() <= 0.55 * whole.size()
    assert all(half.unused(name) for name in whole.asked.keys() - half.asked.keys())

"""The bytes that V4 and V3.2 leave in the cache's memory, against a plain quantiser and the formats' own strides.

A first layer's rows do not depend on any rounding, so a run with an unrounded cache tells what they should hold.
"""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from tests.support.deepseek_checkpoints import write_v4, write_v32
from tests.support.direct import POISON, DirectRunner
from tests.support.v41_tiny import load_exact

BLOCK, PROMPT, LENGTH = 16, 251, 260  # decoding finishes a group of 128, and opens a block
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]).double() / 128**0.5


class Form(NamedTuple):
    payload: int  # bytes of a row
    scales: int
    bits: int
    block: int
    tail: int = 0
    hadamard: bool = False


V4_ROWS = {"fp8": Form(576, 8, 8, 64, tail=64), "fp4": Form(256, 16, 4, 32)}
V32_LATENT = Form(512, 16, 8, 128)
INDEX_KEYS = {"fp8": Form(128, 4, 8, 128, hadamard=True), "fp4": Form(64, 4, 4, 32, hadamard=True)}


@pytest.fixture(autouse=True)
def skip_attending_on_a_gpu(device, monkeypatch):
    """In float32 at this width, the kernel is slow to compile, and a first layer's rows come before it."""
    if device.type == "cuda":
        monkeypatch.setattr("baton.models.deepseek.attention.sparse_attention", lambda queries, *_, **__: queries)
        monkeypatch.setattr("baton.models.deepseek_v32.attention.latent_attention", lambda queries, *_: queries.latent)


def plain_bytes(rows, form):
    blocks = rows[:, : rows.shape[1] - form.tail].unflatten(1, (-1, form.block))
    exponents = (blocks.abs().amax(2) / (448 if form.bits == 8 else 6)).log2().ceil()
    scaled = (blocks / exponents.exp2()[..., None]).flatten(1)
    if form.bits == 8:
        tail = rows[:, scaled.shape[1] :].bfloat16().flatten().view(torch.uint8).view(len(rows), 2 * form.tail)
        payload = torch.cat([scaled.to(torch.float8_e4m3fn).view(torch.uint8), tail], 1)
    else:
        codes = (scaled.abs()[..., None] - E2M1).abs().argmin(2) + 8 * (scaled < 0)
        payload = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    scales = exponents.exp2().float().view(torch.uint8) if form.block == 128 else (exponents + 127).byte()
    return payload, torch.nn.functional.pad(scales, (0, form.scales - scales.shape[1]))


@torch.inference_mode()
def run(folder, device, graph, **settings):
    model = load_exact(folder, device, block_tokens=BLOCK, **settings).model
    runner = DirectRunner(model, device, sequences=1)
    runner.step({0: range(PROMPT)})
    steps = [replace(runner.batch({0: (at, [at])}), max_context=512) for at in range(PROMPT, LENGTH)]
    for step in steps[:1] if graph else steps:
        model.forward(step, runner.cache)
    if graph:
        captured, recording = steps[0], torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording):
            model.forward(captured, runner.cache)
        for step in steps[1:]:
            captured.tokens.copy_(step.tokens)
            captured.positions.copy_(step.positions)
            for group, slots in captured.slots.items():
                slots.copy_(step.slots[group])
            recording.replay()
    return runner


def assert_bytes(native, unrounded, name, form, ratio):
    group = next(each for each in native.spec.groups if name in [field.name for field in each.fields])
    names, arena = [field.name for field in group.fields], native.cache.arenas[group.name].cpu()
    lasts = torch.arange(ratio - 1, LENGTH, ratio)
    pages, places = native.tables[group.name][1].cpu()[lasts // BLOCK], lasts % BLOCK // ratio
    rows = unrounded.cache[name].cpu()[pages, places].double()
    rows = rows @ HADAMARD if form.hadamard else rows
    # A value within float32's error of a boundary may round either way.
    candidates = zip(*(plain_bytes(rows + nudge, form) for nudge in (0, -1e-6, 1e-6)), strict=True)
    for field, stride, expected in zip((name, f"{name}.scales"), form[:2], candidates, strict=True):
        start, page_rows = native.cache.layouts[group.name][names.index(field)][0], max(1, BLOCK // ratio)
        memory = arena[start : start + len(native.cache[field]) * page_rows * stride]
        addresses = ((pages * page_rows + places) * stride)[:, None] + torch.arange(stride)
        assert (memory[addresses] == torch.stack(expected)).any(0).all(), field
        assert (memory.index_fill(0, addresses.flatten(), POISON) == POISON).all(), f"{field} is written elsewhere too"


DECODING = pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["eager", "graph"])


@DECODING
@pytest.mark.parametrize(
    ("ratio", "main", "index"), [*((4, main, index) for main in V4_ROWS for index in INDEX_KEYS), (128, "fp8", "fp4")]
)
def test_v4(ratio, main, index, graph, device, tmp_path):
    folder = write_v4(tmp_path, num_hidden_layers=1, compress_ratios=[ratio], head_dim=512)
    native = run(folder, device, graph, kv_cache="native", attention_rows=main, index_rows=index)
    unrounded = run(folder, device, graph)
    assert_bytes(native, unrounded, "layers.0.window_rows", V4_ROWS["fp8"], 1)
    assert_bytes(native, unrounded, "layers.0.compressed_rows", V4_ROWS[main], ratio)
    if ratio == 4:
        assert_bytes(native, unrounded, "layers.0.index_keys", INDEX_KEYS[index], ratio)


@DECODING
def test_v32(graph, device, tmp_path):
    folder = write_v32(tmp_path, num_hidden_layers=1, kv_lora_rank=512, qk_rope_head_dim=64)
    native, unrounded = run(folder, device, graph, kv_cache="native"), run(folder, device, graph)
    assert_bytes(native, unrounded, "model.layers.0.self_attn.latents", V32_LATENT, 1)
    assert_bytes(native, unrounded, "model.layers.0.self_attn.indexer.keys", INDEX_KEYS["fp8"], 1)

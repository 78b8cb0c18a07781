"""Every layout of ranks is the model that one rank is."""

import functools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.distributed.process_group import ONE_RANK, SPARE_BYTES
from baton.errors import CheckpointError
from tests.support import sharded_models
from tests.support.format_writers import FIXTURES, expected_logits
from tests.support.matrices import worst_row_error
from tests.support.quantized_checkpoints import quantize
from tests.support.rank_pool import RankPool
from tests.support.sharded_models import WRITERS, report

# tp, ep, attention_dp, and perhaps attention_cp
TP2, EP2, DP2 = (2, 1, False), (2, 2, False), (2, 2, True)
CP2, CP4, DP4 = (2, 2, False, True), (4, 4, False, True), (4, 4, True)
LAYOUTS = {
    "llama": [TP2, (4, 1, False)],
    "qwen2": [(3, 1, False)],
    "qwen3": [TP2],
    "qwen3-moe": [TP2, EP2, DP2, (4, 2, True)],
    "gpt-oss": [TP2, EP2, DP2, (4, 2, True)],
    "qwen3.5": [TP2],
    "qwen3.5-moe": [(1, 1, False), (1, 1, True), TP2, EP2, DP2, (4, 2, False), (3, 1, True)],
    "qwen3-next": [TP2, (4, 4, False), (4, 2, True)],
    "v3": [TP2, DP2],
    "v3.2": [TP2, EP2, DP2],
    "v3.2-plain": [TP2],
    "glm-5": [TP2, EP2, DP2],
    "glm-5-next": [TP2, EP2, DP2],
    "v4-mtp": [TP2, EP2, DP2],
    "v4-plain": [TP2, DP2],
    "v4-vision": [TP2, DP2],
    "v4.1": [TP2, EP2, DP2, (4, 2, True), (1, 1, False, True), CP2, (3, 3, False, True), CP4],
    "v4.1-nvfp4": [TP2, EP2],
}
# Another family or layout runs the same code.
FURTHER = {
    "gpt-oss": [(4, 2, True)],
    "qwen3-next": [(4, 2, True)],
    "v3.2": [EP2],
    "glm-5": [EP2],
    "glm-5-next": [EP2],
    "v4-plain": [DP2],
    "v4-vision": [DP2],
    "v4.1": [(4, 2, True), CP2, CP4],
    "v4.1-nvfp4": [EP2],
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = RankPool(4, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: WRITERS[name](tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def single(folder_of, device):
    return functools.cache(
        lambda name, script=0, settings=(): report(ONE_RANK, folder_of(name), device, settings, script)
    )


def assert_same_model(own, whole, rank, layout):
    tp, _, attention_dp = layout[:3]
    assert own.spec == whole.spec
    for actual, expected in zip(own.outputs, whole.outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, equal_nan=False, strict=True)
    for field in (field for group in whole.spec.groups for field in group.fields):
        expected = whole.cache[field.name]
        if field.split and not attention_dp:
            expected = expected.take([i for run in field.split.held(rank, tp) for i in run], 2 + field.split.axis)
        np.testing.assert_allclose(own.cache[field.name], expected, atol=1e-4, rtol=0, err_msg=field.name, strict=True)


def disagreements(ours, theirs):
    return {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, each, marks=[pytest.mark.thorough] * (each in FURTHER.get(name, ())))
        for name in LAYOUTS
        for each in LAYOUTS[name]
    ],
    ids=str,
)
def test_ranks_compute_and_cache_what_one_does_from_their_shards(name, layout, pool, folder_of, single, device):
    reports, (tp, _, attention_dp) = pool.run(layout, report, folder_of(name), device), layout[:3]
    assert single(name).read_bytes == single(name).estimated_bytes
    for rank, own in enumerate(reports):
        whole = single(name, rank if attention_dp else 0)
        assert_same_model(own, whole, rank, layout)
        assert own.read_bytes == own.estimated_bytes
        assert (own.read_bytes < whole.read_bytes) == (tp > 1)
        assert own.fingerprint == reports[0].fingerprint
        assert not disagreements(own.fingerprint, whole.fingerprint)
        assert {key for key in whole.fingerprint if key.endswith("(a sample)")} <= own.fingerprint.keys()
        if not attention_dp:
            assert all(map(np.array_equal, own.outputs, reports[0].outputs))


@pytest.mark.parametrize(
    ("name", "weight_format", "layout"),
    [
        ("llama", "w4a16", TP2),
        ("qwen2", "awq", (3, 1, False)),
        ("qwen3-moe", "nvfp4", TP2),
        ("qwen3-moe", "fp8-by-row", EP2),
        ("gpt-oss", "awq", TP2),
        ("gpt-oss", "block-fp8", TP2),
        ("gpt-oss", "nvfp4", EP2),
        ("qwen3-next", "awq", TP2),
        ("qwen3.5-moe", "block-fp8", TP2),
        ("v3", "w4a16", TP2),
    ],
    ids=str,
)
def test_ranks_cut_quantised_weights_within_groups(name, weight_format, layout, pool, folder_of, tmp_path, device):
    packed, plain = quantize(folder_of(name), tmp_path, weight_format)
    whole = report(ONE_RANK, plain, device)
    for rank, own in enumerate(pool.run(layout, report, packed, device)):
        assert_same_model(own, whole, rank, layout)


@pytest.mark.parametrize("layout", [TP2, EP2])
def test_ranks_cut_stacked_mxfp4_experts(layout, pool, device):
    for own in pool.run(layout, sharded_models.fixture_logits, FIXTURES / "mxfp4", device):
        np.testing.assert_allclose(own, expected_logits("mxfp4"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "v3.2", "v4-mtp"])
def test_random_weights_are_one_model_in_any_layout(name, pool, folder_of, single, device):
    settings = (("weights", "random"),)
    for rank, own in enumerate(pool.run(TP2, report, folder_of(name), device, settings)):
        assert_same_model(own, single(name, 0, settings), rank, TP2)


@pytest.mark.parametrize(
    ("name", "job", "layout"),
    [
        ("v4-vision", sharded_models.logits_with_images, EP2),
        ("v4.1", sharded_models.logits_with_replay, TP2),
        ("v4.1", sharded_models.logits_with_replay, DP2),
        pytest.param("v4.1", sharded_models.logits_with_replay, CP4, marks=pytest.mark.thorough),
        ("v4.1", sharded_models.logits_with_images_and_replay, CP4),
    ],
)
def test_images_and_replay_give_one_ranks_logits(name, job, layout, pool, folder_of, device):
    expected = job(ONE_RANK, folder_of(name), device)
    for logits in pool.run(layout, job, folder_of(name), device):
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0, equal_nan=False, strict=True)


# Whole experts differ only by bfloat16 sums. A cut one rounds each part of its inner row with a scale of its own.
@pytest.mark.parametrize(("layout", "bound"), [(DP2, 0.01), (TP2, 0.03)])
def test_rounded_experts_stay_near_one_ranks(layout, bound, pool, device):
    expected = sharded_models.rounded_mixture(ONE_RANK, device)
    for own in pool.run(layout, sharded_models.rounded_mixture, device):
        assert worst_row_error(torch.tensor(own), torch.tensor(expected)) < bound


def test_a_token_has_the_same_bits_from_the_experts_on_any_rank_and_among_any_others(pool, device):
    first, *others = pool.run(DP4, sharded_models.rounded_mixture, device)
    assert all(np.array_equal(first, each) for each in others)
    for own in pool.run(CP4, sharded_models.rounded_mixture, device, 7):
        assert np.array_equal(own, first[:7])


@pytest.mark.parametrize("ranks", [3, 4])
def test_sums_add_in_the_order_of_ranks_at_any_size(ranks, pool, device):
    sizes = [5, 4001, SPARE_BYTES // 2 + 3]  # the last takes two collectives
    terms = torch.randn(ranks, sizes[-1], generator=torch.Generator().manual_seed(0))
    expected = functools.reduce(torch.add, terms)
    assert not torch.equal(expected[:4001], functools.reduce(torch.add, terms.flip(0))[:4001])
    for sums in pool.run((ranks, 1, False), sharded_models.sums, device, terms.numpy(), sizes):
        assert all(np.array_equal(total, expected[:size]) for total, size in zip(sums, sizes, strict=True))


@pytest.mark.parametrize("layout", [EP2, CP2], ids=str)
def test_the_encoder_half_is_divided_too(layout, pool, folder_of, device):
    arguments = folder_of("v4.1"), device, {"decoder_replay": True}, 0, True
    whole = report(ONE_RANK, *arguments)
    for rank, own in enumerate(pool.run(layout, report, *arguments)):
        assert_same_model(own, whole, rank, layout)
        assert own.read_bytes == own.estimated_bytes


@pytest.fixture
def edited(folder_of, tmp_path):
    def edit(change):
        shutil.copytree(folder_of("v4-mtp"), tmp_path, dirs_exist_ok=True)
        tensors = load_file(tmp_path / "model.safetensors")
        change(tensors)
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path

    return edit


def flip(place):
    return lambda tensors: tensors["layers.1.ffn.experts.2.w1.weight"][place].bitwise_xor_(1)


@pytest.mark.parametrize(
    ("place", "ours", "theirs", "keys"),
    [
        ((0, 0), TP2, EP2, [" (a sample)"]),
        ((50, 0), TP2, TP2, [" (in shards for tp=2 ep=1)"]),
        ((50, 0), DP2, (1, 1, False), [""]),
    ],
)
def test_workers_notice_a_changed_weight(place, ours, theirs, keys, pool, folder_of, edited, device):
    original = pool.run(ours, sharded_models.fingerprint, [folder_of("v4-mtp")] * 2, device)[0]
    changed = pool.run(theirs, sharded_models.fingerprint, [edited(flip(place))] * 2, device)[0]
    assert disagreements(original, changed) == {f"tensor layers.1.ffn.experts.*.w1.weight{key}" for key in keys}


def test_ranks_refuse_copies_of_a_checkpoint_that_differ(pool, folder_of, edited, device):
    for error in pool.run(TP2, sharded_models.fingerprint, [folder_of("v4-mtp"), edited(flip((0, 0)))], device):
        assert isinstance(error, CheckpointError)
        assert "layers.1.ffn.experts.2.w1.weight differs" in str(error)


def test_every_rank_names_an_expert_that_none_reads(pool, edited, device):
    surplus = {"layers.0.ffn.experts.3.w1.weight": torch.ones(2, dtype=torch.int8)}  # in the format of the others
    folder = edited(lambda tensors: tensors.update(surplus))
    for error in pool.run(EP2, sharded_models.fingerprint, [folder] * 2, device):
        assert isinstance(error, CheckpointError)
        assert str(error).startswith("tensor layers.0.ffn.experts.3.w1.weight has no place")

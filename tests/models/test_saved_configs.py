"""A config.json that transformers has loaded and saved again describes the same model."""

import shutil

import numpy as np
import pytest
from transformers import AutoConfig

from baton.distributed.process_group import ONE_RANK
from baton.errors import CheckpointError
from tests.support.dense_checkpoints import edit_config
from tests.support.sharded_models import WRITERS, load, report

# transformers lacks V4.1, and the compression ratios of the other V4 checkpoints.
KNOWN_TO_TRANSFORMERS = [name for name in WRITERS if not name.startswith("v4") or name == "v4-vision"]


def saved_again(name, folder):
    source = WRITERS[name](folder / "source")
    shutil.copytree(source, folder / "saved", copy_function=shutil.copyfile)
    AutoConfig.from_pretrained(source).save_pretrained(folder / "saved")
    return source, folder / "saved"


@pytest.mark.parametrize("name", KNOWN_TO_TRANSFORMERS)
def test_logits_and_drafts_are_the_same(name, tmp_path, device):
    original, saved = (report(ONE_RANK, folder, device) for folder in saved_again(name, tmp_path))
    assert saved.spec == original.spec
    for actual, expected in zip(saved.outputs, original.outputs, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_v4s_draft_stages_are_counted_from_its_tensors(tmp_path, device):
    """transformers drops the list that gives their number, and `num_nextn_predict_layers` may be wrong."""
    source, saved = saved_again("v4-vision", tmp_path)
    edit_config(saved, num_nextn_predict_layers=1)
    np.testing.assert_array_equal(*(report(ONE_RANK, folder, device).outputs[-1] for folder in (source, saved)))


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"mlp_layer_types": ["moe", "hash_moe"]}, "mlp_layer_types"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, "compressed_sparse_attention"),
        ({"rope_parameters": {"main": YARN, "compress": YARN}}, "rope_parameters.main.rope_type"),
        ({"rope_parameters": {"main": {"rope_theta": 1e4}, "compress": YARN}}, "attention_factor"),
        ({"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_arithmetic_that_v4_lacks_is_refused_by_name(keys, named, tmp_path, device):
    _, saved = saved_again("v4-vision", tmp_path)
    edit_config(saved, **keys)
    with pytest.raises(CheckpointError, match=named):
        load(ONE_RANK, saved, device)

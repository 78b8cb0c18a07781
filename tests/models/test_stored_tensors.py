"""Every stored tensor is loaded, or the user is told why not."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.schema import ModelConfig, SpeculationConfig
from baton.errors import CheckpointError
from baton.models.registry import load_model
from tests.support.deepseek_checkpoints import SMALLEST_V32, write_v32
from tests.support.dense_checkpoints import write_dense
from tests.support.direct import DirectRunner
from tests.support.hybrid_checkpoints import SMALLEST, write_hybrid

CPU = torch.device("cpu")
TIED = {
    "model.embed_tokens.weight": lambda folder: write_dense(folder, "llama", tie_word_embeddings=True),
    "model.language_model.embed_tokens.weight": lambda folder: write_hybrid(
        folder, "qwen3_5_moe", tie_word_embeddings=True, **SMALLEST
    ),
}


def load(folder, method="none"):
    settings = ModelConfig(name=str(folder), device="cpu", kv_cache="unrounded")
    return load_model(settings, SpeculationConfig(method=method))


def prompted(loaded):
    runner = DirectRunner(loaded.model, CPU, sequences=1, max_length=32)
    return runner, runner.step({0: [5, 6, 7]})


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("embedding", TIED)
def test_a_stored_head_overrules_a_config_that_ties_it(embedding, tmp_path, caplog):
    tied = load(TIED[embedding](tmp_path))
    edit(tmp_path, lambda tensors: tensors.update({"lm_head.weight": -tensors[embedding]}))
    own = load(tmp_path)
    torch.testing.assert_close(prompted(own)[1], -prompted(tied)[1])
    assert "the stored lm_head differs" in caplog.text
    assert any(own.fingerprint[key] != digest for key, digest in tied.fingerprint.items())


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_matrix_may_be_stored_twice_or_as_the_head_alone(keeps_embedding, tmp_path):
    embedding = "model.embed_tokens.weight"
    tied = load(TIED[embedding](tmp_path))
    take = dict.get if keeps_embedding else dict.pop
    edit(tmp_path, lambda tensors: tensors.update({"lm_head.weight": take(tensors, embedding).clone()}))
    again = load(tmp_path)
    assert torch.equal(prompted(again)[1], prompted(tied)[1])
    assert (again.fingerprint == tied.fingerprint) == keeps_embedding


@pytest.mark.parametrize("matrix", ["shared_head.head", "embed_tokens"])
def test_a_draft_layer_uses_its_own_vocabulary_where_that_differs(matrix, tmp_path):
    def drafted():
        runner, logits = prompted(load(tmp_path, "auto"))
        return logits, runner.draft({0: 8})[1][:, 0]

    write_v32(tmp_path, **SMALLEST_V32)
    logits, drafts = drafted()
    edit(tmp_path, lambda tensors: tensors[f"model.layers.{SMALLEST_V32['num_hidden_layers']}.{matrix}.weight"].neg_())
    same_logits, other_drafts = drafted()
    assert torch.equal(same_logits, logits)
    assert (other_drafts - drafts).abs().max() > 0.1


def test_the_log_says_why_tensors_are_left(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        load(write_hybrid(tmp_path, "qwen3_5_moe", **SMALLEST))
    assert "tensor model.visual.patch_embed.proj.bias is not loaded: this family is served for text only" in caplog.text
    assert "more) is not loaded: it belongs to a draft model" in caplog.text


def test_the_index_decides_between_two_tensors_of_one_name(tmp_path, caplog):
    expected = prompted(load(write_dense(tmp_path, "llama")))[1]
    tensors = load_file(tmp_path / "model.safetensors")
    head = tensors.pop("lm_head.weight")
    save_file(tensors | {"lm_head.weight": -head}, tmp_path / "z.safetensors")
    save_file({"lm_head.weight": head}, tmp_path / "a.safetensors")
    weight_map, index = dict.fromkeys(tensors, "z.safetensors"), tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map | {"lm_head.weight": "a.safetensors"}}))
    assert torch.equal(prompted(load(tmp_path))[1], expected)
    assert f"tensor lm_head.weight in {tmp_path / 'z.safetensors'} is not loaded" in caplog.text
    assert f"model.safetensors in {tmp_path} is not loaded" in caplog.text

    index.write_text(json.dumps({"weight_map": weight_map | {"model.norm.weight": "a.safetensors"}}))
    with pytest.raises(CheckpointError, match=r"tensor lm_head\.weight is in both"):
        load(tmp_path)

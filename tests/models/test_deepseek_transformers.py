"""V4, V3.2, V3 and GLM-5 against transformers, which loads each checkpoint's numbers as floats."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm
from transformers import AutoModelForCausalLM

from baton.config.schema import SpeculationConfig
from baton.models.deepseek_v32 import attention
from tests.support.deepseek_checkpoints import SMALLEST_GLM5, V32, write_glm5, write_v4, write_v32
from tests.support.direct import DirectRunner
from tests.support.recording import record_calls
from tests.support.v41_tiny import EXACT_TOLERANCE, feed, load_exact

CPU = torch.device("cpu")
TOKENS = random.Random(0).choices(range(512), k=270)
WRITERS = {"deepseek_v4": write_v4, "deepseek_v32": write_v32, "deepseek_v3": write_v32, "glm_moe_dsa": write_glm5}


def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@pytest.mark.parametrize("model_type", WRITERS)
@torch.no_grad()
def test_logits_match_in_uneven_chunks_and_single_steps(model_type, tmp_path):
    folders = [WRITERS[model_type](tmp_path / str(form), form, model_type=model_type) for form in (False, True)]
    expected = oracle(folders[0])(torch.tensor([TOKENS]), use_cache=False).logits[0]
    assert 0.5 < expected.std() < 2
    for folder, chunks in zip(folders, ([270], [1, 2, 37, 1, 1, 85, 1, 1, 3, 130]), strict=True):
        runner = DirectRunner(load_exact(folder, CPU).model, CPU, sequences=1)
        torch.testing.assert_close(feed(runner, TOKENS, chunks), expected, **EXACT_TOLERANCE)


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_pattern": "FSFS"},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1, "mlp_layer_types": ["dense"] + ["sparse"] * 3},
    ],
    ids=["pattern", "frequency"],
)
@torch.no_grad()
def test_glm5_at_awkward_widths_derives_its_shared_layers(keys, tmp_path):
    widths = {"hidden_size": 72, "q_lora_rank": 40, "intermediate_size": 100, "moe_intermediate_size": 24}
    path = write_glm5(tmp_path, False, **widths, n_shared_experts=2, n_routed_experts=7, index_topk=13) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"indexer_types": None, **keys}))
    reference = oracle(tmp_path)
    reference.save_pretrained(tmp_path / "saved again")
    expected = reference(torch.tensor([TOKENS[:50]]), use_cache=False).logits[0]
    for folder in (tmp_path, tmp_path / "saved again"):
        runner = DirectRunner(load_exact(folder, CPU, SpeculationConfig()).model, CPU, sequences=1)
        torch.testing.assert_close(feed(runner, TOKENS[:50], [30, 1]), expected, **EXACT_TOLERANCE)


YARN = {"factor": 4.0, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_parameters": {"rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "yarn", **YARN}, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "yarn", **YARN}},
        {"tie_word_embeddings": True},
    ],
    ids=["a leftover theta", "a leftover null", "scaling added later", "tied"],
)
@torch.no_grad()
def test_glm5s_config_means_what_it_does_to_transformers(keys, tmp_path):
    """Its router chooses one expert, whose weight `norm_topk_prob` makes 1."""
    path = write_glm5(tmp_path, False, **SMALLEST_GLM5, num_key_value_heads=2, **keys) / "model.safetensors"
    if "tie_word_embeddings" in keys:
        tensors = {name: each.clone() for name, each in load_file(path).items() if name != "lm_head.weight"}
        save_file(tensors | {"model.embed_tokens.weight": tensors["model.embed_tokens.weight"] / 11}, path)
    expected = oracle(tmp_path)(torch.tensor([TOKENS[:20]]), use_cache=False).logits[0]
    runner = DirectRunner(load_exact(tmp_path, CPU, SpeculationConfig()).model, CPU, sequences=1)
    torch.testing.assert_close(feed(runner, TOKENS[:20], [20]), expected, **EXACT_TOLERANCE)


def draft_layer_as_a_model(folder, tensors):
    """A decoder whose only layer, and whose final norm, are the MTP layer's."""
    own = {name.removeprefix("model.layers.3."): tensor for name, tensor in tensors.items() if ".layers.3." in name}
    kept = {f"model.layers.0.{name}": own[name] for name in own if name.startswith(("self", "mlp", "input", "post"))}
    kept |= {name: tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    config["indexer_types"] = ["full"]
    (folder := folder / "draft").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(kept | {"model.norm.weight": own["shared_head.norm.weight"]}, folder / "model.safetensors")
    return oracle(folder), own


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v3", "glm_moe_dsa"])
@torch.no_grad()
def test_mtp_drafts_match_at_four_depths(model_type, tmp_path):
    three_layers = {"num_hidden_layers": 3, "index_share_for_mtp_iteration": False, "rms_norm_eps": 1e-6}
    folder = WRITERS[model_type](tmp_path, quantised=False, model_type=model_type, **three_layers)
    backbone = oracle(folder).model
    layer, own = draft_layer_as_a_model(folder, load_file(folder / "model.safetensors"))
    states = backbone(torch.tensor([TOKENS[:100]]), use_cache=False).last_hidden_state[0]
    runner = DirectRunner(load_exact(folder, CPU, SpeculationConfig(draft_tokens=4), block_tokens=8).model, CPU)

    for anchor in (1, V32["index_topk"] - 1, 100):  # the second's drafts begin to drop rows
        runner.step({0: TOKENS[runner.lengths[0] : anchor]})
        previous, following = states[:anchor], TOKENS[1 : anchor + 1]
        for logits in runner.draft({0: TOKENS[anchor]})[1][0]:
            sides = (backbone.embed_tokens(torch.tensor(following)), "enorm.weight"), (previous, "hnorm.weight")
            joined = linear(
                torch.cat([rms_norm(x, [128], own[gain], 1e-6) for x, gain in sides], 1), own["eh_proj.weight"]
            )
            hidden = layer.model(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
            torch.testing.assert_close(logits, layer.lm_head(hidden)[0], **EXACT_TOLERANCE)
            previous, following = torch.cat([previous, hidden]), [*following, int(logits.argmax())]


def test_glm5s_later_drafts_can_reuse_the_first_ones_selection(tmp_path, monkeypatch):
    model = load_exact(write_glm5(tmp_path), CPU, SpeculationConfig()).model
    runner = DirectRunner(model, CPU)
    runner.step({0: TOKENS[:50]})
    calls = record_calls(monkeypatch, attention, "latent_attention")
    runner.draft({0: 5})
    first, *later = (seen.slots for (_, seen, _), _ in calls)
    assert len(later) == 2 and all(torch.equal(each, first) for each in later)

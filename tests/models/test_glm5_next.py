"""GLM-5.3-Flash's text model against transformers, which loads each checkpoint's numbers as floats."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm

from baton.config.schema import SpeculationConfig
from baton.errors import CheckpointError
from tests.support.deepseek_checkpoints import V32
from tests.support.direct import DirectRunner
from tests.support.glm5_next_checkpoints import LINEAR, ROOT, SMALLEST, SPARSE, TEXT, write_glm5_next
from tests.support.v41_tiny import EXACT_TOLERANCE, feed, load_exact

CPU = torch.device("cpu")
TOKENS = random.Random(0).choices(range(3, 512), k=270)
VARIANTS = {
    "awkward widths": {
        "hidden_size": 96,
        "q_lora_rank": 40,
        "moe_intermediate_size": 24,
        "index_kpool": 8,
        "index_topk": 24,
        "linear_attn_config": {"num_heads": 3, "head_dim": 16, "short_conv_kernel_size": 3, "gate_lower_bound": -2.0},
    },
    "a shared selection, and unbounded decay": {
        "layer_types": [LINEAR, SPARSE, SPARSE, LINEAR],
        "indexer_types": ["full", "full", "shared", "full"],
        "rope_parameters": V32["rope_scaling"] | {"rope_theta": 1e4},  # which has nothing to scale
        "linear_attn_config": {"num_heads": 2, "head_dim": 32, "gate_lower_bound": None, "safe_gate": False},
    },
}


def oracle(folder):
    kind = transformers.Glm5NextForConditionalGeneration
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def logits_of(folder, tokens, chunks, **settings):
    return feed(DirectRunner(load_exact(folder, CPU, **settings).model, CPU, sequences=1), tokens, chunks)


@torch.no_grad()
def test_logits_match_in_uneven_chunks_and_single_steps(tmp_path):
    plain, fp8 = (write_glm5_next(tmp_path / str(form), form) for form in (False, True))
    expected = oracle(plain)(torch.tensor([TOKENS]), use_cache=False).logits[0]
    assert 0.5 < expected.std() < 2
    torch.testing.assert_close(logits_of(plain, TOKENS, [270]), expected, **EXACT_TOLERANCE)
    chunks = [1, 2, 37, 1, 1, 85, 1, 1, 3, 130]
    torch.testing.assert_close(logits_of(fp8, TOKENS, chunks, block_tokens=16), expected, **EXACT_TOLERANCE)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_a_variant_matches_also_once_transformers_has_saved_it_again(variant, tmp_path):
    reference = oracle(write_glm5_next(tmp_path, False, **VARIANTS[variant]))
    reference.save_pretrained(tmp_path / "saved again")
    expected = reference(torch.tensor([TOKENS[:70]]), use_cache=False).logits[0]
    for folder in (tmp_path, tmp_path / "saved again"):
        actual = logits_of(folder, TOKENS[:70], [30, 1], speculation=SpeculationConfig())
        torch.testing.assert_close(actual, expected, **EXACT_TOLERANCE)


@torch.no_grad()
def test_mtp_drafts_match_at_three_depths(tmp_path):
    """transformers has no MTP layer, so this one is put together from the sublayers of its last sparse layer."""
    folder = write_glm5_next(tmp_path, False, index_share_for_mtp_iteration=False)
    reference, stored, prefix = oracle(folder), load_file(folder / "model.safetensors"), f"{ROOT}.layers.4."
    backbone, anchor = reference.model.language_model, TEXT["index_topk"] - 4  # no row is dropped yet
    previous, following = backbone(torch.tensor([TOKENS[:anchor]])).last_hidden_state[0], TOKENS[1 : anchor + 1]
    own = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    experts = [[own[f"mlp.experts.{each}.{name}_proj.weight"] for each in range(9)] for name in ("gate", "up", "down")]
    gate, up, down = map(torch.stack, experts)
    layer = backbone.layers[3]
    stacks = {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    assert all("_hc." in name for name in layer.load_state_dict(own | stacks, strict=False).missing_keys)
    masks = []
    layer.self_attn.register_forward_pre_hook(
        lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
    )

    def norm(x, name):
        return rms_norm(x, [128], own[f"{name}.weight"], TEXT["rms_norm_eps"])

    runner = DirectRunner(load_exact(folder, CPU, SpeculationConfig(), block_tokens=8).model, CPU)
    runner.step({0: TOKENS[:anchor]})
    for logits in runner.draft({0: TOKENS[anchor]})[1][0]:
        ids = torch.tensor([following])
        backbone(ids, use_cache=False)  # for a mask of this length
        joined = torch.cat([norm(backbone.embed_tokens(ids), "enorm"), norm(previous[None], "hnorm")], 2)
        x = linear(joined, own["eh_proj.weight"])
        x = x + layer.self_attn(layer.input_layernorm(x), attention_mask=masks[-1])[0]
        hidden = norm(x + layer.mlp(layer.post_attention_layernorm(x)), "shared_head.norm")[0, -1:]
        torch.testing.assert_close(logits, reference.lm_head(hidden)[0], **EXACT_TOLERANCE)
        previous, following = torch.cat([previous, hidden]), [*following, int(logits.argmax())]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim"),
        ({"layer_types": [LINEAR]}, "layer_types has 1 entries for 2"),
        ({"layer_types": [LINEAR, LINEAR]}, "layer_types must have a layer with sparse"),
        ({"indexer_types": ["full", "shared"]}, "indexer_types makes the first"),
        ({"index_kpool": 3}, "index_kpool .* power of two"),
        ({"index_kpool": 16}, "index_kpool must divide"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ({"hc_mult": 2}, "hc_mult"),
        ({"linear_attn_config": {"head_dim": 48}}, "linear_head_dim"),
        ({"linear_attn_config": [1]}, "linear_attn_config must be an object"),
    ],
)
def test_a_refusal_names_the_key_before_any_weight_is_read(changes, named, tmp_path):
    config = {"model_type": "glm5_next", "text_config": TEXT | SMALLEST | changes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=named):
        load_exact(tmp_path, CPU, weights="random")

"""Loads a hybrid checkpoint into Baton, and into transformers as the oracle."""

import json
import random

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from baton.config.schema import NO_SPECULATION, ModelConfig
from baton.models.registry import load_model


def load(folder, device, speculation=NO_SPECULATION, **settings):
    settings = ModelConfig(name=str(folder), device=device.type, **{"dtype": "float32", **settings})
    return load_model(settings, speculation).model


def prompt(length):
    return random.Random(length).choices(range(512), k=length)


class Oracle:
    def __init__(self, folder):
        sees = "vision_config" in json.loads((folder / "config.json").read_text())
        self.folder = folder
        self.model, found = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert all("visual" in name for name in found["missing_keys"])

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0]


class DraftOracle(Oracle):
    """Adds transformers' own decoder layer, filled with the checkpoint's `mtp.` tensors and run without a cache."""

    def __init__(self, folder):
        super().__init__(folder)
        self.backbone = self.model.get_decoder()
        config, tensors = self.backbone.config, load_file(folder / "model.safetensors")
        self.tensors = {name.removeprefix("mtp."): value for name, value in tensors.items() if name.startswith("mtp.")}
        state = {name.removeprefix("layers.0."): value for name, value in self.tensors.items() if "layers." in name}
        if "mlp.gate.weight" in state:
            gate, up, down = (
                torch.stack(
                    [state.pop(f"mlp.experts.{expert}.{part}_proj.weight") for expert in range(config.num_experts)]
                )
                for part in ("gate", "up", "down")
            )
            state |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
        self.layer = type(self.backbone.layers[-1])(config, config.num_hidden_layers - 1).eval()
        self.layer.load_state_dict(state)

    @torch.inference_mode()
    def draft_logits(self, tokens, depths):
        """[depths, V], drafting greedily after the last of `tokens`. Row t joins hidden state t and token t + 1."""
        hidden = self.backbone(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        following, logits = tokens[1:], []
        while len(logits) < depths:
            embedded = self.backbone.embed_tokens(torch.tensor([following]))
            joined = [self._norm("pre_fc_norm_embedding", embedded), self._norm("pre_fc_norm_hidden", hidden)]
            inputs, positions = torch.cat(joined, 2) @ self.tensors["fc.weight"].T, torch.arange(len(following))[None]
            mask = torch.full((1, 1, len(following), len(following)), -torch.inf).triu(1)
            shape = (3, 1, -1) if "mrope_section" in self.backbone.config.rope_parameters else (1, -1)
            turns = self.backbone.rotary_emb(inputs, positions.expand(shape))
            last = self._norm("norm", self.layer(inputs, position_embeddings=turns, attention_mask=mask)[:, -1:])
            logits.append(self.model.lm_head(last)[0, 0])
            hidden, following = torch.cat([hidden, last], 1), [*following, int(logits[-1].argmax())]
        return torch.stack(logits)

    def _norm(self, name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + self.tensors[f"{name}.weight"], 1e-6)

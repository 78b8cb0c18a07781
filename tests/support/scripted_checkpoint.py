"""A checkpoint whose weights make it recite: real workers serve it, and its replies are known beforehand."""

import json
from itertools import pairwise

import torch
from safetensors.torch import load, save_file
from tokenizers import AddedToken, Tokenizer

from tests.chat.folders import smollm2
from tests.support.dense_checkpoints import write_dense

_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}


def write_scripted(folder, template, replies):
    """`replies` maps a cue to the pieces of text that follow it. `template` must end each prompt with a cue.

    Each cue and piece is one token. No layer adds to the residual stream, so a token alone decides the next.
    """
    tokenizer = Tokenizer.from_file(str(smollm2() / "tokenizer.json"))
    scripts = [[cue, *pieces] for cue, pieces in replies.items()]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for script in scripts for piece in script])
    end = tokenizer.token_to_id("<|im_end|>")
    settings = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 32768, "eos_token_id": end}
    write_dense(folder, "llama", num_hidden_layers=1, **_SIZES, **settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))

    tensors = {name: each.clone() for name, each in load((folder / "model.safetensors").read_bytes()).items()}
    for name in "lm_head", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj":
        tensors[f"{name}.weight"].zero_()
    tensors["model.norm.weight"].fill_(1)
    directions = iter(torch.eye(_SIZES["hidden_size"]))
    for script in scripts:
        tokens = [*map(tokenizer.token_to_id, script), end]
        for token, successor in pairwise(tokens):
            tensors["model.embed_tokens.weight"][token] = direction = next(directions)
            tensors["lm_head.weight"][successor] += 20 * direction
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder

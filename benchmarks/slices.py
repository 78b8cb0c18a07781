"""What the `*_slice` modules share: writing a config.json, and counting the bytes of a step."""

import argparse
import itertools
import json
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.models.deepseek.config import StreamConfig

FP8_IN_TILES_OF_128 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "scale_fmt": "ue8m0",
}


def evenly_visited(experts: int, top_k: int, batch: int) -> float:
    """How many of a layer's experts a step visits on average, under uniform routing."""
    return experts * (1 - (1 - top_k / experts) ** batch)


def stream_layer_bytes(config: StreamConfig, visited: float) -> float:
    """The weights that a step reads in every layer of V4 and V4.1."""
    hidden, width, rank = config.hidden_size, config.head_dim, config.q_lora_rank
    heads, expert = config.num_attention_heads * width, 3 * hidden * config.moe_intermediate_size
    attention = hidden * (rank + width) + heads * (rank + config.o_lora_rank)
    attention += config.o_groups * config.o_lora_rank * hidden
    mixture = 2 * config.n_routed_experts * hidden + expert + visited * expert * 17 / 32
    mhc = 2 * 24 * config.hc_mult * hidden * 4
    return attention + mixture + mhc


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_tokenizer(folder: Path, config: dict[str, Any]) -> None:
    """Bytes and made-up words, so that grammars have a vocabulary of the model's size."""
    spellings = itertools.chain.from_iterable(itertools.product(string.ascii_lowercase, repeat=n) for n in (2, 3, 4))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, spellings)]
    tokens.insert(config["eos_token_id"], "<end>")
    tokens = tokens[: config.get("text_config", config)["vocab_size"]]
    merges = [(token[:-1], token[-1]) for token in tokens if len(token) > 1 and token.isalpha()]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))


def write_from_command_line(description: str | None, config: dict[str, Any]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    write_config(parser.parse_args().folder, config)

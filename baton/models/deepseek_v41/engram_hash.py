"""The constants behind Engram's addresses. A checkpoint stores none of them: they follow from config and tokenizer."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from baton.chat.pipeline import Pipeline
from baton.chat.tokenizer import Tokenizer
from baton.chat.vocabulary import Vocabulary
from baton.errors import CheckpointError
from baton.kernels.engram import NgramHash
from baton.models.deepseek_v41.config import V41Config

_SEED_PER_LAYER = 10007


def read_token_map(config: V41Config, folder: Path) -> list[int]:
    """Each token's compressed id. Tokens that differ only in case, accents or surrounding space share one."""
    path = folder / "tokenizer.json"
    try:
        vocabulary = Vocabulary(path, {})
    except CheckpointError as error:
        raise CheckpointError(f"Engram needs the tokenizer: {error}") from error
    numbers: dict[str, int] = {}
    token_map = [numbers.setdefault(key, len(numbers)) for key in _token_keys(vocabulary)]
    if len(numbers) != config.engram_compressed_vocab_size:
        raise CheckpointError(
            f"config.json: engram_compressed_vocab_size is {config.engram_compressed_vocab_size}, "
            f"but {path} compresses to {len(numbers)} ids"
        )
    # The embedding may have spare rows that no text produces.
    return token_map + token_map[config.engram_pad_token_id :][:1] * (config.vocab_size - len(token_map))


def made_up_token_map(config: V41Config) -> list[int]:
    """For random weights, which come without a tokenizer."""
    return [token % config.engram_compressed_vocab_size for token in range(config.vocab_size)]


def choose_primes(floor: int, layers: int, columns: int) -> list[list[int]]:
    """Each layer's moduli, one a column: successive primes from `floor`."""
    primes = (n for n in itertools.count(max(2, floor)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return [list(itertools.islice(primes, columns)) for _ in range(layers)]


def hash_constants(config: V41Config, pad_id: int, device: torch.device) -> NgramHash:
    layers, longest = config.engram_layer_ids, config.engram_max_ngram_size
    columns = (longest - 1) * config.engram_n_heads
    moduli = choose_primes(config.engram_vocab_size, len(layers), columns)
    table_rows = [sum(row) for row in moduli]
    if table_rows != list(config.engram_num_embeddings):
        raise CheckpointError(
            f"config.json: engram_num_embeddings is {list(config.engram_num_embeddings)}, "
            f"but engram_vocab_size implies {table_rows}"
        )
    bound = max(1, (2**63 - 1) // config.engram_compressed_vocab_size // 2)  # so that no product overflows
    draws = [np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=longest).tolist() for layer in layers]
    multipliers = 2 * torch.tensor(draws, dtype=torch.int64).view(len(layers), longest) + 1
    primes = torch.tensor(moduli, dtype=torch.int64).view(len(layers), columns)
    return NgramHash(multipliers.to(device), primes.to(device), (primes.cumsum(1) - primes).to(device), pad_id)


def _token_keys(vocabulary: Vocabulary) -> list[str]:
    # Python's own string methods draw these character classes differently.
    fold = _normalizer(
        *({"type": name} for name in ("NFKC", "NFD", "StripAccents", "Lowercase")),
        {"type": "Replace", "pattern": {"Regex": r"[ \t\r\n]+"}, "content": " "},
    )
    strip = _normalizer({"type": "Strip", "strip_left": True, "strip_right": True})
    tokenizer = Tokenizer(vocabulary)

    def key(token: int) -> str:
        text = tokenizer.decode([token])
        if "\ufffd" in text:  # part of a character
            return vocabulary.pieces[token]
        folded = fold(text)
        return folded if folded == " " else strip(folded) or text

    return [key(token) for token in range(len(vocabulary.pieces))]


def _normalizer(*steps: dict[str, Any]) -> Callable[[str], str]:
    """tokenizers 1.0 runs normalizers only inside a tokenizer, so these get one whose token ids are bytes."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    normalizer = {"type": "Sequence", "normalizers": steps}
    pipeline = Pipeline({"version": "1.0", "added_tokens": [], "normalizer": normalizer, "model": model})
    return lambda text: bytes(pipeline.encode(text)).decode()

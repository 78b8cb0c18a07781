"""Rotary position angles, with the context-extension schemes that dense checkpoints use."""

import math
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from msgspec import Meta, Struct
from torch import Tensor

from baton.errors import CheckpointError
from baton.models.dense.config import Size, convert
from baton.models.layers.rotary_frequencies import rotary_frequencies

Positive = Annotated[float, Meta(gt=0)]
_REQUIRED = {"linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}


class RopeParameters(Struct, kw_only=True):
    """A 0 stands for a key that config.json leaves out."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 0.0
    original_max_position_embeddings: Size = 0
    low_freq_factor: Positive = 0.0
    high_freq_factor: Positive = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive = 0.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class Rotary:
    """With `partial`, only a head's first channels may turn. The others then form pairs with an angle of zero."""

    def __init__(
        self, raw: dict[str, Any], head_dim: int, max_positions: int, device: torch.device, *, partial: bool = False
    ) -> None:
        rope = _read_parameters(raw, max_positions)
        if rope.partial_rotary_factor != 1 and not partial:
            raise CheckpointError("config.json: partial_rotary_factor is not supported")
        turning = int(head_dim * rope.partial_rotary_factor)
        if turning % 2 or not turning:
            raise CheckpointError(f"config.json: partial_rotary_factor leaves {turning} channels, which form no pairs")
        frequencies = rotary_frequencies(rope.rope_theta, turning)
        slowed, still = _slowed_share(rope, frequencies), (0, (head_dim - turning) // 2)
        self._frequencies = F.pad(frequencies / rope.factor * slowed + frequencies * (1 - slowed), still).to(device)
        self._amplitude = F.pad(torch.full_like(frequencies, _amplitude(rope)), still, value=1).to(device)
        halves = [part.view(2, len(part) // 2) for part in torch.arange(head_dim).split([turning, head_dim - turning])]
        self.channel_order = torch.cat(halves, 1).flatten().to(device)  # puts pair i at i and i + head_dim / 2
        self.max_length = max_positions
        if rope.rope_type == "yarn":  # Qwen's configs turn YaRN on without raising max_position_embeddings
            self.max_length = max(self.max_length, int(rope.original_max_position_embeddings * rope.factor))

    def turns(self, positions: Tensor) -> Tensor:
        """Complex64 [T, head_dim / 2]: what each pair of a head's channels is multiplied by."""
        return torch.polar(self._amplitude, positions[:, None] * self._frequencies)


def _read_parameters(raw: dict[str, Any], max_positions: int) -> RopeParameters:
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    where, given = f"config.json: {key}", raw.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise CheckpointError(f"{where} must be one flat object, for all layers")
    merged = {name: raw.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    merged |= {"rope_type": given.get("type"), **given}
    if raw.get("original_max_position_embeddings"):  # in transformers, this one key wins from the top level
        merged["original_max_position_embeddings"] = raw["original_max_position_embeddings"]
    rope = convert(merged, RopeParameters, where if given else "config.json")
    for name in _REQUIRED.get(rope.rope_type, ()):
        if not getattr(rope, name):
            raise CheckpointError(f"{where}: rope_type {rope.rope_type} needs {name}")
    if rope.rope_type == "llama3" and rope.high_freq_factor < rope.low_freq_factor:
        raise CheckpointError(f"{where}: high_freq_factor is below low_freq_factor")
    rope.original_max_position_embeddings = rope.original_max_position_embeddings or max_positions
    rope.factor = rope.factor or max_positions / rope.original_max_position_embeddings
    return rope


def _slowed_share(rope: RopeParameters, frequencies: Tensor) -> Tensor:
    """For each frequency, from 0 (kept as trained) to 1 (divided by the factor)."""
    trained_length = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        revolutions = frequencies * (trained_length / math.tau)
        return ((rope.high_freq_factor - revolutions) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        # The pairs that make beta_fast and beta_slow revolutions in the trained length.
        first, last = (
            pairs * math.log(trained_length / (math.tau * revolutions), rope.rope_theta)
            for revolutions in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, rope.rope_type == "linear")


def _amplitude(rope: RopeParameters) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth

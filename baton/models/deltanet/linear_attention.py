"""The Gated DeltaNet layer."""

import torch
from torch import Tensor

from baton.cache.spec import Field
from baton.kernels.deltanet import Convolution, Step, convolve, delta_rule
from baton.kernels.gated_norm import gated_norm
from baton.models.cache_tensors import CacheTensors
from baton.models.deltanet.loading import Loader
from baton.models.dense.linear import Linear


class LinearAttention:
    def __init__(self, loader: Loader, prefix: str, label: str, block_tokens: int, max_drafts: int) -> None:
        config, source, heads = loader.config, loader.source, loader.config.heads
        read, taps = source.weights.read, config.linear_conv_kernel_dim
        self._project = Linear(_read_projection(loader, prefix))
        self._convolution = Convolution(
            heads,
            read(f"{prefix}.conv1d.weight", (heads.channels, 1, taps), source.dtype, std=0.5)[:, 0].T.contiguous(),
            read(f"{prefix}.A_log", (heads.value_count,), torch.float32, mean=-2, std=1).exp(),
            read(f"{prefix}.dt_bias", (heads.value_count,), torch.float32, std=0.5),
        )
        self._gain = read(f"{prefix}.norm.weight", (heads.value_dim,), torch.float32, mean=1, std=0.1)
        self._eps = config.rms_norm_eps
        self._output = Linear(
            loader.matrix(f"{prefix}.out_proj", config.hidden_size, heads.value_count * heads.value_dim)
        )
        state_shape, input_shape = (
            (heads.value_count, heads.key_dim, heads.value_dim),
            (taps - 1 + max_drafts, heads.inputs),
        )
        self.fields = (
            Field(f"state.{label}", state_shape, source.settings.state_dtype, block_tokens),
            Field(f"inputs.{label}", input_shape, str(source.dtype).removeprefix("torch."), block_tokens),
        )

    def __call__(self, hidden: Tensor, step: Step, cache: CacheTensors) -> Tensor:
        heads, projected = self._convolution.heads, self._project(hidden)
        states, recent = (cache[field.name][:, 0] for field in self.fields)
        mixed, gates = convolve(projected[:, : heads.inputs], self._convolution, recent, step)
        reads = delta_rule(mixed, gates, heads, states, step)
        return self._output(gated_norm(reads, projected[:, heads.inputs :], self._gain, self._eps))


def _read_projection(loader: Loader, prefix: str) -> Tensor:
    """Rows in the order of `Heads.inputs`, then the output gate's."""
    heads, hidden = loader.config.heads, loader.config.hidden_size
    keys, values = heads.key_count * heads.key_dim, heads.value_count * heads.value_dim
    if not loader.config.is_next:
        widths = {"qkv": heads.channels, "b": heads.value_count, "a": heads.value_count, "z": values}
        return torch.cat([loader.matrix(f"{prefix}.in_proj_{name}", width, hidden) for name, width in widths.items()])

    def ungroup(name: str, widths: list[int]) -> list[Tensor]:
        """Qwen3-Next keeps each key head's share of every part together."""
        groups = loader.matrix(f"{prefix}.{name}", sum(widths), hidden).view(heads.key_count, -1, hidden)
        return [part.flatten(0, 1) for part in groups.split([width // heads.key_count for width in widths], 1)]

    *qkv, gate = ungroup("in_proj_qkvz", [keys, keys, values, values])
    return torch.cat([*qkv, *ungroup("in_proj_ba", [heads.value_count] * 2), gate])

"""Kimi Delta Attention (KDA): Gated DeltaNet with a decay for each key channel, and gates of low rank."""

import torch
from torch import Tensor

from baton.distributed.shards import head_range
from baton.kernels.deltanet import ChannelGates, Convolution, Step, convolve, delta_rule
from baton.kernels.norm.gated import gated_norm
from baton.models.base import ModelSource
from baton.models.cache_tensors import CacheTensors
from baton.models.deltanet.snapshots import Snapshots
from baton.models.glm5_next.config import Glm5NextConfig
from baton.models.layers.linear import Linear, Part


class LinearAttention:
    def __init__(self, config: Glm5NextConfig, source: ModelSource, layer: int, snapshots: Snapshots) -> None:
        prefix, read, hidden = f"{config.layer_name(layer)}.self_attn", source.weights.read, config.hidden_size
        count, width, taps = config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim
        self._process_group, self._rank = source.ranks.tensor, width  # the gates' rank is a head's width
        heads, channels = (head_range(count, each, self._process_group) for each in (1, width))

        def by_head(name: str) -> Part:
            return Part(f"{prefix}.{name}_proj", count * width, channels)

        output_gate, decay = (Part(f"{prefix}.{name}_a_proj", self._rank) for name in "gf")
        strength = Part(f"{prefix}.b_proj", count, heads)
        self._project = Linear(source, hidden, output_gate, *map(by_head, "qkv"), decay, strength)
        self._widen_output_gate, self._widen_decay = (Linear(source, self._rank, by_head(f"{name}_b")) for name in "gf")
        shape, own = (count * width, 1, taps), {0: [channels]}
        filters = [read(f"{prefix}.{name}_conv1d.weight", shape, source.dtype, std=0.5, shard=own) for name in "qkv"]
        own_heads = config.linear_heads._replace(key_count=len(heads), value_count=len(heads))
        self._convolution = Convolution(own_heads, torch.cat(filters)[:, 0].T.contiguous())
        self._decay = (
            read(f"{prefix}.A_log", (count,), torch.float32, std=0.5, shard={0: [heads]}).exp(),
            read(f"{prefix}.dt_bias", (count * width,), torch.float32, mean=-3, std=1, shard=own),
            config.linear_lower_bound,
        )
        self._gain, self._eps = read(f"{prefix}.o_norm.weight", (width,), torch.float32, mean=1), config.rms_norm_eps
        self._output = Linear(source, count * width, Part(f"{prefix}.o_proj", hidden), columns=channels)
        # Snapshots keep the decay's inputs while they are still narrow. Every rank holds all of those.
        self.fields = snapshots.layer_fields(str(layer), config.linear_heads, taps, ((1, self._rank), (count, 1)))

    def __call__(self, x: Tensor, step: Step, cache: CacheTensors) -> Tensor:
        output_gate, inputs = self._project(x).tensor_split([self._rank], 1)
        states, recent = (cache[field.name][:, 0] for field in self.fields)
        mixed, gate_inputs = convolve(inputs, self._convolution, recent, step)
        decay, strength = gate_inputs.tensor_split([self._rank], 1)
        gates = ChannelGates(strength, self._widen_decay(decay), *self._decay)
        reads = delta_rule(mixed, gates, self._convolution.heads, states, step)
        gated = gated_norm(reads, self._widen_output_gate(output_gate), self._gain, self._eps, sigmoid=True)
        return self._process_group.all_reduce(self._output(gated))

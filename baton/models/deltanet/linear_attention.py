"""The Gated DeltaNet layer."""

import torch
from torch import Tensor

from baton.distributed.shards import head_range
from baton.kernels.deltanet import Convolution, Step, convolve, delta_rule
from baton.kernels.norm.gated import gated_norm
from baton.models.cache_tensors import CacheTensors
from baton.models.deltanet.loading import Loader
from baton.models.deltanet.snapshots import Snapshots, channel_split
from baton.models.layers.linear import Linear, Part


class LinearAttention:
    def __init__(self, loader: Loader, prefix: str, label: str, snapshots: Snapshots) -> None:
        config, source, heads = loader.config, loader.source, loader.config.heads
        read, taps = source.weights.read, config.linear_conv_kernel_dim
        self._process_group = process_group = source.ranks.tensor
        keys, values = head_range(heads.key_count, 1, process_group), head_range(heads.value_count, 1, process_group)
        channels, by_head = channel_split(heads), (heads.value_count,)
        self._project = Linear(source, config.hidden_size, *_projection_parts(loader, prefix))
        shard = {0: channels.held(process_group.rank, process_group.size)}
        filters = read(f"{prefix}.conv1d.weight", (heads.channels, 1, taps), source.dtype, std=0.5, shard=shard)
        self._convolution = Convolution(
            heads._replace(key_count=len(keys), value_count=len(values)),
            filters[:, 0].T.contiguous(),
            read(f"{prefix}.A_log", by_head, torch.float32, mean=-2, std=1, shard={0: [values]}).exp(),
            read(f"{prefix}.dt_bias", by_head, torch.float32, std=0.5, shard={0: [values]}),
        )
        self._gain = read(f"{prefix}.norm.weight", (heads.value_dim,), torch.float32, mean=1, std=0.1)
        self._eps = config.rms_norm_eps
        own, output = head_range(heads.value_count, heads.value_dim, process_group), f"{prefix}.out_proj"
        self._output = Linear(
            source, heads.value_count * heads.value_dim, Part(output, config.hidden_size), columns=own
        )
        self.fields = snapshots.layer_fields(label, heads, taps, 2 * ((heads.value_count, 1),))

    def __call__(self, hidden: Tensor, step: Step, cache: CacheTensors) -> Tensor:
        heads = self._convolution.heads
        output_gate, inputs = self._project(hidden).split([heads.value_count * heads.value_dim, heads.inputs], 1)
        states, recent = (cache[field.name][:, 0] for field in self.fields)
        mixed, gates = convolve(inputs, self._convolution, recent, step)
        reads = delta_rule(mixed, gates, heads, states, step)
        return self._process_group.all_reduce(self._output(gated_norm(reads, output_gate, self._gain, self._eps)))


def _projection_parts(loader: Loader, prefix: str) -> list[Part]:
    """The output gate's rows, then those of `Heads.inputs`."""
    heads, process_group = loader.config.heads, loader.source.ranks.tensor
    qkv, gate, scalar = channel_split(heads).sections, (heads.value_count, heads.value_dim), (heads.value_count, 1)

    def part(name: str, *sections: tuple[int, int], groups: int = 1, last_first: bool = False) -> Part:
        """The rank's heads, section by section. The stored rows are `groups` runs, each with its share of them all."""
        total, offset, by_section = sum(count * width for count, width in sections), 0, []
        for count, width in sections:
            places = (divmod(head, count // groups) for head in head_range(count, 1, process_group))
            firsts = (group * total // groups + offset + within * width for group, within in places)
            by_section.append([range(first, first + width) for first in firsts])
            offset += count // groups * width
        if last_first:
            by_section.insert(0, by_section.pop())
        return Part(f"{prefix}.in_proj_{name}", total, [run for runs in by_section for run in runs])

    if not loader.config.is_next:
        return [part("z", gate), part("qkv", *qkv), part("b", scalar), part("a", scalar)]
    groups = heads.key_count  # Qwen3-Next keeps each key head's share of every section together
    return [part("qkvz", *qkv, gate, groups=groups, last_first=True), part("ba", scalar, scalar, groups=groups)]

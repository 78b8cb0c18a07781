"""The gated delta rule's launches and tile sizes."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.deltanet.rule.operands import ChannelGates
from baton.kernels.deltanet.rule.reference import delta_rule_torch
from baton.kernels.deltanet.rule.triton_kernel import delta_rule_triton
from baton.kernels.deltanet.step import Heads, Step

__all__ = ["ChannelGates", "delta_rule"]


def delta_rule(mixed: Tensor, gates: Tensor | ChannelGates, heads: Heads, states: Tensor, step: Step) -> Tensor:
    """What each token's query reads, [T, value heads, value_dim], given the results of `convolve`.

    For each token, S *= decay, then S += strength * k (v - S' k)', and it reads S' q. `states` is the snapshots' S,
    [blocks, value heads, key_dim, value_dim] in any float type: read once, advanced in float32, and rounded to store.
    """
    return (delta_rule_triton if dispatch.runs_triton(mixed) else delta_rule_torch)(mixed, gates, heads, states, step)

"""Gated DeltaNet and KDA: a short causal convolution, then the gated delta rule, both continuing from snapshots."""

from baton.kernels.deltanet.convolution import Convolution, convolve
from baton.kernels.deltanet.rule import ChannelGates, delta_rule
from baton.kernels.deltanet.step import Heads, Step

__all__ = ["ChannelGates", "Convolution", "Heads", "Step", "convolve", "delta_rule"]

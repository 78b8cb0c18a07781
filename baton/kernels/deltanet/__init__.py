"""Gated DeltaNet: a short causal convolution, then the gated delta rule, both continuing from snapshots in the pool."""

from baton.kernels.deltanet.convolution import Convolution, convolve
from baton.kernels.deltanet.rule import delta_rule
from baton.kernels.deltanet.step import Heads, Step

__all__ = ["Convolution", "Heads", "Step", "convolve", "delta_rule"]

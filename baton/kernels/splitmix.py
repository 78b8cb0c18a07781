"""SplitMix64 as a counter-based hash. Both forms take and return int64, and agree bit for bit."""

import triton
import triton.language as tl
from torch import Tensor


def splitmix_torch(state: Tensor | int, index: Tensor) -> Tensor:
    """Output number `index` of the generator that starts at `state`."""
    bits = (index.long() + 1) * _signed(0x9E3779B97F4A7C15) + state
    bits = _fold(bits, 30).mul_(_signed(0xBF58476D1CE4E5B9))
    bits = _fold(bits, 27).mul_(_signed(0x94D049BB133111EB))
    return _fold(bits, 31)


def _fold(bits: Tensor, shift: int) -> Tensor:
    # The mask makes torch's arithmetic shift a logical one.
    return (bits >> shift).bitwise_and_((1 << 64 - shift) - 1).bitwise_xor_(bits)


def _signed(value: int) -> int:
    return value - (1 << 64)


@triton.jit
def splitmix(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = (index.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15 + tl.cast(state, tl.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return (bits ^ (bits >> 31)).to(tl.int64)

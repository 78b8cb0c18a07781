"""Numbers the experts that a rank holds from zero. All others get the id after its last."""

import triton
import triton.language as tl
from torch import Tensor


def held_ids_torch(chosen: Tensor, held: range | None) -> Tensor:
    if held is None:
        return chosen
    return (chosen - held.start).where((held.start <= chosen) & (chosen < held.stop), len(held))


def bounds(held: range | None) -> tuple[int, int] | None:
    """As a kernel takes it."""
    return None if held is None else (held.start, held.stop)


@triton.jit
def held_ids(chosen: tl.tensor, HELD: tl.constexpr) -> tl.tensor:
    if HELD is not None:
        chosen = tl.where((chosen >= HELD[0]) & (chosen < HELD[1]), chosen, HELD[1]) - HELD[0]
    return chosen

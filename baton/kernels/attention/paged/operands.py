"""Where a step's sequences lie, among its tokens and in the cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Gather(NamedTuple):
    """B sequences with Q queries each, which the torch reference serves in one call."""

    tokens: Tensor  # [B * Q]
    slots: Tensor  # [B, K]
    bias: Tensor | None  # [B, 1, Q, K], -inf where a key is hidden; None for a whole sequence, which is plainly causal


@dataclass
class PagedSequences:
    """T tokens of S sequences, laid end to end, in int32 tensors. Make one for each step; its layers share it."""

    block_table: Tensor  # [rows, blocks]
    rows: Tensor  # [T]
    positions: Tensor  # [T], consecutive within a sequence
    query_starts: Tensor  # [S + 1]
    max_query: int
    max_drafts: int = 0  # a sequence of one token and up to this many more has its keys split, as a decode has
    skips_first: bool = False  # later positions do not see position 0; for steps of one query each
    window: int = 0  # if set, a query sees this many positions, its own included. Earlier blocks must not be read
    gathers: list[Gather] | None = field(default=None, init=False)  # planned by the reference, at the first layer
    tasks: Tensor | None = field(default=None, init=False)  # likewise, by the Hopper decode kernel

    def __post_init__(self) -> None:
        if self.skips_first and self.max_query > 1:
            raise ValueError("skips_first needs one query for each sequence")

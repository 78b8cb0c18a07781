"""One step's tokens, as a model sees them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class ImageRun(NamedTuple):
    """As much of one image as lies in a batch."""

    first: int  # index in the batch
    position: int  # of that token
    vectors: Tensor  # its rows of `Model.encode_image`


@dataclass(frozen=True)
class Batch:
    """T tokens of S sequences, laid end to end. Tensors are int32 and on the model's device.

    A sequence brings a chunk of prompt, one token, or one token followed by drafts, any number of which may be
    rejected. One batch may mix all three, in any order.

    Position p of a token's sequence lives in block `block_tables[group][row, p // block_tokens]`. Entries for
    positions that the group no longer needs are stale. Block 0 is scratch: padding sequences (row 0, from position 0)
    use it, and so do writes to history that is already held.

    A step without images may be captured in a CUDA graph. Then `max_query` and `max_context` are only bounds, and the
    last sequences may be empty. Kernels must therefore take their real work from `positions` and `query_starts`.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T], consecutive within a sequence
    rows: Tensor  # [T], each token's row in the block tables
    query_starts: Tensor  # [S + 1]
    max_query: int  # no sequence has more tokens in this step
    max_context: int  # every position is below this
    block_tables: dict[str, Tensor]  # by group: [rows, blocks]
    slots: dict[str, Tensor]  # by group: [T], where a token writes, as block * block_tokens + offset
    replay_floors: Tensor  # [T]; private windows hold nothing below this position
    window_floors: Tensor  # [T]; the same for every window, while `CacheSpec.rebuild_tokens` are being run
    outputs: Tensor  # [O], the tokens whose hidden states are wanted; they index the tail, if there is one
    draft_depths: Tensor | None = (
        None  # [T], k for a stream's k-th draft and 0 for any other token; None without drafts
    )
    max_drafts: int = 0  # no sequence has more drafts in this step
    is_decode: bool = False  # no sequence is a chunk of prompt, so no prefill kernel is launched, and no depth is read
    images: tuple[ImageRun, ...] = ()
    tail: Batch | None = None  # the tokens at or past their replay floor, possibly none; None when that is all
    tail_tokens: Tensor | None = None  # the tail's indices in this batch

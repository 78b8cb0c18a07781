"""What a model keeps between steps, declared as data.

Allocation, prefix reuse and transfer all derive from `CacheSpec.needed`.
"""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

ITEM_BYTES = {"uint8": 1, "float8_e4m3fn": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}
_CHECKPOINT_SPACINGS = (512, 2048, 8192)  # in tokens
_REWRITTEN_TOKENS = 32  # a chat template may spell a prompt's end differently once the reply has joined the history


def held_heads(heads: int, rank: int, ranks: int) -> range:
    """The heads that a rank holds.

    One count must divide the other. With more ranks than heads, neighbouring ranks replicate a head.
    """
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))


class Split(Struct, frozen=True):
    """How the ranks of a worker divide a field. Its axis is a row of sections, and each is divided by heads."""

    axis: int
    sections: tuple[tuple[int, int], ...]  # (heads, the width of one)

    def held(self, rank: int, ranks: int) -> list[range]:
        """The parts of the axis that a rank stores, one after another."""
        parts, offset = [], 0
        for heads, width in self.sections:
            own = held_heads(heads, rank, ranks)
            parts.append(range(offset + own.start * width, offset + own.stop * width))
            offset += heads * width
        return parts


class Field(Struct, frozen=True):
    """One tensor of a group, shaped [blocks, rows per block, *shape] when a single rank holds it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    tokens_per_row: int = 1
    split: Split | None = None  # None: every rank holds all of it

    def block_bytes(self, block_tokens: int) -> int:
        return block_tokens // self.tokens_per_row * math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def on_each_of(self, ranks: int) -> "Field":
        if self.split is None:
            return self
        axis, width = self.split.axis, sum(map(len, self.split.held(0, ranks)))
        return replace(self, shape=(*self.shape[:axis], width, *self.shape[axis + 1 :]), split=None)


class Group(Struct, frozen=True):
    """Fields that share one block table, because they are needed for equally long.

    To continue from position n, a history needs every position below n, and a window needs those from
    `n // stride * stride - lookback`. Recurrent state is a window of lookback 1 with one row per block: a snapshot of
    the latest position that a step reached in that block.
    """

    name: str
    retention: Literal["history", "window"]
    fields: tuple[Field, ...]
    lookback: int = 0
    stride: int = 1
    private: bool = False  # its content depends on where the prompt ended, so it is transferred but never a prefix hit


class CacheSpec(Struct, frozen=True):
    block_tokens: int
    groups: tuple[Group, ...]
    replay_tail: int = 0  # private groups are rebuilt from this many tokens before the prompt's end
    rebuild_tokens: int = 0  # if set, history alone is a hit: windows are rebuilt from this many tokens before its end
    # Extra tokens run before those, because the first rebuilt tokens read their predecessors' ids.
    rebuild_lead: int = 0
    indivisible_tokens: int = 0  # the longest image that a chunk must take whole
    # A prompt is cut only at multiples of this, and never before its last token alone. Recurrent state then
    # rounds alike wherever the cuts fall.
    prefill_grain: int = 1

    def on_each_of(self, ranks: int) -> "CacheSpec":
        """The declaration of what one of so many ranks stores."""
        groups = [replace(g, fields=tuple(field.on_each_of(ranks) for field in g.fields)) for g in self.groups]
        return replace(self, groups=tuple(groups))

    @property
    def rounds_state(self) -> bool:
        """Whether recurrent state rounds one way in a prompt, and another in a reply."""
        return self.prefill_grain > 1

    @property
    def overrun_tokens(self) -> int:
        """By how much a chunk that cannot be cut may exceed a step's budget."""
        return max(self.indivisible_tokens, self.prefill_grain + 1 if self.rounds_state else 0)

    def block_bytes(self, group: Group) -> int:
        return sum(field.block_bytes(self.block_tokens) for field in group.fields)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def needed(self, group: Group, position: int) -> range:
        """The indices of the blocks that a sequence needs to continue from `position`, a half-full one included."""
        first = 0 if group.retention == "history" else max(0, position // group.stride * group.stride - group.lookback)
        return range(first // self.block_tokens, self.blocks_for(position))

    def is_shared(self, group: Group) -> bool:
        """Whether prefix hits, which end on block boundaries, use the group's blocks."""
        if group.retention == "history":
            return True
        return not group.private and (group.lookback > 0 or self.block_tokens % group.stride > 0)

    def retained(self, group: Group, position: int, length: int) -> range:
        """What a sequence of `length` tokens holds at `position`: what it needs, and what a follow-up turn would."""
        first = min(position, self.anchor(length)) if self.is_shared(group) else position
        return range(self.needed(group, first).start, self.blocks_for(position))

    def anchor(self, length: int) -> int:
        """The last position from which `length` tokens may be resumed.

        A follow-up turn diverges near the end of the last prompt or reply, so this is the state worth keeping.
        """
        left = self.replay_tail + (2 if self.rounds_state else 1)
        return max(0, length - left) // self.block_tokens * self.block_tokens

    def checkpoints(self, prompt_length: int) -> list[int]:
        """Positions before a prompt's end, ever further apart, for a later prompt that leaves it earlier than that."""
        multiples = [max(0, prompt_length - 1) // spacing * spacing for spacing in _CHECKPOINT_SPACINGS]
        return [self.anchor(prompt_length - _REWRITTEN_TOKENS), *multiples]

    def restart_limit(self, length: int, prompt_length: int) -> int:
        """Like `anchor`, for a request that has already generated: private groups restart in its prompt."""
        return self.anchor(prompt_length if self.replay_tail else length)

    def replay_floor(self, prompt_length: int) -> int:
        return max(0, prompt_length - self.replay_tail) if self.replay_tail else 0

"""A step with few prompt tokens, padded to a fixed shape so that a CUDA graph can hold it.

Launching a large model's kernels from Python takes several times as long as running them on such a step.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.runner.step import PADDING, Span
from baton.engine.runner.tables import COLUMNS, Tables, aligned, output_places, split_tail, token_columns
from baton.engine.sampling.sampler import Outputs
from baton.engine.scheduler.scheduler import PROMPT_ENDS
from baton.models.batch import Batch

_SIZES = (32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 2560, 3072, 3584, 4096)


class Shape(NamedTuple):
    tokens: int
    tail_tokens: int  # of those, how many may be at or past their replay floor; 0 for a model without one
    sequences: int  # without the one that pads

    def holds(self, spans: list[Span]) -> bool:
        if any(span.scored or span.images for span in spans) or _count(spans) > self.tokens:
            return False
        return not self.tail_tokens or sum(span.tail_length for span in spans) <= self.tail_tokens

    def sections(self) -> list[int]:
        """Of its inputs: columns and starts, the same for the tail, the tail's places, and the outputs."""
        starts, tail = aligned(self.sequences + 2), self.tail_tokens
        return [COLUMNS * self.tokens, starts, COLUMNS * tail, starts, tail, aligned(self.sequences)]

    def inputs(self, spans: list[Span]) -> NDArray[np.int32]:
        tails, kept = split_tail(spans) if self.tail_tokens else ([], [])
        outputs, sections = output_places(tails if self.tail_tokens else spans), self.sections()
        parts = [*_padded(spans, self.tokens), *_padded(tails, self.tail_tokens), np.array(kept), np.array(outputs)]
        inputs, offset = np.zeros(sum(sections), np.int32), 0
        for part, size in zip(parts, sections, strict=True):
            inputs[offset : offset + len(part)] = part
            inputs[offset + len(part) : offset + size] = part[-1] if len(part) else 0  # further sequences are empty
            offset += size
        return inputs


def shapes(longest: int, sequences: int, replay_tail: int) -> list[Shape]:
    """Smallest first."""
    tail = PROMPT_ENDS * replay_tail + sequences
    sizes = [size for size in _SIZES if replay_tail <= size <= longest]
    return [
        Shape(size, replay_tail and min(size, aligned(max(tail, min(size // 4, 4 * replay_tail)))), sequences)
        for size in sizes
    ]


def run_padded(
    forward: Callable[[Batch], Tensor], tables: Tables, shape: Shape, inputs: Tensor, max_context: int
) -> Outputs:
    columns, starts, tail_columns, tail_starts, kept, outputs = inputs.split(shape.sections())
    outputs = outputs[: shape.sequences]

    def batch_of(columns: Tensor, starts: Tensor) -> Batch:
        count, resolved = len(columns) // COLUMNS, tables.resolve(columns.view(COLUMNS, -1))
        return tables.batch_from_columns(resolved, count, starts[: shape.sequences + 2], outputs, count, max_context)

    batch = batch_of(columns, starts)
    if shape.tail_tokens:
        batch = replace(batch, tail=batch_of(tail_columns, tail_starts), tail_tokens=kept)
    return Outputs.of(forward(batch), batch)


def _count(spans: list[Span]) -> int:
    return sum(len(span.tokens) for span in spans)


def _padded(spans: list[Span], tokens: int) -> list[NDArray[np.int32]]:
    spans = [*spans, PADDING._replace(tokens=[0] * (tokens - _count(spans)))]
    return [token_columns(spans, tokens).ravel(), np.cumsum([0, *(len(span.tokens) for span in spans)], dtype=np.int32)]

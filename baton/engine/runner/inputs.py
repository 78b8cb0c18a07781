"""Lays a step out as the one int32 array that its stages read: [entries, parts, columns].

A part lists tokens: all of them, those at or past their replay floor, or those whose logits are wanted. Every part
begins with the streams, so the drafting stage can rewrite all three alike. Zeros are padding.
"""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from baton.engine.runner.step import Step
from baton.engine.scheduler.buckets import Bucket

BATCH, TAIL, OUTPUTS = PARTS = range(3)
# INDEX is the token's place in the part before. START belongs to the entry's number: where that sequence begins.
TOKEN, POSITION, ROW, DEPTH, REPLAY_FLOOR, WINDOW_FLOOR, HELD, INDEX, START = COLUMNS = range(9)


def exact_bucket(step: Step, drafts: int) -> Bucket:
    """For a step that no graph holds."""
    spans, max_drafts = step.streams + step.prompts, drafts if step.width else 0
    tokens, tail = sum(len(span.tokens) for span in spans), sum(span.tail_length for span in spans)
    return Bucket(
        tokens=tokens,
        context=step.needs.context,
        tail=tail if tail < tokens else None,
        outputs=step.stream_tokens + sum(span.samples + span.scored for span in step.prompts),
        sequences=len(spans),
        max_query=max([1 + max_drafts, *(len(span.tokens) for span in step.prompts)]),
        max_drafts=max_drafts,
        is_decode=not step.needs.prompts,
    )


def lay_out(step: Step, bucket: Bucket, entries: int) -> NDArray[np.int32]:
    inputs = np.zeros((entries, len(PARTS), len(COLUMNS)), np.int32)
    batch, tail, outputs = inputs.swapaxes(0, 1)
    spans = step.streams + step.prompts
    sizes = np.array([len(span.tokens) for span in spans])
    total = sizes.sum()
    own = batch[:total]
    shared = [(span.start, span.row, 0, span.replay_floor, span.window_floor, span.held) for span in spans]
    own[:, POSITION:INDEX] = np.repeat(shared, sizes, axis=0)
    own[:, TOKEN] = np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int32, total)
    own[:, INDEX] = np.arange(total)
    own[:, POSITION] += own[:, INDEX] - np.repeat(sizes.cumsum() - sizes, sizes)
    last = own
    if bucket.tail is not None:
        last = own[own[:, POSITION] >= own[:, REPLAY_FLOOR]]
        tail[: len(last)] = last
    _close(batch, sizes, bucket.tokens)
    if bucket.tail is not None:
        sizes = np.array([span.tail_length for span in spans])
        _close(tail, sizes[sizes > 0], bucket.tail)

    prompts = list(zip(step.prompts, sizes.cumsum()[len(step.streams) :].tolist(), strict=True))
    sampled = [*range(step.stream_tokens), *(stop - 1 for span, stop in prompts if span.samples)]
    scored = [stop - len(span.tokens) + offset for span, stop in prompts for offset in range(span.scored)]
    outputs[: len(sampled)] = last[sampled]
    outputs[: len(sampled) + len(scored), INDEX] = sampled + scored
    return inputs


def _close(part: NDArray[np.int32], sizes: NDArray[np.int64], length: int) -> None:
    """Mark where sequences start. One more pads the part to `length`, and any after that are empty."""
    total = sizes.sum()
    part[total:length, POSITION] = np.arange(length - total)
    part[1 : len(sizes) + 1, START] = sizes.cumsum()
    part[len(sizes) + 1 :, START] = length

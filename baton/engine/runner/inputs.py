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
    """For a step that no graph holds. Its tokens and its tail are as many on every rank, so some ranks pad them."""
    spans, needs, max_drafts = step.streams + step.prompts, step.needs, drafts if step.width else 0
    tokens, tail = step.stream_tokens + needs.tokens, step.stream_tokens + needs.tail
    own_tokens, own_tail = sum(len(span.tokens) for span in spans), sum(span.tail_length for span in spans)
    padding = max(tokens - own_tokens, tail - own_tail)
    return Bucket(
        tokens=tokens,
        context=needs.context,
        tail=tail if tail < tokens or own_tail < own_tokens else None,
        outputs=step.stream_tokens + sum(span.samples + span.scored for span in step.prompts),
        sequences=len(spans) + -(-padding // needs.context),
        max_query=max([1 + max_drafts, min(padding, needs.context), *(len(span.tokens) for span in step.prompts)]),
        max_drafts=max_drafts,
        is_decode=not needs.prompts,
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
    _close(batch, sizes, bucket.tokens, bucket.context)
    if bucket.tail is not None:
        sizes = np.array([span.tail_length for span in spans])
        _close(tail, sizes[sizes > 0], bucket.tail, bucket.context)

    prompts = list(zip(step.prompts, sizes.cumsum()[len(step.streams) :].tolist(), strict=True))
    sampled = [*range(step.stream_tokens), *(stop - 1 for span, stop in prompts if span.samples)]
    scored = [stop - len(span.tokens) + offset for span, stop in prompts for offset in range(span.scored)]
    outputs[: len(sampled)] = last[sampled]
    outputs[: len(sampled) + len(scored), INDEX] = sampled + scored
    return inputs


def _close(part: NDArray[np.int32], sizes: NDArray[np.int64], length: int, context: int) -> None:
    """Mark where sequences start. More pad the part to `length`, each within the context, and the rest are empty."""
    total = sizes.sum()
    part[total:length, POSITION] = np.arange(length - total) % context
    part[1 : len(sizes) + 1, START] = sizes.cumsum()
    starts = part[len(sizes) :, START]
    starts[:] = np.minimum(total + np.arange(len(starts)) * context, length)

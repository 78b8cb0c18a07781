"""The fixed sizes that steps are padded to, so that each can replay a CUDA graph."""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from baton.cache.sizing import SMALL_BATCH
from baton.cache.spec import CacheSpec

PROMPT_ENDS = 2  # under bounded replay, every bucket has room for the tails of this many prompts
# Launching a large model's kernels one by one takes longer than running these, so any padding is worth it.
SHORT_SIZES = (32, *range(64, 512, 64), *range(512, 1536, 128), *range(1536, 3072, 256), 3072, 3584, 4096)
_SIZES_WITH_MORE_ROOM = (256, 512, 1024, 1536, 2048, 3072, 4096)
# A sparse model's work follows the context that a graph was captured for, which a long step would feel.
_LONG_CONTEXTS = (1 << 14, 1 << 16, 1 << 18)


class Needs(NamedTuple):
    """What a planned step holds."""

    streams: int = 0
    prompts: int = 0
    tokens: int = 0  # in those prompts
    tail: int = 0  # those of the tokens that are at or past their replay floor
    outputs: int = 0  # those of the prompts that sample
    context: int = 0  # every position is below this
    is_irregular: bool = False  # it has images or scores a prompt, which no graph does
    stream_context: int = 0  # summed over the streams
    pairs: int = 0  # of a prompt token and an earlier position


class Bucket(NamedTuple):
    """The sizes of a forward pass."""

    tokens: int
    context: int
    tail: int | None  # None runs every token through every layer
    outputs: int
    sequences: int
    max_query: int
    max_drafts: int = 0
    is_decode: bool = False


def aligned(count: int) -> int:
    """A length that puts every line of an int32 matrix on a 16-byte boundary."""
    return -(-count // 4) * 4


class Buckets:
    """Empty for an engine without graphs."""

    def __init__(self, max_length: int = 0, drafts: int = 0) -> None:
        self.stream_counts: list[int] = []
        self.for_prompts: list[Bucket] = []  # cheapest first
        self._max_length = max_length
        self._drafts = drafts

    @property
    def has_graphs(self) -> bool:
        return bool(self.stream_counts or self.for_prompts)

    def add_for_streams(self, max_running: int) -> None:
        counts = (1, 2, 4, *range(8, 64, 8), *range(64, max_running, 32))
        self.stream_counts = [*(count for count in counts if count < max_running), max_running]

    def add_for_prompts(self, spec: CacheSpec, max_running: int, step_tokens: int) -> None:
        longest, replayed = min(step_tokens, self._max_length), spec.replay_tail
        # The streams' tokens that buckets have room for. With a replay tail, that room is run through half the model.
        counts = sorted({min(max_running, SMALL_BATCH) if replayed else max_running, max_running})
        rooms = [counts[0], *([count * (1 + self._drafts) + 4 for count in counts] if self._drafts else counts[1:])]
        buckets = set()

        def add(tokens: int, context: int, streams: int, tail: int | None = None) -> None:
            if tail is None:
                tail = aligned(max(streams + PROMPT_ENDS * replayed, min(tokens // 4, 4 * replayed)))
            sequences = min(streams, max_running * 3 // 2) + 1  # with padded streams, and one that pads the rest
            room = min(tokens, tail) if replayed else None
            outputs = min(streams, tokens if room is None else room)
            buckets.add(Bucket(tokens, context, room, outputs, sequences, tokens, self._drafts))

        for size in (size for size in SHORT_SIZES if replayed <= size <= longest):
            add(size, self._max_length, rooms[0])
            for smaller, room in pairwise(rooms) if size in _SIZES_WITH_MORE_ROOM else ():
                if smaller < size:
                    add(size, self._max_length, room)
        if longest > SHORT_SIZES[-1]:
            streams = rooms[1 if self._drafts else 0]
            first, *others = sorted({min(max(each, longest), self._max_length) for each in _LONG_CONTEXTS})
            for size in (longest * eighths // 8 for eighths in range(5, 9)):
                if size > SHORT_SIZES[-1]:
                    add(size, first, streams)
            add(longest, first, streams, tail=replayed)
            add(longest, first, rooms[-1])
            for context in (first, *others):
                add(longest, context, streams)
                add(longest, context, streams, tail=0)  # the middle of a long prompt
        self.for_prompts = sorted(buckets, key=lambda each: (each.tokens, each.context, each.tail or 0, each.outputs))

    def for_streams(self, count: int, width: int) -> Bucket:
        tokens, drafts = count * (1 + width), self._drafts if width else 0
        return Bucket(tokens, self._max_length, None, tokens, count, 1 + drafts, drafts, is_decode=True)

    def padded_streams(self, needs: Needs, width: int) -> int:
        """Streams are padded to a graph of the drafter, or of a step that holds nothing else."""
        if not needs.streams or not self.stream_counts or (needs.prompts and not width):
            return needs.streams
        return self.stream_counts[bisect_left(self.stream_counts, needs.streams)]

    def choose(self, needs: Needs, width: int) -> Bucket | None:
        """None if the step is launched kernel by kernel, at its exact size."""
        streams = self.padded_streams(needs, width)
        if self.stream_counts and not needs.prompts:
            return self.for_streams(streams, width)
        own = streams * (1 + width)
        tokens = own + needs.tokens
        for bucket in () if needs.is_irregular else self.for_prompts:
            if bucket.tokens > max(SHORT_SIZES[-1], tokens * 5 // 4):
                break
            has_tail_room = bucket.tail is None or own + needs.tail <= bucket.tail
            has_places = own + needs.outputs <= bucket.outputs and streams + needs.prompts < bucket.sequences
            if tokens <= bucket.tokens and needs.context <= bucket.context and has_tail_room and has_places:
                return bucket
        return None

    def round_down(self, tokens: int, stream_tokens: int) -> int:
        """The most prompt tokens up to `tokens` that fill a bucket beside the streams. Padding costs what tokens do."""
        if not self.for_prompts or tokens > self.for_prompts[-1].tokens:
            return tokens
        rooms = (each.tokens - stream_tokens for each in self.for_prompts if stream_tokens < each.outputs)
        return max((room for room in rooms if room <= tokens), default=tokens)

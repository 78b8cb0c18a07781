"""Runs a model without the engine, on scattered blocks of a poisoned cache."""

import itertools
import random
from dataclasses import replace

import torch

from baton.models.batch import Batch, ImageRun
from baton.models.cache_tensors import CacheTensors

POISON = 0xFF  # NaN in every float format that the cache uses


class DirectRunner:
    def __init__(self, model, device, sequences=4, max_length=512, ranks=1):
        self.model, self.device, self.spec = model, device, model.cache_spec.on_each_of(ranks)
        width = self.spec.blocks_for(max_length)
        blocks = 1 + sequences * width
        self.cache = CacheTensors(self.spec, {group.name: blocks for group in self.spec.groups}, device)
        self.tables = {}
        for seed, group in enumerate(self.spec.groups):
            self.cache.arenas[group.name].fill_(POISON)
            scattered = random.Random(seed).sample(range(1, blocks), blocks - 1)
            self.tables[group.name] = self._ints([0] * width + scattered).view(-1, width)
        self.lengths = [0] * sequences
        self.floors = [0] * sequences
        self.window_floors = [0] * sequences
        self.held = [0] * sequences  # history below this is read, but not written
        self.images = [[] for _ in range(sequences)]

    def step(self, chunks, speculative=False):
        """Append {sequence: tokens}. Returns the logits of every token at or past its floor, in order.

        `speculative` is the sequences whose tokens after the first are drafts, or True for all. To reject drafts,
        lower `lengths` afterwards.
        """
        spans = {seq: (self.lengths[seq], list(tokens)) for seq, tokens in chunks.items()}
        drafting = set(chunks if speculative is True else speculative or ())
        batch = self.batch(spans, drafting)
        kept = (batch.positions >= batch.replay_floors).nonzero().flatten().int()
        if len(kept) < len(batch.tokens):
            tails = {}
            for seq, (start, tokens) in spans.items():
                skipped = max(0, self.floors[seq] - start)
                if skipped < len(tokens):
                    tails[seq] = (start + skipped, tokens[skipped:])
            tail = self.batch(tails, drafting)
            batch = replace(batch, tail=tail, tail_tokens=kept, outputs=tail.outputs)
        for seq, tokens in chunks.items():
            self.lengths[seq] += len(tokens)
        with torch.inference_mode():
            return self.model.forward(batch, self.cache)

    def draft(self, anchors):
        """Greedy drafts after {sequence: its newest token}: tokens [S, k], logits [S, k, V] and confidence."""
        seen = []

        def choose(logits, depth):
            assert depth == len(seen)
            seen.append(logits.clone())
            return logits.argmax(-1).int()

        batch = self.batch({seq: (self.lengths[seq], [token]) for seq, token in anchors.items()})
        with torch.inference_mode():
            tokens, confidence = self.model.drafter.draft(batch, self.cache, choose)
        return tokens, torch.stack(seen, 1), confidence

    def batch(self, spans, drafting=()):
        """The batch for {sequence: (first position, tokens)}."""

        def each_token(values):
            return self._ints([values[seq] for seq, (_, tokens) in spans.items() for _ in tokens])

        sizes = [len(tokens) for _, tokens in spans.values()]
        starts = [0, *itertools.accumulate(sizes)]
        positions = self._ints([start + i for start, tokens in spans.values() for i in range(len(tokens))])
        rows, size = each_token(range(1, len(self.lengths) + 1)), self.spec.block_tokens
        slots = {}
        for group in self.spec.groups:
            writes = positions >= (each_token(self.held) if group.retention == "history" else 0)
            slots[group.name] = self.tables[group.name][rows, positions // size] * writes * size + positions % size
        depths = [i * (seq in drafting) for seq, (_, tokens) in spans.items() for i in range(len(tokens))]
        return Batch(
            tokens=self._ints([token for _, tokens in spans.values() for token in tokens]),
            positions=positions,
            rows=rows,
            query_starts=self._ints(starts),
            max_query=max(sizes, default=0),
            max_context=max((start + len(tokens) for start, tokens in spans.values()), default=0),
            block_tables=self.tables,
            slots=slots,
            replay_floors=each_token(self.floors),
            window_floors=each_token(self.window_floors),
            outputs=self._ints(range(sum(sizes))),
            draft_depths=self._ints(depths) if drafting else None,
            max_drafts=max(depths, default=0),
            is_decode=all(seq in drafting for seq in spans),
            images=tuple(self._image_runs(spans, starts)),
        )

    def _image_runs(self, spans, offsets):
        for (seq, (start, tokens)), offset in zip(spans.items(), offsets, strict=False):
            for image in self.images[seq]:
                first, stop = max(start, image.start), min(start + len(tokens), image.stop)
                if first < stop:
                    vectors = self.model.encode_image(image)[first - image.start : stop - image.start]
                    yield ImageRun(offset + first - start, first, vectors)

    def _ints(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

"""Runs a model without the engine, on scattered blocks of a poisoned cache."""

import itertools
import random
from dataclasses import replace

import torch

from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors

POISON = 0xFF  # NaN in every float format that the cache uses


class DirectRunner:
    def __init__(self, model, device, sequences=4, max_length=512):
        self.model, self.device, self.spec = model, device, model.cache_spec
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

    def step(self, chunks):
        """Append {sequence: tokens}. Returns the logits of every token at or past its floor, in order."""
        spans = {seq: (self.lengths[seq], list(tokens)) for seq, tokens in chunks.items()}
        batch = self.batch(spans)
        kept = (batch.positions >= batch.replay_floors).nonzero().flatten().int()
        if len(kept) < len(batch.tokens):
            tails = {}
            for seq, (start, tokens) in spans.items():
                skipped = max(0, self.floors[seq] - start)
                if skipped < len(tokens):
                    tails[seq] = (start + skipped, tokens[skipped:])
            tail = self.batch(tails)
            batch = replace(batch, tail=tail, tail_tokens=kept, outputs=tail.outputs)
        for seq, tokens in chunks.items():
            self.lengths[seq] += len(tokens)
        with torch.inference_mode():
            return self.model.forward(batch, self.cache)

    def batch(self, spans):
        """The batch for {sequence: (first position, tokens)}."""
        sizes = [len(tokens) for _, tokens in spans.values()]
        positions = self._ints([start + i for start, tokens in spans.values() for i in range(len(tokens))])
        rows = self._ints([seq + 1 for seq, (_, tokens) in spans.items() for _ in tokens])
        size = self.spec.block_tokens
        return Batch(
            tokens=self._ints([token for _, tokens in spans.values() for token in tokens]),
            positions=positions,
            rows=rows,
            query_starts=self._ints([0, *itertools.accumulate(sizes)]),
            max_query=max(sizes, default=0),
            max_context=max((start + len(tokens) for start, tokens in spans.values()), default=0),
            block_tables=self.tables,
            slots={
                name: table[rows, positions // size] * size + positions % size for name, table in self.tables.items()
            },
            replay_floors=self._ints([self.floors[seq] for seq, (_, tokens) in spans.items() for _ in tokens]),
            outputs=self._ints(range(sum(sizes))),
        )

    def _ints(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

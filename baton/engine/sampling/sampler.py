"""A step's last stage: draw each sequence's next token, and accept the drafts that equal what was drawn."""

from bisect import bisect_left

import numpy as np
import torch
from torch import Tensor

from baton.engine.runner.copies import upload
from baton.engine.runner.graphs import Graphs
from baton.engine.runner.inputs import DEPTH, OUTPUTS
from baton.engine.runner.tables import Tables
from baton.engine.sampling.masks import Masker, Masks, mask_threads
from baton.kernels.sampling import SamplingTables, draw, sample
from baton.models.base import Choose
from baton.models.batch import Batch


class Sampler:
    """The noise for a token depends on the seed and its position alone."""

    def __init__(self, tables: Tables, graphs: Graphs, outputs: int, vocab_size: int) -> None:
        device = tables.inputs.device
        self.tables = SamplingTables(len(tables.newest) - 1, vocab_size, device)
        self.logits = torch.zeros((outputs, vocab_size), device=device)
        self.masker = Masker(outputs, vocab_size, mask_threads())
        self._outputs, self._newest, self.graphs = tables.inputs[:, OUTPUTS], tables.newest, graphs
        self._masks = torch.zeros((outputs, -(-vocab_size // 32)), dtype=torch.int32, device=device)
        self._drawn = torch.zeros((outputs, 3), dtype=torch.int32, device=device)
        self._sizes: list[int] = []

    def capture_graphs(self) -> None:
        most = len(self.logits)
        self._sizes = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        for size in reversed(self._sizes):
            self.graphs.capture(self._sample, size)

    def padded(self, outputs: int) -> int:
        outputs = min(outputs, len(self.logits))
        return self._sizes[bisect_left(self._sizes, outputs)] if self._sizes else outputs

    def chooser(self, anchors: Batch) -> Choose:
        """A drafter draws with the noise that the model's own logits will get, which makes a match likelier."""
        temperature, seeds = (
            each.index_select(0, anchors.rows) for each in (self.tables.temperature, self.tables.seeds)
        )
        return lambda logits, depth: sample(logits, temperature, seeds, anchors.positions + (depth + 1))

    def set_masks(self, masks: Masks) -> None:
        places, uploaded = upload(self._masks.device, np.array(masks.outputs, np.int64), masks.bits)
        self._masks.index_copy_(0, places, uploaded)

    def draw(self, outputs: int) -> Tensor:
        """For each of the step's first outputs: its token, whether that is kept, and its draft depth."""
        self.graphs.run(self._sample, self.padded(outputs))
        return self._drawn[:outputs].clone()

    def _sample(self, size: int) -> None:
        outputs = self._outputs[:size]
        drawn = draw(self.logits[:size], outputs, self.tables, self._masks, self._newest)
        torch.cat([drawn, outputs[:, DEPTH, None]], 1, out=self._drawn[:size])

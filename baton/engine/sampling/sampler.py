"""Draws each sequence's next token, and accepts the drafts that equal what was drawn."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.engine.runner.copies import Download, upload
from baton.engine.runner.step import NewRow
from baton.engine.runner.tables import Tables
from baton.engine.sampling.nudging import apply_nudges
from baton.engine.scheduler.plan import Chunk, Outcome
from baton.engine.scheduler.sequence import Sequence, State
from baton.kernels.sampling import drop_unlikely, sample, truncate
from baton.models.base import Choose
from baton.models.batch import Batch
from baton.sampling import Logprobs, Sample


class Round(NamedTuple):
    drafts: Tensor  # [S, k]
    counts: Tensor  # [S]: how many of them were run
    starts: Tensor  # [S]: each anchor's place in the outputs


class Outputs(NamedTuple):
    """Logits, with the row and position of the token that gave each."""

    logits: Tensor
    rows: Tensor
    positions: Tensor
    round: Round | None = None

    @classmethod
    def of(cls, logits: Tensor, batch: Batch) -> "Outputs":
        last = batch.tail or batch
        return cls(logits, last.rows.index_select(0, batch.outputs), last.positions.index_select(0, batch.outputs))


class Sampler:
    """Holds each row's settings. The noise for a token depends on the seed and its position alone."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._floats = torch.zeros((3, rows + 1), device=device)  # temperature, top_p, min_p
        self._integers = torch.zeros((2, rows + 1), dtype=torch.int64, device=device)  # seed, top_k

    def start(self, new_rows: list[NewRow]) -> None:
        settings = [each.sampling for each in new_rows]
        rows, floats, integers = upload(
            self._floats.device,
            np.array([each.row for each in new_rows], np.int64),
            np.array([(each.temperature, each.top_p, each.min_p) for each in settings], np.float32).T,
            np.array([(each.seed, min(each.top_k, self._vocab_size)) for each in settings], np.int64).T,
        )
        self._floats[:, rows], self._integers[:, rows] = floats, integers

    def chooser(self, anchors: Batch) -> Choose:
        """A drafter draws with the noise that the model's own logits will get, which makes a match likelier."""
        temperature, seeds = (table[0].index_select(0, anchors.rows) for table in (self._floats, self._integers))
        return lambda logits, depth: sample(logits, temperature, seeds, anchors.positions + (depth + 1))

    def draw(self, logits: Tensor, rows: Tensor, positions: Tensor, sequences: list[Sequence]) -> Tensor:
        """The tokens at `positions`."""
        temperature, top_p, min_p = self._floats.index_select(1, rows)
        seeds, top_k = self._integers.index_select(1, rows)
        random = [sequence.sampling for sequence in sequences if sequence.sampling.temperature]
        if any(each.top_k or each.top_p < 1 for each in random):
            logits = truncate(logits, temperature, top_k, top_p)
        if any(each.min_p for each in random):
            logits = drop_unlikely(logits, temperature, min_p)
        return sample(logits, temperature, seeds, positions)


class PendingStep:
    """A launched step. Its tokens are drawn at once, unless a sequence is steered by those before them."""

    def __init__(self, chunks: list[Chunk], outputs: Outputs, sampler: Sampler, tables: Tables) -> None:
        self._sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        self._sampler, self._tables, self._device = sampler, tables, outputs.logits.device
        self._outputs: Outputs | None = outputs
        self._score_prompts(chunks, outputs.logits[len(self._sequences) :])
        self._steered = any(sequence.steering for sequence in self._sequences)
        self._download = Download(self._device, *((outputs.round or ()) if self._steered else ()))
        if not self._steered:
            self._draw(outputs)

    @property
    def is_drawn(self) -> bool:
        return self._outputs is None

    def advance(self) -> bool:
        """Call it once the previous step has been committed. Returns whether `result` is ready."""
        if self._outputs is not None and (self._outputs.round is None or self._download.ready()):
            self._draw(self._outputs)
        return self.is_drawn and self._download.ready()

    def result(self) -> Outcome:
        scores = _logprobs(self._scores.result(), self._score_counts) if self._score_counts else []
        if not self._sequences:
            return Outcome([], scores)
        drawn, *rest = self._download.result()
        zeros = [0] * len(drawn)
        drafted, accepted, *columns = rest if len(drawn[0]) > 1 else (zeros, zeros, *rest)
        samples = []
        for index, sequence in enumerate(self._sequences):
            kept, top = accepted[index] + 1, sequence.sampling.top_logprobs
            logprobs = [] if top is None else _logprobs([column[index] for column in columns], [top] * kept)
            samples.append(Sample(drawn[index][:kept], logprobs, drafted[index], accepted[index]))
        return Outcome(samples, scores)

    def _score_prompts(self, chunks: list[Chunk], logits: Tensor) -> None:
        scoring = [chunk for chunk in chunks if chunk.scored]
        self._score_counts = [c.sequence.sampling.prompt_logprobs or 0 for c in scoring for _ in range(c.scored)]
        if scoring:
            following = [t for c in scoring for t in c.sequence.tokens[c.start + 1 : c.start + 1 + c.scored]]
            targets = upload(self._device, np.array(following, np.int64))[0].clamp(max=logits.shape[1] - 1)
            self._scores = Download(self._device, *_measure(logits, targets, max(self._score_counts)))

    @torch.no_grad()
    def _draw(self, outputs: Outputs) -> None:
        self._outputs, count = None, len(self._sequences)
        if not count:
            return
        used = slice(None if outputs.round else count)
        logits, rows, positions = outputs.logits[used], outputs.rows[used], outputs.positions[used] + 1
        steered = self._steer(logits) if self._steered else logits
        tokens = self._sampler.draw(steered, rows, positions, self._sequences)
        tops = [top for sequence in self._sequences if (top := sequence.sampling.top_logprobs) is not None]
        measures = _measure(logits, tokens.long(), max(tops)) if tops else []
        if outputs.round is None:
            self._tables.set_newest(rows, tokens, positions)
            self._download = Download(self._device, *(each[:, None] for each in (tokens, *measures)))
            return
        drafts, counts, starts = (each[:count] for each in outputs.round)
        depths = torch.arange(drafts.shape[1] + 1, device=self._device)
        places = (starts[:, None] + depths).clamp(max=len(tokens) - 1)
        drawn = tokens[places]
        accepted = ((drawn[:, :-1] == drafts) & (depths[:-1] < counts[:, None])).cumprod(1).sum(1)
        last = starts + accepted
        self._tables.set_newest(rows[last], tokens[last], positions[last])
        self._download = Download(self._device, drawn, counts, accepted, *(each[places] for each in measures))

    def _steer(self, logits: Tensor) -> Tensor:
        count = len(self._sequences)
        drafts, counts, starts = self._download.result() or ([[]] * count, [0] * count, range(count))
        return apply_nudges(
            logits,
            [
                (starts[index] + depth, nudge, sequence.sampling.repetition_penalty)
                for index, sequence in enumerate(self._sequences)
                if sequence.steering and sequence.state is State.RUNNING
                for depth, nudge in enumerate(sequence.steering.nudges(drafts[index][: counts[index]]))
            ],
        )


def _measure(logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    logprobs = logits.log_softmax(-1)
    best = logprobs.topk(min(top, logits.shape[1]))
    return [logprobs.gather(1, tokens[:, None])[:, 0], best.indices, best.values]


def _logprobs(measures: list[Any], tops: list[int]) -> list[Logprobs]:
    return [
        Logprobs(chosen, ids[:top], values[:top]) for top, chosen, ids, values in zip(tops, *measures, strict=False)
    ]

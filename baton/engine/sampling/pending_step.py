"""A launched step, until its tokens and log-probabilities are on the host."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.engine.runner.copies import Download, upload
from baton.engine.runner.inputs import DEPTH, TOKEN
from baton.engine.runner.step import Step
from baton.engine.sampling.masks import Constrained
from baton.engine.sampling.sampler import Sampler
from baton.engine.scheduler.plan import Outcome, Plan
from baton.engine.scheduler.sequence import Sequence, State
from baton.kernels.logprobs import logprobs
from baton.sampling import Logprobs, Sample


class PendingStep:
    """Its tokens are drawn at once, unless a grammar's mask must wait for the tokens before them."""

    def __init__(
        self, plan: Plan, step: Step, sampler: Sampler, logits: Tensor | None, drafts: Download | None
    ) -> None:
        self._sequences = [chunk.sequence for chunk in plan.chunks if chunk.samples]
        self._streams, self._stream_outputs = len(plan.streams), step.stream_tokens
        self._outputs = step.stream_tokens + len(self._sequences) - len(plan.streams)
        self._sampler, self._drafts, self._device = sampler, drafts, sampler.logits.device
        self._errors: dict[Sequence, tuple[int, str]] = {}
        scoring = [chunk for chunk in plan.prompts if chunk.scored]
        self._score_tops = [c.sequence.job.sampling.prompt_logprobs or 0 for c in scoring for _ in range(c.scored)]
        if scoring and logits is not None:
            following = [t for c in scoring for t in c.sequence.tokens[c.start + 1 : c.start + 1 + c.scored]]
            targets = upload(self._device, np.array(following, np.int32))[0].clamp(max=logits.shape[1] - 1)
            self._scores = Download(self._device, *_measure(logits[self._outputs :], targets, self._score_tops))
        self.is_drawn = False
        if not any(sequence.grammar for sequence in self._sequences):
            self._draw()

    def advance(self) -> bool:
        """Call it once the previous step has been committed. Returns whether `result` is ready."""
        if not self.is_drawn and (self._drafts is None or self._drafts.ready()):
            self._apply_grammars()
            self._draw()
        return self.is_drawn and self._download.ready()

    def result(self) -> Outcome:
        scores = _logprobs(self._scores.result(), self._score_tops) if self._score_tops else []
        if not (downloaded := self._download.result()):
            return Outcome([], scores)
        (tokens, kept, depths), *measures = downloaded
        samples: list[Sample | str] = []
        for sequence, (first, stop) in zip(self._sequences, self._places(depths), strict=True):
            count, top = sum(kept[first:stop]), sequence.job.sampling.top_logprobs
            if sequence in self._errors and self._errors[sequence][0] < count:
                samples.append(self._errors[sequence][1])
                continue
            reported = [] if top is None else _logprobs([each[first:stop] for each in measures], [top] * count)
            samples.append(Sample(tokens[first : first + count], reported, stop - first - 1, count - 1))
        return Outcome(samples, scores)

    def _places(self, depths: list[int]) -> list[tuple[int, int]]:
        """Each sampling sequence's range of outputs. Padded streams lie between the real ones and the prompts."""
        starts = [place for place in range(self._stream_outputs) if not depths[place]]
        streams = list(pairwise([*starts, self._stream_outputs]))[: self._streams]
        return streams + [(place, place + 1) for place in range(self._stream_outputs, self._outputs)]

    def _apply_grammars(self) -> None:
        if self._drafts:
            entries = self._drafts.result()[0]
            tokens, places = [each[TOKEN] for each in entries], self._places([each[DEPTH] for each in entries])
        else:
            tokens, places = [], self._places([0] * self._stream_outputs)
        constrained = [
            Constrained(sequence, first, tokens[first + 1 : stop])
            for sequence, (first, stop) in zip(self._sequences, places, strict=True)
            if sequence.grammar and sequence.state is State.RUNNING
        ]
        masks = self._sampler.masker.compute(constrained)
        self._errors = masks.errors
        if masks.outputs:
            self._sampler.set_masks(masks)

    @torch.no_grad()
    def _draw(self) -> None:
        self.is_drawn, wanted = True, []
        if self._sequences:
            drawn = self._sampler.draw(self._outputs)
            tops = [top for each in self._sequences if (top := each.job.sampling.top_logprobs) is not None]
            measures = _measure(self._sampler.logits[: self._outputs], drawn[:, 0], tops) if tops else []
            wanted = [drawn.T, *measures]
        self._download = Download(self._device, *wanted)


def _measure(logits: Tensor, tokens: Tensor, tops: list[int]) -> list[Tensor]:
    return list(logprobs(logits, tokens, min(max(tops), logits.shape[1])))


def _logprobs(measures: list[Any], tops: list[int]) -> list[Logprobs]:
    return [
        Logprobs(chosen, ids[:top], values[:top]) for top, chosen, ids, values in zip(tops, *measures, strict=False)
    ]

"""Draws each sequence's next token."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.engine.device import Download, upload
from baton.engine.plan import Sample
from baton.kernels.sample import sample, truncate
from baton.sampling import Logprobs, Sampling


class Draw(NamedTuple):
    sampling: Sampling
    row: int
    position: int  # of the token to be drawn; with the seed, it alone fixes the noise


class PendingSamples:
    """One step's samples, on their way from the device."""

    def __init__(self, logits: Tensor, draws: list[Draw], last_tokens: Tensor) -> None:
        self._top_counts = [draw.sampling.top_logprobs for draw in draws]
        results = []
        if draws:
            tokens, rows = _draw(logits, draws)
            last_tokens[rows] = tokens
            results = [tokens, *self._logprobs(logits, tokens)]
        self._download = Download(logits.device, *results)

    def ready(self) -> bool:
        return self._download.ready()

    def result(self) -> list[Sample]:
        tokens, *logprobs = self._download.result() or [[]]
        if not logprobs:
            return [Sample(token, None) for token in tokens]
        return [
            Sample(token, None if count is None else Logprobs(chosen, ids[:count], values[:count]))
            for token, count, chosen, ids, values in zip(tokens, self._top_counts, *logprobs, strict=True)
        ]

    def _logprobs(self, logits: Tensor, tokens: Tensor) -> list[Tensor]:
        counts = [count for count in self._top_counts if count is not None]
        if not counts:
            return []
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(max(counts), logits.shape[1]))
        return [logprobs.gather(1, tokens.long()[:, None])[:, 0], top.indices, top.values]


def _draw(logits: Tensor, draws: list[Draw]) -> tuple[Tensor, Tensor]:
    settings = [draw.sampling for draw in draws]
    temperature, top_p, top_k, seeds, positions, rows = upload(
        logits.device,
        np.array([each.temperature for each in settings], np.float32),
        np.array([each.top_p for each in settings], np.float32),
        np.array([min(each.top_k, logits.shape[1]) for each in settings], np.int32),
        np.array([each.seed for each in settings], np.int64),
        np.array([draw.position for draw in draws], np.int32),
        np.array([draw.row for draw in draws], np.int64),
    )
    if any(each.temperature > 0 and (each.top_k or each.top_p < 1) for each in settings):
        logits = truncate(logits, temperature, top_k, top_p)
    return sample(logits, temperature, seeds, positions), rows

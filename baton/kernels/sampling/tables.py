"""What the sampler knows of each request, in device tables with a row for each."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.sampling import Sampling

# A token's entry in `SamplingTables.usage` is two flags, and above them how often the reply holds the token.
IS_STOP = 1
IN_PROMPT = 2
COUNT_SHIFT = 2


class SamplingTables:
    """Each row's settings and token counts, on the device. Row 0 is padding."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._floats = torch.zeros((6, rows + 1), device=device)
        self.temperature, self.top_p, self.min_p, self.repetition, self.presence, self.frequency = self._floats
        self._integers = torch.zeros((5, rows + 1), dtype=torch.int64, device=device)
        # `first_stop` is the first position that may hold a stop token.
        self.seeds, self.top_k, self.first_stop, self.penalized, self.has_grammar = self._integers
        # Only the `penalized` rows of these two are ever written or read.
        self.usage = torch.empty((rows + 1, vocab_size), dtype=torch.int32, device=device)
        self.bias = torch.empty((rows + 1, vocab_size), device=device)

    def start(self, new: list[tuple[int, Sampling, Sequence[int], int]]) -> None:
        """Takes (row, sampling, the tokens so far, prompt length) for each new request. Never waits for the device."""
        if not new:
            return
        floats, integers, usage, bias = [], [], {}, {}
        for row, sampling, tokens, prompt_length in new:
            penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
            bars_stops = sampling.min_tokens > 0 and len(sampling.stop_token_ids) > 0
            penalized = penalties != (1, 0, 0) or len(sampling.logit_bias) > 0 or bars_stops
            top_k = sampling.top_k if sampling.top_k < self._vocab_size else 0
            first_stop = prompt_length + sampling.min_tokens
            floats.append((sampling.temperature, sampling.top_p, sampling.min_p, *penalties))
            integers.append((sampling.seed, top_k, first_stop, penalized, bool(sampling.grammar)))
            if penalized:
                usage[row] = self._usage_entries(sampling, tokens, prompt_length)
                biases = dict(sampling.logit_bias)
                bias[row] = np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)
        rows = self._upload(np.array([row for row, *_ in new], np.int64))
        self._floats.index_copy_(1, rows, self._upload(np.array(floats, np.float32)).T)
        self._integers.index_copy_(1, rows, self._upload(np.array(integers, np.int64)).T)
        if usage:
            self._replace_rows(self.usage, usage)
            self._replace_rows(self.bias, bias)

    def _usage_entries(self, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> tuple[NDArray, NDArray]:
        usage = np.bincount(self._in_vocabulary(tokens[prompt_length:]), minlength=self._vocab_size) << COUNT_SHIFT
        usage[self._in_vocabulary(sampling.stop_token_ids)] |= IS_STOP
        if sampling.repetition_penalty != 1:
            usage[self._in_vocabulary(tokens[:prompt_length])] |= IN_PROMPT
        ids = np.flatnonzero(usage != 0)
        return ids, usage[ids].astype(np.int32)

    def _in_vocabulary(self, tokens: Sequence[int]) -> NDArray:
        """An image's positions hold ids past the vocabulary."""
        ids = np.asarray(tokens, np.int64)
        return ids[ids < self._vocab_size]

    def _replace_rows(self, table: Tensor, entries: dict[int, tuple[NDArray, NDArray]]) -> None:
        """`entries` has the token ids and the values for each row. The rest of those rows becomes zero."""
        places = np.concatenate([row * self._vocab_size + ids for row, (ids, _) in entries.items()])
        values = np.concatenate([values for _, values in entries.values()])
        table.index_fill_(0, self._upload(np.array(list(entries), np.int64)), 0)
        table.view(-1).index_copy_(0, self._upload(places), self._upload(values))

    def _upload(self, array: NDArray) -> Tensor:
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host

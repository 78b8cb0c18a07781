"""Chooses how many drafts to verify, from the acceptance and the step times seen so far."""

from itertools import accumulate
from operator import mul

from baton.sampling import Sample

_PROBE_EVERY = 32  # steps; the others use the width that looks best
_FADE = 0.99  # of the rounds seen, at each step
_PRIOR_ROUNDS, _PRIOR_ACCEPTED = 0.5, 0.35  # hopeful, so that a depth of which little is known gets tried
_TIME_WEIGHT = 0.2


def widths(drafts: int, shorten: bool) -> list[int]:
    """Each has CUDA graphs of its own. Width 0 does not draft at all."""
    return sorted({0, min(1, drafts), (drafts + 1) // 2, drafts} if shorten else {0, drafts})


class DraftBudget:
    def __init__(self, drafts: int, shorten: bool) -> None:
        self.widest = drafts
        self._widths = widths(drafts, shorten)
        self._adapts = shorten and drafts > 0
        self._rounds = [0.0] * drafts  # by depth: those that accepted the drafts before it, and tried this one
        self._accepted = [0.0] * drafts
        self._seconds: dict[tuple[int, int], float] = {}  # by (batch size's bit length, width)
        self._steps = 0

    def width(self, batch: int) -> int:
        if not self._adapts:
            return self.widest
        seconds = [self._seconds.get((batch.bit_length(), width)) for width in self._widths]
        seen = zip(self._accepted, self._rounds, strict=True)
        chances = [(accepted + _PRIOR_ACCEPTED) / (rounds + _PRIOR_ROUNDS) for accepted, rounds in seen]
        tokens = list(accumulate(accumulate(chances, mul, initial=1.0)))
        rates = [tokens[width] / cost if cost else 0 for width, cost in zip(self._widths, seconds, strict=True)]
        best = rates.index(max(rates))
        neighbours = [place for place in (best + 1, best - 1) if 0 <= place < len(rates)]
        for place in (best, *neighbours):
            if not rates[place]:
                return self._widths[place]
        probes, since_probe = divmod(self._steps + 1, _PROBE_EVERY)
        return self._widths[best if since_probe else neighbours[probes % len(neighbours)]]

    def record(self, width: int, samples: list[Sample], seconds: float) -> None:
        """A step in which every sequence was decoding."""
        if not self._adapts:
            return
        self._steps += 1
        key = len(samples).bit_length(), width
        known = self._seconds.get(key, seconds)
        # Steps are held up now and then, but never sped up.
        self._seconds[key] = min(seconds, known + _TIME_WEIGHT * (min(seconds, 2 * known) - known))
        self._rounds, self._accepted = ([_FADE * count for count in each] for each in (self._rounds, self._accepted))
        for sample in samples:
            for depth in range(min(sample.drafted, sample.accepted + 1)):
                self._rounds[depth] += 1
                self._accepted[depth] += depth < sample.accepted

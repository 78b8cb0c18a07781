"""Chooses how many drafts to verify, from the acceptance and the step times seen so far."""

from itertools import accumulate
from operator import mul

from baton.engine.scheduler.plan import Outcome, Plan
from baton.sampling import Sample

_PROBE_EVERY = 32  # steps; the others use the width that looks best
_FADE = 0.99  # of the rounds seen, at each step
_PRIOR_ROUNDS, _PRIOR_ACCEPTED = 0.5, 0.35  # hopeful, so that a depth of which little is known gets tried
_TIME_WEIGHT = 0.2


class DraftBudget:
    def __init__(self, drafts: int, shorten: bool) -> None:
        self.widest = drafts
        self.adapts = shorten and drafts > 0
        # Each has CUDA graphs of its own. Width 0 does not draft at all.
        self.widths = sorted({0, min(1, drafts), (drafts + 1) // 2, drafts} if shorten else {0, drafts})
        self._rounds = [0.0] * drafts  # by depth: those that accepted the drafts before it, and tried this one
        self._accepted = [0.0] * drafts
        self._seconds: dict[tuple[int, int], float] = {}  # of steps without prompts, by (streams' bit length, width)
        self._steps = 0

    def width(self, streams: int, prompt_s: float = 0.0) -> int:
        """The width that gives the most tokens a second. `prompt_s` is what prompts will add to the step anyway."""
        seconds = [self._seconds.get((streams.bit_length(), width)) for width in self.widths]
        seen = zip(self._accepted, self._rounds, strict=True)
        chances = [(accepted + _PRIOR_ACCEPTED) / (rounds + _PRIOR_ROUNDS) for accepted, rounds in seen]
        tokens = list(accumulate(accumulate(chances, mul, initial=1.0)))
        rates = [tokens[w] / (cost + prompt_s) if cost else 0 for w, cost in zip(self.widths, seconds, strict=True)]
        if not rates[-1] and (prompt_s or not any(rates)):
            return self.widest
        best = rates.index(max(rates))
        if prompt_s:  # such a step is not timed, so trying another width would teach nothing
            return self.widths[best]
        neighbours = [place for place in (best + 1, best - 1) if 0 <= place < len(rates)]
        if untimed := [place for place in neighbours if not rates[place]]:
            return self.widths[untimed[0]]
        probes, since_probe = divmod(self._steps + 1, _PROBE_EVERY)
        return self.widths[best if since_probe else neighbours[probes % len(neighbours)]]

    def record(self, plan: Plan, outcome: Outcome, seconds: float) -> None:
        if not self.adapts or not plan.streams:
            return
        if not plan.needs.prompts:
            self._steps += 1
            key = len(plan.streams).bit_length(), plan.width
            known = self._seconds.get(key, seconds)
            # Steps are held up now and then, but never sped up.
            self._seconds[key] = min(seconds, known + _TIME_WEIGHT * (min(seconds, 2 * known) - known))
        self._rounds, self._accepted = ([_FADE * count for count in each] for each in (self._rounds, self._accepted))
        for sample in (each for each in outcome.samples if isinstance(each, Sample)):
            for depth in range(min(sample.drafted, sample.accepted + 1)):
                self._rounds[depth] += 1
                self._accepted[depth] += depth < sample.accepted

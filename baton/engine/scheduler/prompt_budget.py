"""How much prompt a step may hold."""

from baton.engine.scheduler.buckets import PROMPT_ENDS, Buckets
from baton.engine.scheduler.sequence import Sequence


def scored_tokens(step_tokens: int) -> int:
    """The most in a step that scores a prompt, since each takes a row of logits."""
    return -(-step_tokens // 2)


class PromptBudget:
    """A step's prompts get what its streams leave of `step_tokens`, and at least half.

    A prompt can lower that for any step that holds it: by being scored, or by the router's `chunk_tokens`, which paces
    it so that the streams beside it stay within their gap target.
    """

    def __init__(self, step_tokens: int, buckets: Buckets, has_replay_tail: bool) -> None:
        self.step_tokens = step_tokens
        self.kept_for_streams = 0  # under attention DP, a step is padded for the streams of whichever rank has most
        self._buckets = buckets
        self._limits_prompts = has_replay_tail and bool(buckets.for_prompts)
        self._stream_tokens = self._limit = self._tokens = self._prompts = 0
        self._pauses_paced = False

    def begin_step(self, stream_tokens: int, has_new_stream: bool) -> None:
        # A stream that joined during a step with a prompt would otherwise wait out two of them for its second token.
        self._pauses_paced = has_new_stream and self._prompts > 0
        self._stream_tokens = stream_tokens = max(stream_tokens, self.kept_for_streams)
        self._limit = max(self.step_tokens - stream_tokens, -(-self.step_tokens // 2))
        self._tokens = self._prompts = 0

    @property
    def is_untouched(self) -> bool:
        return not self._prompts

    def allowance(self, sequence: Sequence, is_alone: bool) -> int:
        return self._limit_with(sequence, is_alone) - self._tokens

    def take(self, sequence: Sequence, is_alone: bool, tokens: int) -> None:
        self._limit = self._limit_with(sequence, is_alone)
        self._tokens += tokens
        self._prompts += 1

    def _limit_with(self, sequence: Sequence, is_alone: bool) -> int:
        limit = min(self._limit, scored_tokens(self.step_tokens)) if sequence.scores_prompt else self._limit
        if sequence.chunk_tokens is None or is_alone:
            return limit
        would_leave_graphs = self._limits_prompts and self._prompts >= PROMPT_ENDS
        if self._pauses_paced or (would_leave_graphs and sequence.chunk_tokens < self.step_tokens):
            return 0
        return min(limit, self._buckets.round_down(sequence.chunk_tokens, self._stream_tokens))

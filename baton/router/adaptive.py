"""The policy that sets each request's limit from what the workers have measured."""

from baton.messages import Pace
from baton.router.policy import Policy, Rule
from baton.router.situation import Situation

_HEADROOM = 0.1  # of the gap target, for the work between steps and for delivery, which workers do not time
_SMALLEST_CHUNK = 16


class Adaptive(Policy):
    """A decode worker takes what it can answer sooner, in chunks that keep its other streams within the gap target."""

    def rule(self, situation: Situation) -> Rule:
        decode, remote_s = situation.decode, situation.remote_s()
        if decode.pace is None or remote_s is None:
            return Rule(self.settings.max_local_prefill_tokens, "unmeasured", "unmeasured")
        chunk = self._chunk_tokens(situation, decode.pace)
        if chunk is None and decode.requests:
            return Rule(0, "nothing_to_transfer", "protects_streams")
        one_step = chunk if chunk and decode.requests else decode.step_tokens
        harmless = max(0, one_step - decode.queued_tokens)
        limit = max(harmless, self._sooner_up_to(situation, decode.pace, one_step, remote_s))
        local_reason = "short_suffix" if situation.uncached <= harmless else "sooner_locally"
        return Rule(limit, local_reason, "long_suffix", chunk_tokens=chunk)

    def _chunk_tokens(self, situation: Situation, pace: Pace) -> int | None:
        """The most that a step can hold within the gap target. None if a prompt would break a target that is met."""
        decode, gap_s = situation.decode, self.settings.gap_ms / 1000
        if decode.decode_step_s > gap_s:
            return decode.step_tokens
        allowed_s = gap_s * (1 - _HEADROOM) / (1 + 2 * pace.error)
        spare_s = allowed_s - pace.step_s - min(decode.requests, decode.max_running) * pace.decode_s
        tokens = min(int(spare_s / max(pace.token_s_at(situation.length), 1e-9)), decode.step_tokens)
        return tokens if tokens >= _SMALLEST_CHUNK else None

    def _sooner_up_to(self, situation: Situation, pace: Pace, chunk: int, remote_s: float) -> int:
        decode = situation.decode
        step_s = pace.step_s + min(decode.requests, decode.max_running) * pace.decode_s
        token_s = max(pace.token_s_at(situation.length - situation.uncached / 2) + step_s / chunk, 1e-9)
        return max(0, int(remote_s / token_s) - decode.queued_tokens)

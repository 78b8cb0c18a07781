"""The policy that sets each request's limit from what the workers have measured."""

import math

from baton.messages import Pace
from baton.router.policy import Policy, Rule
from baton.router.situation import Situation, Stream

_HEADROOM = 0.1  # of a target, for the work between steps and for delivery, which workers do not time
_SMALLEST_CHUNK = 16
_GAPS_PER_STALL = 100  # the gap target is for a request's 99th percentile
_PATIENCE = 4  # first-token targets' worth of backlog, past which prefill workers count as overrun


class Adaptive(Policy):
    """A decode worker takes what saves time in all, as long as its other requests stay within their targets.

    A prompt that would miss the first-token target anyway lets those that can still meet it go first.
    """

    def rule(self, situation: Situation) -> Rule:
        decode, prefill, remote_s = situation.decode, situation.prefill, situation.remote_s()
        has_streams = decode.requests > decode.filling or any(decode.siblings)
        if decode.pace is None or prefill.pace is None or remote_s is None:
            spares_streams = has_streams and prefill.backlog_tokens <= prefill.step_tokens
            return Rule(0 if spares_streams else self.settings.max_local_prefill_tokens, "unmeasured", "unmeasured")
        is_late = remote_s * 1000 > self.settings.first_token_ms
        is_at_risk = remote_s > _safely_within(self.settings.first_token_ms, prefill.pace)
        backlog_s = prefill.backlog_tokens * prefill.pace.token_s_at(situation.length / 2)
        chunk = self._unnoticed_chunk(situation, decode.pace)
        step = chunk if chunk and decode.batch else decode.step_tokens
        step_s = _step_s(situation, decode.pace, step)

        # How many steps the decode worker may spend on prompts, those that it already has included.
        harmless, sooner = 1 if chunk or not has_streams else 0, remote_s / step_s
        if is_late and backlog_s * 1000 > _PATIENCE * self.settings.first_token_ms:
            steps, reason = max(sooner, backlog_s / step_s), "prefill_overrun"
        elif chunk and not is_at_risk and not _saves_time_in_all(situation, decode.pace, step, remote_s):
            harmless, steps, reason = 0, 0, "short_suffix"
        elif chunk:  # a near tie goes to the worker that has nothing else to do
            steps, reason = sooner * (1 - _HEADROOM), "sooner_locally"
        elif is_at_risk:  # a stall may also meet a request that is yet to come, so it is only to rescue this one
            in_time = int(_safely_within(self.settings.first_token_ms, decode.pace) / step_s)
            steps, reason = min(in_time, self._stalls_to_spare(situation.streams())), "sooner_locally"
        else:
            steps, reason = 0, "short_suffix"
        taken = decode.queued_tokens / step if chunk else math.ceil(decode.queued_tokens / step)
        limit, needed = max(0, int((max(harmless, steps) - taken) * step)), taken + situation.uncached / step

        is_held_back = not harmless and needed <= max(1, sooner)
        remote_reason = "late_anyway" if is_late else "protects_streams" if is_held_back else "long_suffix"
        local_reason = "short_suffix" if needed <= harmless else reason
        return Rule(limit, local_reason, remote_reason, chunk_tokens=chunk, yields=is_late)

    def _unnoticed_chunk(self, situation: Situation, pace: Pace) -> int | None:
        """The most that a step can hold within the gap target. None if any prompt would stall the streams."""
        decode = situation.decode
        if decode.decode_step_s * 1000 > self.settings.gap_ms:
            return decode.step_tokens  # the target is missed anyway
        allowed_s = _safely_within(self.settings.gap_ms, pace)
        spare_s = allowed_s - _step_s(situation, pace, 0)
        tokens = min(int(spare_s / max(pace.token_s_at(situation.length), 1e-9)), decode.step_tokens)
        return tokens if tokens >= _SMALLEST_CHUNK and pace.shortest_s <= allowed_s else None

    def _stalls_to_spare(self, streams: list[Stream]) -> float:
        """How many slow steps would push no stream past a target that it can still meet."""
        spares = (
            (
                (stream.reply_tokens / stream.tokens_per_step - 1) // _GAPS_PER_STALL - stream.stalls,
                stream.tokens_left / stream.tokens_per_step,
            )
            for stream in streams
            if stream.first_token_s * 1000 <= self.settings.first_token_ms
        )
        return min((spare for spare, gaps_left in spares if 0 <= spare < gaps_left), default=math.inf)


def _safely_within(target_ms: float, pace: Pace) -> float:
    """The longest estimate, in seconds, that is still likely to meet a target."""
    return target_ms / 1000 * (1 - _HEADROOM) / (1 + 2 * pace.error)


def _saves_time_in_all(situation: Situation, pace: Pace, step: int, remote_s: float) -> bool:
    """Whether the request would gain more by running locally than the streams beside it would lose between them."""
    decode, steps = situation.decode, math.ceil(situation.uncached / step)
    local_s = steps * _step_s(situation, pace, math.ceil(situation.uncached / steps))
    lost_s = decode.affected * (local_s - steps * decode.decode_step_s)
    return not decode.affected or local_s + lost_s <= remote_s


def _step_s(situation: Situation, pace: Pace, tokens: int) -> float:
    token_s = pace.token_s_at(situation.length - situation.uncached / 2)
    return max(pace.step_s + situation.decode.batch * pace.decode_s + tokens * token_s, 1e-6)

"""Divides a memory budget among the cache groups."""

from baton.cache.spec import CacheSpec, Group
from baton.errors import ConfigError

# Cached windows cost far more per position than history, so their share of the spare memory is capped.
_CACHED_WINDOW_SHARE = 0.25
# Past this, bookkeeping on the host outweighs what a small model gains from more cache.
_MAX_BLOCKS = 1 << 18

_SHORT_HISTORY = 512  # tokens
_BATCH_SHARE = 0.4  # of the memory that weights leave, at most, for what the places of a default batch reserve
_LARGER_BATCHES = 256, 128
SMALL_BATCH = 64


def default_max_running(spec: CacheSpec, budget: int, place_bytes: int, draft_reach: int) -> int:
    """For a GPU. A place takes its windows, a short history, and `place_bytes` outside the cache."""

    def reserved(count: int) -> int:
        blocks = {
            group: _working_blocks(spec, group, count, 0, draft_reach)
            if group.retention == "window"
            else count * spec.blocks_for(_SHORT_HISTORY)
            for group in spec.groups
        }
        return count * place_bytes + sum(each * spec.block_bytes(group) for group, each in blocks.items())

    return next((count for count in _LARGER_BATCHES if reserved(count) <= _BATCH_SHARE * budget), SMALL_BATCH)


def fills_beside_a_full_batch(max_running: int) -> int:
    """So that a sequence is ready when a place in the batch comes free."""
    return max(1, max_running // 4)


def block_counts(
    spec: CacheSpec, budget: int, *, max_running: int, step_tokens: int, draft_reach: int, max_tokens: int | None
) -> dict[str, int]:
    """Blocks for each group, scratch block included."""
    histories = [group for group in spec.groups if group.retention == "history"]
    windows = [group for group in spec.groups if group.retention == "window"]
    shared_windows = [group for group in windows if spec.is_shared(group)]

    def size(groups: list[Group]) -> int:
        return sum(spec.block_bytes(group) for group in groups)

    counts = {group.name: 1 + _working_blocks(spec, group, max_running, step_tokens, draft_reach) for group in windows}
    working = sum(counts[group.name] * spec.block_bytes(group) for group in windows)
    spare = budget - working
    for_windows = int(spare * _CACHED_WINDOW_SHARE) if shared_windows else 0
    history_blocks = min((spare - for_windows) // size(histories) - 1, _MAX_BLOCKS)
    if history_blocks < 1:
        raise ConfigError(
            f"memory_fraction leaves {max(budget, 0) / 2**20:.0f} MiB for the cache, which needs more than "
            f"{(working + 2 * size(histories)) / 2**20:.0f} MiB; raise it, or lower max_running or step_tokens"
        )
    if max_tokens is not None:
        history_blocks = min(history_blocks, spec.blocks_for(max_tokens))
    for group in shared_windows:
        counts[group.name] += min(for_windows // size(shared_windows), history_blocks)
    return counts | {group.name: 1 + history_blocks for group in histories}


def _working_blocks(spec: CacheSpec, group: Group, max_running: int, step_tokens: int, draft_reach: int) -> int:
    """What running and filling sequences can pin at once, with two steps in flight."""
    span = group.lookback + group.stride + 2 * draft_reach + (spec.replay_tail if spec.is_shared(group) else 0)
    per_sequence = spec.blocks_for(span) + 2  # the span starts inside a block, and expiry waits for a full one
    return (max_running + fills_beside_a_full_batch(max_running)) * per_sequence + 2 * spec.blocks_for(
        step_tokens + spec.overrun_tokens
    )

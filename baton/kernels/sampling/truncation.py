"""Top-k, top-p and min-p in Triton, without a sort. One program handles one output.

All three keep a prefix of the tokens ranked by logit, and by lower id among equals. Top-k's bound is found by
bisection. Top-p needs no bound: the token with the best score is the answer if little enough mass ranks above it, and
otherwise the answer is among the tokens above it. Each rejection leaves a random share of the mass, so few are needed.

Consecutive tokens form groups, and a pass reads only the groups that can matter, going by three summaries of each: its
largest logit, its best score, and the logit that has that score. Every sum has a fixed order, so an output's token
does not depend on the rest of the batch.
"""

import math

import triton
import triton.language as tl

from baton.kernels.sampling.scores import perturb

GROUP = tl.constexpr(32)  # tokens; one cache line of logits
SUMMARIES = tl.constexpr(3)
_MAXIMUM, _BEST_SCORE, _BEST_LOGIT = (tl.constexpr(index) for index in range(SUMMARIES.value))
_CHUNK = tl.constexpr(128)  # groups that a pass reads at a time
_NOISE_CHUNK = tl.constexpr(64)  # the same where the pass makes noise, which is costly and wanted for few groups
_LOWEST_KEY = tl.constexpr(-0x7F800000)  # the key of the lowest finite float32
_LOG2_E = tl.constexpr(math.log2(math.e))
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def summarize_groups(
    summaries: tl.tensor, logits: tl.tensor, scores: tl.tensor, GROUPS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Writes the summaries of a tile's groups. `summaries` points to its first in an array [SUMMARIES, GROUPS]."""
    logits = tl.reshape(logits, (TILE // GROUP, GROUP))
    scores = tl.reshape(scores, (TILE // GROUP, GROUP))
    best_scores = tl.max(scores, 1)
    places = summaries + tl.arange(0, TILE // GROUP)
    tl.store(places + _MAXIMUM * GROUPS, tl.max(logits, 1))
    tl.store(places + _BEST_SCORE * GROUPS, best_scores)
    tl.store(places + _BEST_LOGIT * GROUPS, tl.max(tl.where(scores == best_scores[:, None], logits, float("-inf")), 1))


@triton.jit
def truncated_token(
    logits: tl.tensor,
    summaries: tl.tensor,
    groups: tl.tensor,
    temperature: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The token with the best score among those that truncation keeps, or 0 if all logits are -inf.

    `logits` points to GROUPS whole groups with no NaN. `groups` is room for a list of group numbers.
    """
    NONE: tl.constexpr = GROUPS * GROUP  # past every id, so all tokens with a logit rank above (that logit, NONE)
    maxima = _load_summary(summaries, _MAXIMUM, GROUPS, LANES)
    top = tl.max(maxima, 0)
    low = tl.full((), _LOWEST_KEY, tl.int64)
    if top_k > 0:
        high = _to_key(top) + 1
        low = _bracket_from_maxima(maxima, top_k, low, high)
        low = _kth_largest(logits, groups, _list_groups(groups, maxima >= _from_key(low), LANES), top_k, low, high)
    bound = _from_key(low)
    logit = bound
    if min_p > 0:
        logit = tl.maximum(bound, top + temperature * tl.log(min_p))

    scale = _LOG2_E / tl.maximum(temperature, _SMALLEST_NORMAL)
    token = tl.full((), NONE, tl.int32)
    limit = tl.zeros((), tl.float64)
    rejected = top > float("-inf")
    while rejected:
        is_first = token == NONE
        rival = _best_above(logits, summaries, groups, logit, token, temperature, seed, position, GROUPS, LANES)
        token = tl.where(rival == NONE, token, rival)
        rejected = (rival != NONE) & (top_p < 1)
        if rejected:
            logit = tl.load(logits + token)
            # Only the first pass needs the mass of all that top-k keeps.
            reaches = _load_summary(summaries, _MAXIMUM, GROUPS, LANES) >= tl.where(is_first, bound, logit)
            count = _list_groups(groups, reaches, LANES)
            total, mass = _masses(logits, groups, count, bound, logit, token, top, scale)
            limit = tl.where(is_first, top_p.to(tl.float64) * total.to(tl.float64), limit)
            rejected = mass.to(tl.float64) >= limit
    return tl.where(token == NONE, 0, token)


@triton.jit
def _load_summary(summaries: tl.tensor, INDEX: tl.constexpr, GROUPS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    return tl.load(summaries + INDEX * GROUPS + lanes, lanes < GROUPS, float("-inf"))


@triton.jit
def _list_groups(groups: tl.tensor, wanted: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Writes in order the numbers of the wanted groups, and returns their count."""
    tl.debug_barrier()  # other warps may still be reading the previous list
    tl.store(groups + tl.cumsum(wanted.to(tl.int32), 0) - 1, tl.arange(0, LANES), wanted)
    tl.debug_barrier()
    return tl.sum(wanted.to(tl.int32), 0)


@triton.jit
def _load_chunk(
    logits: tl.tensor, groups: tl.tensor, first: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The ids and logits [CHUNK, GROUP] of the listed groups from `first` on, with -inf past the list."""
    places = first + tl.arange(0, CHUNK)[:, None]
    ids = tl.load(groups + places, places < count, 0) * GROUP + tl.arange(0, GROUP)[None, :]
    return ids, tl.load(logits + ids, places < count, float("-inf"))


@triton.jit
def _ranks_above(logits: tl.tensor, ids: tl.tensor, logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (logits > logit) | ((logits == logit) & (ids < token))


@triton.jit
def _best_above(
    logits: tl.tensor,
    summaries: tl.tensor,
    groups: tl.tensor,
    logit: tl.tensor,
    token: tl.tensor,
    temperature: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The best-scoring token that ranks above (`logit`, `token`), or GROUPS * GROUP if there is none."""
    group_scores = _load_summary(summaries, _BEST_SCORE, GROUPS, LANES)
    best_logits = _load_summary(summaries, _BEST_LOGIT, GROUPS, LANES)
    # A group's best token that ranks above sets a score which the answer reaches, and which few groups do.
    qualifies = _ranks_above(best_logits, tl.arange(0, LANES), logit, token // GROUP)
    to_reach = tl.max(tl.where(qualifies, group_scores, float("-inf")), 0)
    wanted = (group_scores >= to_reach) & (_load_summary(summaries, _MAXIMUM, GROUPS, LANES) >= logit)

    best_scores = tl.full((_NOISE_CHUNK, GROUP), float("-inf"), tl.float32)
    best_ids = tl.full((_NOISE_CHUNK, GROUP), GROUPS * GROUP, tl.int32)
    count = _list_groups(groups, wanted, LANES)
    for first in range(0, count, _NOISE_CHUNK):
        ids, values = _load_chunk(logits, groups, first, count, _NOISE_CHUNK)
        scores = perturb(values, temperature, seed, position, ids)
        better = _ranks_above(values, ids, logit, token) & (scores > best_scores)
        best_scores = tl.where(better, scores, best_scores)
        best_ids = tl.where(better, ids, best_ids)
    return tl.min(tl.where(best_scores == tl.max(best_scores), best_ids, GROUPS * GROUP))


@triton.jit
def _masses(
    logits: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    logit: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The mass of the listed tokens that reach `bound`, and of those that rank above (`logit`, `token`)."""
    totals = tl.zeros((_CHUNK, GROUP), tl.float32)
    above = tl.zeros((_CHUNK, GROUP), tl.float32)
    for first in tl.range(0, count, _CHUNK, num_stages=5):  # one program may stream a whole row, so it reads ahead
        ids, values = _load_chunk(logits, groups, first, count, _CHUNK)
        masses = tl.exp2((values - top) * scale)
        totals += tl.where(values >= bound, masses, 0.0)
        above += tl.where(_ranks_above(values, ids, logit, token), masses, 0.0)
    return tl.sum(totals), tl.sum(above)


@triton.jit
def _to_key(value: tl.tensor) -> tl.tensor:
    """An integer that orders as the float32 does. It is int64, so that differences of keys cannot overflow."""
    bits = value.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    bits = key.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _bracket_from_maxima(maxima: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A key near the k-th largest logit and not above it: if k groups reach a value, at least k tokens do."""
    while high - low > 1 << 16:
        middle = (low + high) >> 1
        enough = tl.sum((maxima >= _from_key(middle)).to(tl.int32), 0) >= k
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle)
    return low


@triton.jit
def _kth_largest(
    logits: tl.tensor, groups: tl.tensor, count: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """A key in [low, high) that just the k largest logits and their ties reach; `low` if fewer than k reach that."""
    while high - low > 1:
        middle = (low + high) >> 1
        lower = (low + middle) >> 1
        upper = (middle + high) >> 1
        reach_lower = tl.zeros((_CHUNK, GROUP), tl.int32)
        reach_middle = tl.zeros((_CHUNK, GROUP), tl.int32)
        reach_upper = tl.zeros((_CHUNK, GROUP), tl.int32)
        for first in range(0, count, _CHUNK):
            _, values = _load_chunk(logits, groups, first, count, _CHUNK)
            reach_lower += (values >= _from_key(lower)).to(tl.int32)
            reach_middle += (values >= _from_key(middle)).to(tl.int32)
            reach_upper += (values >= _from_key(upper)).to(tl.int32)
        low, high = _narrow(low, high, lower, tl.sum(reach_lower), k)
        low, high = _narrow(low, high, middle, tl.sum(reach_middle), k)
        low, high = _narrow(low, high, upper, tl.sum(reach_upper), k)
    return low


@triton.jit
def _narrow(low: tl.tensor, high: tl.tensor, cut: tl.tensor, reach: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, ...]:
    """The bracket, given that `reach` logits reach `cut`. A cut that exactly k reach closes it."""
    return tl.where(reach >= k, cut, low), tl.where(reach <= k, tl.minimum(high, cut), high)

"""What the kernels do differently for KDA, whose decay d is a vector over the key channels.

D[i, j] = d[i] / d[j] then lies inside the products Q K' and K K'. Folding it into their operands as d Q and K / d would
overflow. So a chunk is halved again and again, and the pairs that lie across a cut split their decay at that cut, which
leaves each side a factor of at most 1.
"""

import triton
import triton.language as tl

from baton.kernels.deltanet.convolution.triton_kernel import softplus

_FORGETS_ALL = tl.constexpr(-100.0)  # a log decay below this has the same effect, and might not fit float16


@triton.jit
def log_decays(inputs: tl.tensor, rate: tl.tensor, bias: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """As `ChannelGates` defines them."""
    shifted = inputs.to(tl.float32) + bias
    return -rate * softplus(shifted) if FLOOR is None else FLOOR * tl.sigmoid(rate * shifted)


@triton.jit
def _decay_over(chosen: tl.tensor, log_decay: tl.tensor) -> tl.tensor:
    """For each row of `chosen` [tokens, tokens], the decay over the tokens that it marks."""
    return tl.exp(tl.dot(chosen.to(log_decay.dtype), log_decay, input_precision="ieee"))


@triton.jit
def decayed_products(
    query: tl.tensor, key: tl.tensor, log_decay: tl.tensor, decayed: tl.tensor, whole: tl.tensor, OPERAND: tl.constexpr
) -> tl.tuple:
    """lower(D Q K') and strictly_lower(D K K'). It stores d Q, d K and D[-1] K in `decayed`, and d[-1] in `whole`."""
    TILE: tl.constexpr = key.shape[0]
    KEY_DIM: tl.constexpr = key.shape[1]
    later, earlier, lanes = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :], tl.arange(0, KEY_DIM)
    tl.store(whole + lanes, tl.exp(tl.sum(log_decay, 0)))
    # Log decays all have one sign, so their sums keep float16's relative precision.
    log_decay = tl.maximum(log_decay, _FORGETS_ALL).to(OPERAND)
    decayed += later * KEY_DIM + lanes[None, :]
    decay = _decay_over(earlier <= later, log_decay)
    tl.store(decayed, query * decay)
    tl.store(decayed + TILE * KEY_DIM, key * decay)
    tl.store(decayed + 2 * TILE * KEY_DIM, key * _decay_over(earlier > later, log_decay))

    scores = tl.where(later == earlier, tl.dot(query, key.T, input_precision="ieee"), 0)
    overlaps, half = tl.zeros((TILE, TILE), tl.float32), 1
    while half < TILE:
        cut = later // (2 * half) * (2 * half) + half - 1  # the last token before the cut
        factor = _decay_over((earlier > tl.minimum(later, cut)) & (earlier <= tl.maximum(later, cut)), log_decay)
        near_query, near_key = (query * factor).to(key.dtype), (key * factor).to(key.dtype)
        across = (later > cut) & (earlier <= cut) & (earlier > cut - half)
        scores = tl.where(across, tl.dot(near_query, near_key.T, input_precision="ieee"), scores)
        overlaps = tl.where(across, tl.dot(near_key, near_key.T, input_precision="ieee"), overlaps)
        half *= 2
    return scores, overlaps

"""The delta rule in plain torch, which also serves on a CPU. `chunked` has the algebra.

Each sequence is cut wherever it leaves a snapshot, and round r runs every sequence's piece r as one padded batch.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.deltanet.rule.operands import ChannelGates
from baton.kernels.deltanet.step import Heads, Span, Step

_LONGEST_PIECE = 32  # in longer pieces, the summed log decays of a fast-decaying head lose too much precision


def delta_rule_torch(mixed: Tensor, gates: Tensor | ChannelGates, heads: Heads, states: Tensor, step: Step) -> Tensor:
    spans, size, device = step.host_spans, step.block_tokens, mixed.device
    gates = _activate(gates) if isinstance(gates, ChannelGates) else gates.mT
    out = mixed.new_zeros(len(step.positions), heads.value_count, heads.value_dim)
    pieces = {sequence: _cut(span, size) for sequence, span in enumerate(spans) if span.stop > span.start}
    # Longest first, so that finished sequences drop off the end.
    active = sorted(pieces, key=lambda sequence: -len(pieces[sequence]))
    sources = torch.tensor([spans[sequence].source for sequence in active], device=device)
    state = states.index_select(0, sources.clamp(min=0)).float()
    state[sources < 0] = 0
    for turn in range(len(pieces[active[0]])):
        active = [sequence for sequence in active if turn < len(pieces[sequence])]
        width = max(len(pieces[sequence][turn]) for sequence in active)
        rows, saves = [], []
        places: list[int] = []  # of the reads that are wanted, in the padded batch
        tokens: list[int] = []
        for place, sequence in enumerate(active):
            span, piece = spans[sequence], pieces[sequence][turn]
            token = span.token + piece.start - span.start
            row, skipped = token + (sequence + 1) * step.max_drafts, max(0, span.start - piece.start)
            rows.append([*range(row, row + len(piece))] + [-1] * (width - len(piece)))
            places += range(place * width + skipped, place * width + len(piece))
            tokens += range(token + skipped, token + len(piece))
            targets = step.host_targets[sequence].items()
            saves += [(place, block) for index, block in targets if min((index + 1) * size, span.certain) == piece.stop]
        padded = torch.tensor(rows, device=device)
        padding, state = (padded < 0)[:, :, None], state[: len(active)]
        piece_gates = gates[padded].masked_fill(padding[..., None], 0)
        reads = _run_piece(mixed[padded].float().masked_fill(padding, 0), piece_gates, heads, state)
        out[torch.tensor(tokens, device=device)] = reads.flatten(0, 1)[torch.tensor(places, device=device)].to(
            out.dtype
        )
        for place, block in saves:
            states[block] = state[place]
    return out


def _activate(gates: ChannelGates) -> Tensor:
    """[rows, heads, 1 + key_dim]: a strength, then the log decays."""
    rate, shifted = gates.rate[:, None], (gates.decay_inputs + gates.bias).unflatten(1, (len(gates.rate), -1))
    log_decays = -rate * F.softplus(shifted) if gates.floor is None else gates.floor * (rate * shifted).sigmoid()
    return torch.cat([gates.strength_inputs.float().sigmoid()[:, :, None], log_decays], 2)


def _cut(span: Span, block_tokens: int) -> list[range]:
    size = min(block_tokens, _LONGEST_PIECE)
    inner = range((span.start // size + 1) * size, span.certain, size)
    edges = sorted({span.start - span.replayed, *inner, span.certain, span.stop})
    return [range(*bounds) for bounds in itertools.pairwise(edges)]


def _run_piece(mixed: Tensor, gates: Tensor, heads: Heads, state: Tensor) -> Tensor:
    """Advance `state` [S, heads, key_dim, value_dim] in place, and return the reads [S, tokens, heads, value_dim]."""
    key_width = heads.key_count * heads.key_dim
    directions = mixed[..., : 2 * key_width].unflatten(2, (2, heads.key_count, -1)).permute(0, 3, 2, 1, 4).flatten(2, 3)
    directions = directions.repeat_interleave(heads.value_count // heads.key_count, 1)  # queries, then keys
    key = directions[:, :, mixed.shape[1] :]
    value = mixed[..., 2 * key_width :].unflatten(2, (heads.value_count, -1)).transpose(1, 2)
    strength, log_decay = gates.transpose(1, 2).tensor_split([1], 3)  # one decay for a head, or one for each channel
    log_decay = log_decay.cumsum(2)
    decay = log_decay.exp()
    between = (log_decay[:, :, :, None] - log_decay[:, :, None]).clamp(max=0).exp()  # [S, heads, i, j, 1 or key_dim]
    paired = directions.unflatten(2, (2, -1))
    read, recalled = ((paired * decay[:, :, None]).flatten(2, 3) @ state).chunk(2, 2)
    if between.shape[4] == 1:
        products = paired @ key[:, :, None].mT * between[:, :, None, :, :, 0]
    else:
        products = torch.einsum("shpic,shijc->shpij", paired, between * key[:, :, None])
    scores, overlaps = products.tril().unbind(2)
    written = strength * (value - recalled)
    if mixed.shape[1] > 1:
        written = torch.linalg.solve_triangular(strength * overlaps, written, upper=False, unitriangular=True)
    state *= decay[:, :, -1:].mT
    state.flatten(0, 1).baddbmm_((key * between[:, :, -1]).mT.flatten(0, 1), written.flatten(0, 1))
    return (read + scores @ written).transpose(1, 2)

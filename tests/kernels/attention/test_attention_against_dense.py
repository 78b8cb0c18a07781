"""Sparse and latent attention against float64 attention with a mask over each sequence's rows in logical order."""

import pytest
import torch

from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.latent import Queries
from baton.kernels.attention.latent.reference import latent_attention_torch
from baton.kernels.attention.latent.triton_kernel import latent_attention_triton
from baton.kernels.attention.sparse.reference import sparse_attention_torch
from baton.kernels.attention.sparse.triton_kernel import sparse_attention_triton
from baton.kernels.kv_cache.row_formats import FP4_E8M0, FP8_FLOAT, FP8_WITH_TAIL
from baton.kernels.kv_cache.slot_lists import Pages, span_slots
from baton.kernels.kv_cache.slot_lists.triton_kernel import window_slots_triton
from tests.support.packed_rows import random_rows, rotary, split_among

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # relative, for each token
WINDOW, LIST_WIDTH, SELECTED = 128, 512, 70
# (sequence, position, its image span), as a ragged batch.
TOKENS = [(0, 0, None), (0, 1, (1, 40)), (1, 254, None), (1, 255, (255, 635)), (1, 600, (255, 635)), (2, 699, None)]
LENGTHS = [41, 636, 700]
# More tokens than a GPU has multiprocessors, so that one program meets lists of many lengths.
CROWD = [(sequence, at, None) for sequence, length in enumerate(LENGTHS) for at in range(0, length, 4)]


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


class Store:
    """Each sequence's rows, on blocks of a poisoned store. `rows[s, j]` is what row j holds, and zero past the end."""

    def __init__(self, tokens, lengths, block, ratio, descending, *row_form):
        device, width = row_form[-1], -(-max(lengths) // block)
        block_rows, self.spacing = max(1, block // ratio), max(1, ratio // block)
        count = len(lengths) * width
        table = (count - (torch.arange(count) if descending else torch.randperm(count))).view(-1, width).to(device)
        lasts = torch.arange(ratio - 1, max(lengths), ratio, device=device)  # the token that ends each row
        slots = table[:, lasts // block] * block_rows + lasts % block // ratio
        self.slots = slots.masked_fill(lasts >= torch.tensor(lengths, device=device)[:, None], -1)
        self.cached = random_rows((count + 1) * block_rows, self.slots[self.slots >= 0], *row_form)
        self.rows = self.cached.read(self.slots).double()
        sequences, positions = torch.tensor([each[:2] for each in tokens], device=device).int().T.contiguous()
        self.pages = Pages(table.int(), sequences, positions, block_rows)
        self.finished = lasts <= positions[:, None]

    def choose(self, count):
        """A random selection among each token's finished rows: its mask, and its list."""
        best = (torch.rand_like(self.finished, dtype=torch.float32) + self.finished).topk(count).indices
        mask = torch.zeros_like(self.finished).scatter(1, best, True) & self.finished
        slots = self.slots[self.pages.sequences].masked_fill(~mask, -1).gather(1, best)
        return mask, Listed(self.cached, slots.int())


def turn(x, table, positions, sign=1):
    turns = torch.view_as_complex(table[positions].double().unflatten(1, (-1, 2)))[:, None]
    tail = torch.view_as_complex(x[..., -table.shape[1] :].unflatten(2, (-1, 2)).contiguous())
    turned = torch.view_as_real(tail * (turns if sign > 0 else turns.conj())).flatten(2)
    return torch.cat([x[..., : -table.shape[1]], turned], 2)


def assert_near(outputs, expected):
    errors, sizes = (outputs.double() - expected).flatten(1).norm(dim=1), expected.flatten(1).norm(dim=1)
    assert (errors <= TOLERANCES[outputs.dtype] * sizes).all(), errors / sizes


def check_sparse(device, dtype, ratio, block, descending, listed, heads, width, formats, splits, far=0, tokens=TOKENS):
    torch.manual_seed(0)
    tokens, lengths = ([*tokens, (3, far, None)], [*LENGTHS, far + 1]) if far else (tokens, LENGTHS)
    originals = Store(tokens, lengths, block, 1, descending, width, formats[0], dtype, device)
    positions, sequences, table = originals.pages.positions, originals.pages.sequences, rotary(max(lengths), 64, device)
    spans = torch.tensor([(listed and span) or (at, at) for _, at, span in tokens], device=device).int()
    firsts, lasts = torch.minimum(spans[:, 0], positions - WINDOW + 1).clamp(min=0), spans[:, 1]
    if listed:
        slots = span_slots(originals.pages, firsts, lasts, LIST_WIDTH)
        slots[(slots < 0).cumsum(1) > 1] = 0  # past the first negative entry, stale ones that lead to poison
        window = Listed(originals.cached, slots, ended=True)
    else:
        window = Listed(originals.cached, window_slots_triton(originals.pages, WINDOW, None))
    columns = torch.arange(max(lengths), device=device)
    rows, mask, history = originals.rows, (firsts[:, None] <= columns) & (columns <= lasts[:, None]), None
    if ratio:
        store = Store(tokens, lengths, block, ratio, descending, width, formats[1], dtype, device)
        seen, history = store.finished, Paged(store.cached, store.pages, ratio, 8192, store.spacing)
        if ratio == 4:
            seen, history = store.choose(SELECTED)
        rows, mask = torch.cat([rows, store.rows], 1), torch.cat([mask, seen], 1)

    queries = (3 * torch.randn(len(tokens), heads, width, device=device)).to(dtype)
    sinks, exact = torch.randn(heads, device=device), queries.double()
    normed = turn(exact / (exact.square().mean(2, keepdim=True) + 0.5).sqrt(), table, positions)
    logits = (normed @ rows[sequences].mT / width**0.5).masked_fill(~mask[:, None], -torch.inf)
    shares = logits.exp() / (logits.exp().sum(2) + sinks.exp())[..., None]
    expected = turn(shares @ rows[sequences], table, positions, -1)
    operands = queries, sinks, table, positions, window, history
    assert_near(sparse_attention_torch(*operands, query_eps=0.5), expected)
    with split_among(splits, queries):
        assert_near(sparse_attention_triton(*operands, query_eps=0.5), expected)


@pytest.mark.parametrize("dtype", [torch.float16, on_gpu(torch.bfloat16)])
@pytest.mark.parametrize("ratio", [1, 4, 128])
@pytest.mark.parametrize(
    ("block", "descending", "listed"),
    [
        (32, True, True),
        (16, True, False),
        pytest.param(16, False, True, marks=pytest.mark.thorough),
        pytest.param(32, False, False, marks=pytest.mark.thorough),
    ],
)
def test_sparse_attention(device, dtype, ratio, block, descending, listed):
    check_sparse(device, dtype, ratio, block, descending, listed, 4, 128, (None, None), splits=block // 16)


@pytest.mark.parametrize(("ratio", "history_format"), [(0, None), (4, FP4_E8M0), (128, FP8_WITH_TAIL)])
def test_sparse_attention_over_packed_rows(device, ratio, history_format):
    check_sparse(device, torch.float32, ratio, 32, False, True, 4, 128, (FP8_WITH_TAIL, history_format), splits=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ratio", "history_format", "listed", "splits"),
    [
        (0, None, True, 1),
        (0, None, False, 2),
        (4, FP8_WITH_TAIL, False, 1),
        (4, FP8_WITH_TAIL, True, 3),
        (4, FP4_E8M0, False, 1),
        (128, FP8_WITH_TAIL, False, 1),
        (128, FP8_WITH_TAIL, False, 16),
        (128, FP8_WITH_TAIL, True, 16),
        (1, FP8_WITH_TAIL, False, 1),
    ],
)
def test_sparse_attention_at_released_widths(device, ratio, history_format, listed, splits):
    formats = FP8_WITH_TAIL, history_format
    check_sparse(device, torch.bfloat16, ratio, 64, False, listed, 64, 512, formats, splits, far=8191)
    check_sparse(device, torch.bfloat16, ratio, 64, False, listed, 64, 512, formats, splits, tokens=CROWD)


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "row_format", "selected", "splits"),
    [
        (torch.float32, 3, 128, FP8_FLOAT, SELECTED, 2),
        (torch.float16, 3, 128, None, SELECTED, 1),
        *((torch.float16, 3, 256, FP8_FLOAT, 0, splits) for splits in (1, 2)),
        *(on_gpu(torch.bfloat16, 128, 512, FP8_FLOAT, 2048, splits) for splits in (1, 3, 16)),
        on_gpu(torch.bfloat16, 16, 512, FP8_FLOAT, 2048, 3),  # one of eight ranks
        on_gpu(torch.bfloat16, 128, 512, None, 2048, 1),
        on_gpu(torch.bfloat16, 128, 512, FP8_FLOAT, 0, 2),
    ],
)
def test_latent_attention(device, dtype, heads, width, row_format, selected, splits):
    tokens, lengths = ([*TOKENS, (3, 4999, None)], [*LENGTHS, 5000]) if selected > SELECTED else (TOKENS, LENGTHS)
    check_latent(device, dtype, heads, width, row_format, selected, splits, tokens, lengths)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "splits"), [(128, 1), (16, 3)])
def test_latent_attention_of_a_crowd(device, heads, splits):
    check_latent(device, torch.bfloat16, heads, 512, FP8_FLOAT, 500, splits, CROWD, LENGTHS)


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "row_format", "selected", "splits"),
    [
        (torch.float32, 3, 32, None, SELECTED, 2),
        *(on_gpu(torch.bfloat16, heads, 512, FP8_FLOAT, 2052, splits) for heads, splits in ((64, 1), (8, 3))),
    ],
)
def test_latent_attention_without_rotation(device, dtype, heads, width, row_format, selected, splits):
    tokens, lengths = ([*TOKENS, (3, 4999, None)], [*LENGTHS, 5000]) if selected > SELECTED else (TOKENS, LENGTHS)
    check_latent(device, dtype, heads, width, row_format, selected, splits, tokens, lengths, rotated=0)


def check_latent(device, dtype, heads, width, row_format, selected, splits, tokens, lengths, rotated=64):
    """Without a selection, a token sees every row but the first."""
    torch.manual_seed(0)
    store = Store(tokens, lengths, 16, 1, False, width, row_format, dtype, device)
    keys = random_rows(len(store.cached.values), store.slots[store.slots >= 0], 64, None, dtype, device)
    positions, sequences, table = store.pages.positions, store.pages.sequences, rotary(max(lengths), 64, device)
    if selected:
        mask, seen = store.choose(selected)
    else:
        mask, seen = store.finished.clone(), Paged(store.cached, store.pages, 1, 4096, first=1)
        mask[:, 0] = False
    whole = torch.randn(len(tokens), heads, width + rotated, device=device).to(dtype)
    rows = torch.cat([store.rows, keys.read(store.slots)], 2)[sequences, :, : width + rotated]
    turned = turn(whole.double(), table, positions) if rotated else whole.double()
    logits = (turned @ rows.mT * 0.06).masked_fill(~mask[:, None], -torch.inf)
    table, keys = (table, keys.values) if rotated else (None, None)
    expected = logits.softmax(2).nan_to_num() @ rows[..., :width]
    queries = Queries(whole[..., :width].contiguous(), whole[..., width:], table, positions, 0.06)
    assert_near(latent_attention_torch(queries, seen, keys), expected)
    with split_among(splits, queries.latent):
        assert_near(latent_attention_triton(queries, seen, keys), expected)

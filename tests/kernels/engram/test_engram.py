import functools
import operator

import pytest
import torch

from baton.kernels.engram import NgramHash
from baton.kernels.engram.reference import add_gated_value_torch, gather_rows_torch, hash_ngrams_torch
from baton.kernels.engram.triton_kernel import add_gated_value_triton, gather_rows_triton, hash_ngrams_triton

MULTIPLIERS = [
    [76632096046245, 4839876093313, 35959672319349, 73987337458391],
    [67716810739261, 51510806800915, 30921347202721, 82619226485591],
]
PRIMES = [[16000057, 101, 16000463, 103, 107, 109], [16000477, 113, 127, 16000889, 131, 137]]
OFFSETS = [[sum(row[:column]) for column in range(6)] for row in PRIMES]
PAD = 7


def plain_addresses(sequence, position, layer):
    recent = []
    for earlier in range(position, position - 4, -1):
        if earlier < 0 or sequence[earlier] < 0:
            break
        recent.append(sequence[earlier])
    products = [value * factor for value, factor in zip([*recent, *[PAD] * 4], MULTIPLIERS[layer], strict=False)]
    hashes = [functools.reduce(operator.xor, products[:length]) for length in (2, 2, 3, 3, 4, 4)]
    return [value % prime + offset for value, prime, offset in zip(hashes, PRIMES[layer], OFFSETS[layer], strict=True)]


@pytest.mark.parametrize("run", [hash_ngrams_torch, hash_ngrams_triton])
def test_hashes_follow_the_block_table_and_stop_at_negative_ids(run, device):
    sequences = [[99091, 5, 98000, 17, 4242, 0, 31, 99000], [3, 90001, -1, 77777, 12, 65536, 8, 9]]
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    block_table = ints([[3, 1], [0, 2]])
    ids = ints([[0] * 4] * 4)
    ids[block_table] = ints(sequences).view(2, 2, 4)
    tokens = [(row, position) for row in (1, 0) for position in range(8)]
    constants = NgramHash(*(torch.tensor(values, device=device) for values in (MULTIPLIERS, PRIMES, OFFSETS)), PAD)
    addresses = run(ids, block_table, *ints(tokens).T.contiguous(), constants)
    assert addresses.tolist() == [
        [plain_addresses(sequences[row], position, layer) for row, position in tokens] for layer in range(2)
    ]


@pytest.mark.parametrize("run", [hash_ngrams_torch, hash_ngrams_triton])
def test_ids_that_were_never_written_still_address_the_table(run, device):
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    ids = ints([[2**31 - 1 - 1234567 * step for step in range(8)]])
    constants = NgramHash(*(torch.tensor(values, device=device) for values in (MULTIPLIERS, PRIMES, OFFSETS)), PAD)
    within = run(ids, ints([[0]]), ints([0] * 8), ints(range(8)), constants) - constants.offsets[:, None]
    assert ((within >= 0) & (within < constants.primes[:, None])).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("columns", "width"), [(6, 96), (24, 256)])
def test_gather_matches_the_reference_on_every_finite_code(columns, width, dtype, device):
    torch.manual_seed(0)
    codes = torch.randint(256, (50, width), dtype=torch.uint8)
    table = codes.masked_fill(codes & 127 == 127, 0).to(device).view(torch.float8_e4m3fn)
    scales = torch.randint(110, 135, (50, width // 32), dtype=torch.uint8).to(device)
    addresses = torch.randint(50, (5, columns)).to(device)
    gathered = gather_rows_triton(table, scales, addresses, dtype)
    assert torch.equal(gathered, gather_rows_torch(table, scales, addresses, dtype))


def test_gather_reaches_past_four_gigabytes(device):
    rows = (1 << 24) + 2
    table = torch.empty(rows, 256, dtype=torch.float8_e4m3fn, device=device)  # on a CPU, only one page is ever touched
    scales = torch.empty(rows, 8, dtype=torch.uint8, device=device)
    table[-1], scales[-1] = 1.5, 128
    gathered = gather_rows_triton(table, scales, torch.tensor([[rows - 1]], device=device), torch.float32)
    assert gathered.tolist() == [[3.0] * 256]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "width"), [(0, 64), (5, 96), (3, 5120)])
def test_gate_matches_the_reference(tokens, width, dtype, device):
    torch.manual_seed(0)
    streams, keys_value = (
        torch.randn(tokens, 4, width).to(device, dtype),
        torch.randn(tokens, 5 * width).to(device, dtype),
    )
    streams[1:2], keys_value[1:2] = 0, 0
    gain = torch.randn(4, width).to(device)
    torch.testing.assert_close(
        add_gated_value_triton(streams, keys_value, gain, 1e-20),
        add_gated_value_torch(streams, keys_value, gain, 1e-20),
    )

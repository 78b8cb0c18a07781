import functools
import itertools

import pytest
import torch

from baton.kernels.kv_cache.parcel.reference import pack_torch, unpack_torch
from baton.kernels.kv_cache.parcel.triton_kernel import copy_listed_triton
from baton.kernels.splitmix import splitmix_torch
from tests.support.parcels import whole_fields

BLOCKS = 40
FIELD_BYTES = {"aligned": [16, 4112, 1024, 48], "ragged": [8, 1028, 12, 2056], "single": [8]}
both_forms = pytest.mark.parametrize("form", ["torch", "triton"])


def operations(form):
    def by_kernel(layout, blocks, parcel, packing):
        header, checksum = (torch.tensor(each, device=parcel.device) for each in ([len(blocks), 0, 0], [0]))
        copy_listed_triton(layout, header, blocks, parcel, checksum, packing=packing)
        return checksum

    if form == "torch":
        return pack_torch, unpack_torch
    return functools.partial(by_kernel, packing=True), functools.partial(by_kernel, packing=False)


def make_arena(sizes, device, seed=0, blocks=BLOCKS):
    *offsets, total = itertools.accumulate((-(-blocks * size // 256) * 256 for size in sizes), initial=0)
    arena = torch.randint(256, (total,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return arena.to(device), list(zip(offsets, sizes, strict=True))


def block_ids(count, device, seed):
    return torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(seed))[:count].int().to(device)


def pieces(arena, fields, blocks):
    return [arena[offset + block * size :][:size] for block in blocks.tolist() for offset, size in fields]


def test_the_hash_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # the stream of seed 1234567
    assert [value % 2**64 for value in splitmix_torch(1234567, torch.arange(3)).tolist()] == published


@both_forms
@pytest.mark.parametrize("shape", FIELD_BYTES)
@pytest.mark.parametrize("count", [1, 17])
def test_round_trip_moves_the_blocks_and_nothing_else(device, form, shape, count):
    pack, unpack = operations(form)
    source, fields = make_arena(FIELD_BYTES[shape], device)
    target, _ = make_arena(FIELD_BYTES[shape], device, seed=1)
    sent, received = block_ids(count, device, 0), block_ids(count, device, 1)
    staging = torch.full((count * sum(FIELD_BYTES[shape]) + 32,), 7, dtype=torch.uint8, device=device)
    parcel = staging[16:-16]
    expected = target.clone()
    for place, piece in zip(pieces(expected, fields, received), pieces(source, fields, sent), strict=True):
        place.copy_(piece)

    checksum = pack(whole_fields(source, fields), sent, parcel)
    assert torch.equal(parcel, torch.cat(pieces(source, fields, sent)))
    assert staging[:16].eq(7).all() and staging[-16:].eq(7).all()
    assert torch.equal(checksum, pack_torch(whole_fields(source, fields), sent, torch.empty_like(parcel)))
    assert torch.equal(unpack(whole_fields(target, fields), received, parcel), checksum)
    assert torch.equal(target, expected)


@both_forms
def test_every_kind_of_damage_changes_the_checksum(device, form):
    _, unpack = operations(form)
    arena, fields = make_arena([8, 12], device)
    layout, blocks = whole_fields(arena, fields), block_ids(3, device, 0)
    words = arena[:60].view(torch.int32).clone()
    versions = [words, words.view(3, 5)[[1, 0, 2]].flatten(), torch.zeros_like(words)]
    for place, bit in itertools.product(range(15), [1, -(2**31)]):
        versions.append(words.clone())
        versions[-1][place] ^= bit
    for first, second in [(0, 1), (1, 2), (0, 5), (1, 5), (4, 14)]:
        versions.append(words.clone())
        versions[-1][[first, second]] = words[[second, first]]
    assert len({unpack(layout, blocks, version.view(torch.uint8)).item() for version in versions}) == len(versions)


@both_forms
def test_blocks_past_eight_gibibytes(device, form, tmp_path):
    pack, unpack = operations(form)
    size, total = 4096, 2**33 + 2**20
    if device.type == "cuda":
        arena = torch.empty(total, dtype=torch.uint8, device=device)
    else:  # a sparse file, which takes neither memory nor disk
        arena = torch.from_file(str(tmp_path / "arena"), shared=True, size=total, dtype=torch.uint8)
    fields = [(0, size)]
    layout = whole_fields(arena, fields)
    blocks = torch.tensor([2**21 + 1, 1, 2**20 + 1], dtype=torch.int32, device=device)  # equal, modulo 2**32 bytes
    parcel = torch.randint(256, (3 * size,), dtype=torch.uint8, device=device)
    checksum = unpack(layout, blocks, parcel)
    assert torch.equal(torch.cat(pieces(arena, fields, blocks)), parcel)
    assert torch.equal(pack(layout, blocks, torch.empty_like(parcel)), checksum)


@both_forms
def test_an_empty_parcel_sums_to_zero_and_a_wrong_size_is_refused(device, form):
    pack, _ = operations(form)
    arena, fields = make_arena([16], device)
    layout = whole_fields(arena, fields)
    assert pack(layout, block_ids(0, device, 0), arena[:0]).tolist() == [0]
    with pytest.raises(ValueError, match="48 bytes is not 2 blocks of 16"):
        pack_torch(layout, block_ids(2, device, 0), arena[:48])


@pytest.mark.gpu
def test_large_fields_match_the_reference(device):
    arena, fields = make_arena([2**20, 32768, 16, 2**19], device)
    layout, blocks = whole_fields(arena, fields), block_ids(33, device, 0)
    actual, expected = torch.empty(2, 33 * layout.block_bytes, dtype=torch.uint8, device=device)
    assert torch.equal(operations("triton")[0](layout, blocks, actual), pack_torch(layout, blocks, expected))
    assert torch.equal(actual, expected)

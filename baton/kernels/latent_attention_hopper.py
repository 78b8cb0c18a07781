"""`latent_attention` over lists in Gluon, on the tiles of `row_tiles_hopper`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels.row_tiles_hopper import (
    COPY,
    LOGITS,
    OUTPUT,
    ROTATED,
    ROW_FACTOR,
    SHARED,
    SHARED_LIST,
    TILE,
    WIDTH,
    absorb,
    columns,
    fetch,
    fetch_plain,
    partial_sums,
    per_output_row,
    rotate,
    store_plain,
    unpack,
)

WARPS = 8
LIST_TILES = gl.constexpr(32)  # their slots take the last of the shared memory


@gluon.jit(do_not_specialize=["positions"])
def attend_kernel(
    queries: gl.tensor,
    turning: gl.tensor,
    token_stride: gl.tensor,
    head_stride: gl.tensor,
    rotary: gl.tensor,
    positions: gl.tensor,
    scale: gl.tensor,
    parts: gl.tensor,
    log_sums: gl.tensor,
    values: gl.tensor,
    scales: gl.tensor,
    keys: gl.tensor,
    HEADS: gl.constexpr,
    CODEC: gl.constexpr,
    lists: gl.tensor,
    COUNT: gl.constexpr,
) -> None:
    token, split, first_head = gl.program_id(0).to(gl.int64), gl.program_id(1), gl.program_id(2) * TILE
    query = gl.allocate_shared_memory(gl.bfloat16, [TILE, WIDTH], SHARED)
    buffers = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, WIDTH], SHARED)
    weights = gl.allocate_shared_memory(gl.bfloat16, [TILE, TILE], SHARED)
    turned = gl.allocate_shared_memory(gl.bfloat16, [TILE, ROTATED], SHARED)
    key_buffer = gl.allocate_shared_memory(gl.bfloat16, [TILE, ROTATED], SHARED)
    flat_list = gl.allocate_shared_memory(gl.int32, [LIST_TILES * TILE], SHARED_LIST)
    slots = flat_list._reinterpret(gl.int32, [LIST_TILES, TILE], SHARED_LIST)

    heads = gl.arange(0, TILE, gl.SliceLayout(1, COPY))[:, None]
    queries += (token * HEADS + first_head) * WIDTH
    async_copy.async_copy_global_to_shared(query, queries + heads * WIDTH + columns(WIDTH))
    async_copy.commit_group()
    # Tiles are numbered from the split's first. It always runs one.
    position = gl.load(positions + token)
    count = gl.minimum(position + 1, COUNT)
    tiles = (count + TILE - 1) // TILE
    share = (tiles + gl.num_programs(1) - 1) // gl.num_programs(1)
    first, stop = split * 0, gl.maximum(gl.minimum(share, tiles - split * share), 1)
    entries = split * share * TILE + gl.arange(0, LIST_TILES * TILE, gl.BlockedLayout([1], [32], [8], [0]))
    listed = gl.load(lists + token * COUNT + entries, entries < count, -1)
    unturned = gl.load(turning + token * token_stride + (first_head + heads) * head_stride + columns(ROTATED))
    turns = gl.load(rotary + position.to(gl.int64) * ROTATED + columns(ROTATED))
    flat_list.store(listed)
    gl.thread_barrier()
    first_keys = fetch_plain(keys, slots.index(first), ROTATED)
    unpack(fetch(values, scales, slots.index(first), CODEC), buffers.index(first), CODEC)
    store_plain(first_keys, key_buffer)
    turned.store(rotate(unturned, turns, 1.0))
    async_copy.wait_group(0)
    gl.thread_barrier()

    # A finite floor keeps a split without rows free of NaN.
    floor = gl.full([TILE], -1e30, gl.float32, gl.SliceLayout(1, LOGITS))
    state = floor, partial_sums(gl.zeros([TILE, TILE], gl.float32, LOGITS)), gl.zeros([TILE, WIDTH], gl.float32, OUTPUT)
    shared, apart = (query, buffers, weights, slots), (turned, key_buffer, keys)
    for tile in range(first, stop - 1):
        state = absorb(state, shared, tile, values, scales, CODEC, scale * ROW_FACTOR, apart)
    peak, totals, output = absorb(state, shared, stop - 1, None, None, None, scale * ROW_FACTOR, apart)

    total = gl.maximum(gl.convert_layout(gl.sum(totals, 1), gl.SliceLayout(1, LOGITS)), 1e-30)
    query.store((output * per_output_row(ROW_FACTOR / total)).to(gl.bfloat16))
    gl.thread_barrier()
    part = (token * gl.num_programs(1) + split) * HEADS + first_head
    for start in gl.static_range(0, WIDTH, ROTATED):
        gl.store(parts + (part + heads) * WIDTH + start + columns(ROTATED), query.slice(start, ROTATED, 1).load(COPY))
    if log_sums is not None:
        gl.store(log_sums + part + gl.arange(0, TILE, gl.SliceLayout(1, LOGITS)), peak + gl.log2(total))

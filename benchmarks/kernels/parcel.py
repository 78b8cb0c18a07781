"""Times packing and unpacking a parcel beside a plain copy of as many bytes.

python -m benchmarks.kernels.parcel
"""

from itertools import accumulate

import torch

from baton.kernels.kv_cache.parcel import BlockLayout, Run, copy_listed
from baton.kernels.kv_cache.parcel.reference import pack_torch
from benchmarks.kernels.timing import time_us

PARCEL_BYTES = 64 << 20
LAYOUTS = {"64 fields of 32 KiB": [32768] * 64, "small fields": [8192, 1024, 256] * 6, "unaligned": [8192, 1028, 8] * 6}


def measure(name: str, sizes: list[int]) -> None:
    count = PARCEL_BYTES // sum(sizes)
    pool = 16 * count
    arena = torch.randint(256, (pool * sum(sizes),), dtype=torch.uint8, device="cuda")
    columns = zip(accumulate(sizes, initial=0), sizes, strict=False)
    layout = BlockLayout(arena, [Run(pool * at, size, at, size, size, size) for at, size in columns], sum(sizes))
    blocks = torch.randperm(pool, device="cuda")[:count]
    parcel, expected = torch.empty(2, count * sum(sizes), dtype=torch.uint8, device="cuda")
    listing = torch.cat([torch.tensor([count, 0, 0], device="cuda"), blocks])
    checksum = listing.new_zeros(1)
    copy_listed(layout, listing, parcel, checksum, packing=True)
    if checksum != pack_torch(layout, blocks, expected) or not parcel.equal(expected):
        raise SystemExit(f"{name}: the kernel and its reference disagree")
    pack = time_us(lambda: copy_listed(layout, listing, parcel, checksum, packing=True))
    unpack = time_us(lambda: copy_listed(layout, listing, parcel, checksum, packing=False))
    copy = time_us(lambda: parcel.copy_(arena[: len(parcel)]))
    print(f"{name:<20} {len(parcel) / 1e6:.0f} MB: pack {pack:.1f} us, unpack {unpack:.1f} us, copy {copy:.1f} us")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for name, sizes in LAYOUTS.items():
        measure(name, sizes)

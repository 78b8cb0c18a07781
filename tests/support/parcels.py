from itertools import accumulate

from baton.kernels.kv_cache.parcel import BlockLayout, Run


def whole_fields(arena, fields):
    """The layout of fields that lie one after another in a parcel. Each is (offset in the arena, bytes per block)."""
    *columns, total = accumulate((size for _, size in fields), initial=0)
    runs = [Run(at, size, column, size, size, size) for (at, size), column in zip(fields, columns, strict=True)]
    return BlockLayout(arena, runs, total)

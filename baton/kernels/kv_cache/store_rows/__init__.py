"""Normalises, rotates, quantises and caches one row for each token, or for each finished group of tokens."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.store_rows.reference import store_rows_torch
from baton.kernels.kv_cache.store_rows.triton_kernel import store_rows_triton

__all__ = ["store_rows"]


def store_rows(
    x: Tensor,
    gain: Tensor | None,
    eps: float,
    rotary: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    ratio: int,
    rows: Rows,
    *,
    spacing: int = 1,
    lead: bool = False,
) -> None:
    """Write x [T, width], whose rows may be strided, to `slots // (ratio // spacing)`.

    Only a token that ends a group of `ratio` writes, and its row is turned to the group's first position: in its
    leading channels if `lead`. Without a gain there is no norm, and without a table no rotation.
    """
    store = store_rows_triton if dispatch.runs_triton(x) else store_rows_torch
    store(x, gain, eps, rotary, positions, slots, ratio, rows, spacing=spacing, lead=lead)

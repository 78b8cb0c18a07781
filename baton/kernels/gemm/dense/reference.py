"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.gemm import onednn
from baton.kernels.gemm.dense.operands import DenseMatrix
from baton.kernels.gemm.paired_rows import RUN

_SLICE_ROWS = 4096  # a float32 copy of a whole output head would be gigabytes


def dense_linear_torch(x: Tensor, matrix: DenseMatrix, float32: bool = False) -> Tensor:
    values, bias, gated = matrix
    if x.ndim == 3:
        x, values = (x.float(), values.float()) if float32 else (x, values)
        out = torch.einsum("tgk,gnk->tgn", x, values.unflatten(0, (x.shape[1], -1))).flatten(1)
    elif len(values) > _SLICE_ROWS and len(x) and onednn.takes(values):
        out = onednn.linear(x, values)
    elif float32:
        out = torch.cat([functional.linear(x.float(), rows.float()) for rows in values.split(_SLICE_ROWS)], 1)
    else:
        out = functional.linear(x, values)
    out = out if bias is None else out.add_(bias)
    if gated:
        gate, up = out.unflatten(1, (-1, 2, RUN.value)).unbind(2)
        return (functional.silu(gate) * up).flatten(1)
    return out

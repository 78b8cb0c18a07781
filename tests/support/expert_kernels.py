"""Each kernel for routed experts, over all COUNT of some random ones or over the first HELD."""

import torch

from baton.kernels.gemm.activations import quantise
from baton.kernels.gemm.block_fp8 import BlockStack, block_moe
from baton.kernels.moe.fp4 import fp4_moe
from baton.kernels.moe.plain import Experts, plain_moe
from tests.support.matrices import fp4_experts

COUNT, HELD, TOP_K = 12, 3, 4


def fp4(stored, dtype, hidden, inner):
    stacks = {n: fp4_experts(stored.source(dtype), n, hidden, inner, 10) for n in (COUNT, HELD)}
    return lambda x, *routes, count, among: fp4_moe(quantise(x), *routes, stacks[count], among)


def block(stored, dtype, hidden, inner):
    def stack(rows, columns):
        scales = torch.full((COUNT, -(-rows // 128), -(-columns // 128)), columns**-0.5, device=stored.device)
        values = stored.normal(COUNT, rows, columns).to(torch.float8_e4m3fn)
        return {count: BlockStack(values[:count], scales[:count]) for count in (COUNT, HELD)}

    up, down = stack(2 * inner, hidden), stack(hidden, inner)
    return lambda x, *routes, count, among: block_moe(quantise(x), *routes, up[count], down[count], 10, among)


def plain(stored, dtype, hidden, inner):
    up, down = (
        (stored.normal(COUNT, *shape) * shape[1] ** -0.5).to(dtype) for shape in [(2 * inner, hidden), (hidden, inner)]
    )
    return lambda *given, count, among: plain_moe(*given, Experts(up[:count], down[:count]), among)

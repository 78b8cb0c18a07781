"""Times V4.1's FP8 products at released widths: python -m benchmarks.kernels.linear"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from baton.config.schema import ModelConfig
from baton.kernels.gemm.activations import quantise
from baton.kernels.gemm.fp8 import Fp8Matrix, fp8_linear
from baton.kernels.gemm.fp8.operands import MAX_FOLDED_SPAN
from baton.kernels.gemm.fp8.reference import fp8_linear_torch
from baton.models.base import ModelSource
from baton.models.layers.linear import Linear, Part
from baton.models.loading.weights import RandomWeights
from baton.models.quantization.fp8 import Fp8Product
from benchmarks.kernels.timing import time_us
from benchmarks.v41_slice import slice_config

SHAPES = {  # outputs, inputs, groups
    "wq_a + wkv": (1792, 5120, 1),
    "wq_b": (32768, 1280, 1),
    "wo_a": (8192, 4096, 8),
    "wo_b": (5120, 8192, 1),
    "shared w1 + w3": (4608, 5120, 1),
    "shared w2": (5120, 2304, 1),
}
TOKENS = (1, 16, 64, 384, 4096, 8192)


class UnevenWeights(RandomWeights):
    """Blocks' scales differ, so that a kernel which takes the wrong one strays from its reference."""

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, **options: Any) -> torch.Tensor:
        drawn = super().read(name, shape, dtype, **options)
        if dtype == torch.float8_e8m0fnu:
            exponents = drawn.view(torch.uint8)
            exponents -= torch.empty_like(exponents).random_(4, generator=self._generator)
        return drawn


def random_source() -> ModelSource:
    device = torch.device("cuda")
    return ModelSource(Path(), slice_config(), UnevenWeights(device), ModelConfig(), device, torch.bfloat16)


def random_product(name: str, outputs: int, depth: int, groups: int) -> Fp8Product:
    product = Linear(random_source(), depth, Part(name, outputs), groups=groups).product
    assert isinstance(product, Fp8Product)
    return product


def checked_error(actual: torch.Tensor, reference: torch.Tensor, tolerance: float) -> float:
    error = ((actual.float() - reference.float()).norm() / reference.float().norm()).item()
    if not error < tolerance:
        raise SystemExit(f"the kernel differs from its reference by {error:.2g}")
    return error


def folding_errors() -> tuple[float, float]:
    """At the widest span that is folded: how far a matrix moves, and how far its smallest blocks do."""
    blocks = torch.randn(1024, 160, 32)
    values = (blocks * 448 / blocks.abs().amax(2, keepdim=True) / 2 ** torch.rand(1024, 160, 1)).flatten(1)
    exponents = 127 - torch.randint(MAX_FOLDED_SPAN + 1, (1024, 160), dtype=torch.uint8)
    folded, exact = (
        Fp8Matrix.pack(values.to(torch.float8_e4m3fn), exponents, fold=fold).dequantised.view_as(blocks)
        for fold in (True, False)
    )
    smallest = exponents == exponents.min()
    return checked_error(folded, exact, 1e-3), checked_error(folded[smallest], exact[smallest], 2e-3)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, random weights")
    print("folding moves a matrix by {:.1e} of its size, and its smallest blocks by {:.1e}".format(*folding_errors()))
    print(f"{'matrix':16}{'tokens':>7}{'product µs':>12}{'TB/s':>7}{'TFLOP/s':>9}{'with quantising':>17}{'error':>9}")
    for name, (outputs, depth, groups) in SHAPES.items():
        copies = [random_product(f"copy{copy}", outputs, depth, groups) for copy in range(8)]
        for tokens in TOKENS:
            x = torch.randn(tokens, groups * depth, device="cuda", dtype=torch.bfloat16)
            rows, layers = quantise(x, groups), copies if tokens < 1024 else copies[:1]
            error = checked_error(layers[0](x), fp8_linear_torch(rows, layers[0].matrix), 6e-3)
            product = time_us(*(partial(fp8_linear, rows, layer.matrix) for layer in layers))
            whole = time_us(*(partial(layer, x) for layer in layers))
            moved, operations = outputs * depth + x.numel() + 2 * tokens * outputs, 2 * tokens * outputs * depth
            rates = f"{moved / product / 1e6:7.2f}{operations / product / 1e6:9.0f}"
            print(f"{name:16}{tokens:7}{product:12.1f}{rates}{whole:17.1f}{error:9.1e}")


if __name__ == "__main__":
    main()

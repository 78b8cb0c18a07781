"""Lets a kernel start while the one before it on the stream is still running (Hopper's dependent launch)."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no PTX


@functools.cache
def supported(device: torch.device) -> bool:
    """Pass it both as `launch_pdl` and as the kernel's OVERLAP."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every program calls this before it touches anything but weights."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, size: tl.constexpr) -> None:
    """Ask for `size` bytes in L2 at each address. Both are multiples of 16. Threads that share an address repeat it."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
        "=r,l,r",
        [starts, tl.full(starts.shape, size, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )

"""Programmatic dependent launch (PDL): a kernel may start while the one before it on the stream is still running."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels import hardware


def supported(device: torch.device) -> bool:
    """Whether the device has PDL. Pass it both as `launch_pdl` and as the kernel's USE_PDL."""
    return hardware.capability(device) >= (9, 0)


def options(device: torch.device) -> dict[str, bool]:
    """Both, as a launch's keywords."""
    return dict.fromkeys(("USE_PDL", "launch_pdl"), supported(device))


@triton.jit
def await_inputs(USE_PDL: tl.constexpr) -> None:
    """Every program calls this before it touches anything but weights."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def release_then_await(USE_PDL: tl.constexpr) -> None:
    """`await_inputs` for a kernel that is over in a moment. The next one starts sooner, and can fetch its weights."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def release_dependents(USE_PDL: tl.constexpr) -> None:
    """`release_then_await` in two. If the previous kernel calls `await_inputs`, its inputs can be read in between."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def await_previous(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        gdc_wait()


_PREFETCH = tl.constexpr("""{
.reg .pred first;
mov.u32 $0, %tid.x;
setp.eq.u32 first, $0, 0;
@first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@triton.jit
def prefetch(start: tl.tensor, runs: tl.tensor, STRIDE: tl.constexpr, size: tl.tensor) -> None:
    """Starts runs of weights on their way to the L2 cache, which keeps memory busy while `await_inputs` waits.

    It needs a device with PDL. Addresses, and a run's `size` in bytes, are multiples of 16.
    """
    for run in range(runs):
        address = (start + run * STRIDE).to(tl.int64)
        tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [address, tl.cast(size, tl.int32)], tl.int32, False, 1)


@triton.jit
def prefetch_lines(pointers: tl.tensor) -> None:
    """Starts the cache lines at `pointers` on their way to L2. Earlier kernels may still be writing them."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)

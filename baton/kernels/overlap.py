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

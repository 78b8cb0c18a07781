"""What kernels need to know of the device."""

import functools
import logging

import torch
import triton
import triton.language as tl
from torch import Tensor

logger = logging.getLogger(__name__)
_GLUON_RELEASE = "3.6."
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no PTX


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """For the interpreter, a number small enough that programs take several tiles each."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def runs_gluon(device: torch.device) -> bool:
    """Gluon's interface changes between releases, so under any other than ours the plain kernels serve."""
    if is_hopper(device) and not triton.__version__.startswith(_GLUON_RELEASE):
        logger.warning("the fastest kernels need Triton %sx, and this is %s", _GLUON_RELEASE, triton.__version__)
        return False
    return is_hopper(device)


def runs_gluon_on(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.bfloat16 and runs_gluon(tensor.device)

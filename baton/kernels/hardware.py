"""What kernels need to know of the device."""

import functools
import logging

import torch
import triton
import triton.language as tl
from torch import Tensor

logger = logging.getLogger(__name__)
GLUON_RELEASE = "3.6."
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no PTX


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The GPU's SM count. For the interpreter, a number small enough that programs take several tiles each."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def runs_gluon(device: torch.device) -> bool:
    """Gluon's interface changes between Triton releases, so under any other release the portable kernels run."""
    return is_hopper(device) and triton.__version__.startswith(GLUON_RELEASE)


def warn_if_hopper_kernels_are_off(device: torch.device) -> None:
    if is_hopper(device) and not runs_gluon(device):
        logger.warning(
            "the Hopper kernels are off, so this GPU runs slower portable ones: they need Triton %sx, and this is %s",
            GLUON_RELEASE,
            triton.__version__,
        )


def runs_gluon_on(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.bfloat16 and runs_gluon(tensor.device)

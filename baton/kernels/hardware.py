"""What kernels need to know of the device."""

import functools
import logging
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.errors import ConfigError

logger = logging.getLogger(__name__)
GLUON_RELEASE = "3.6."
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no PTX


class Card(NamedTuple):
    names: str
    shared_bytes: int  # the most that one program may use


# By compute capability. The kernels are compiled for each of these, and must fit it. Older cards lack FP8.
CARDS = {
    (8, 9): Card("L4, L40S", 99 << 10),
    (9, 0): Card("H100, H200, H20", 227 << 10),
    (10, 0): Card("B200, GB200", 227 << 10),
}


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for a CPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def check_card(device: torch.device) -> None:
    if device.type == "cuda" and capability(device) not in CARDS:
        major, minor = capability(device)
        known = "; ".join(f"{each[0]}.{each[1]} ({card.names})" for each, card in CARDS.items())
        raise ConfigError(
            f"model.device: {torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, "
            f"and the kernels are built for {known}. model.device=cpu needs no GPU"
        )


def shared_bytes(device: torch.device) -> int:
    """The interpreter takes Hopper's tiles."""
    return CARDS.get(capability(device), CARDS[9, 0]).shared_bytes


def stages_that_fit(device: torch.device, wanted: int, stage_bytes: int) -> int:
    """How many steps' operands a pipelined loop can keep in shared memory. Their number changes no result."""
    return max(1, min(wanted, shared_bytes(device) // stage_bytes))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The GPU's SM count. For the interpreter, a number small enough that programs take several tiles each."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def is_hopper(device: torch.device) -> bool:
    return capability(device)[0] == 9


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

"""What kernels need to know of the device."""

import functools

import torch


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """For the interpreter, a number small enough that programs take several tiles each."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9

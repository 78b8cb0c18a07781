"""Chooses between a Triton kernel and its torch reference."""

from torch import Tensor


def runs_triton(tensor: Tensor) -> bool:
    """Call it as `dispatch.runs_triton`, so that tests can send a whole model through Triton's interpreter."""
    return tensor.is_cuda

"""Log-probabilities of given tokens and of the likeliest ones, without a second copy of the logits."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.logprobs.reference import logprobs_torch
from baton.kernels.logprobs.triton_kernel import logprobs_triton

__all__ = ["logprobs"]


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """From float32 logits [N, V]: each token's [N], then the best `top` ids and theirs [N, top].

    The lower id comes first among equals. A row's result depends neither on the other rows nor on `top`.
    """
    return (logprobs_triton if dispatch.runs_triton(logits) else logprobs_torch)(logits, tokens, top)

"""Multi-head latent attention, absorbed: all heads attend to one cached latent, which is both key and value.

A few rotated channels, cached apart, add to the keys only. Their queries get RoPE on the way in.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.latent.operands import Queries
from baton.kernels.attention.latent.reference import latent_attention_torch
from baton.kernels.attention.latent.triton_kernel import latent_attention_triton

__all__ = ["Queries", "latent_attention"]


def latent_attention(queries: Queries, latents: Listed | Paged, keys: Tensor | None) -> Tensor:
    """Outputs [T, heads, width]. `keys` [slots, rotated] holds the rotated channels, if there are any.

    Of a list, a token at position p reads only the first p + 1 entries. A token that sees no row gets zeros.
    """
    attend = latent_attention_triton if dispatch.runs_triton(queries.latent) else latent_attention_torch
    return attend(queries, latents, keys)

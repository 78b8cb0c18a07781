"""The types and constants that the reference and the kernels share."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Gate:
    """Scores are sqrt(softplus) or sigmoid of weight @ x. The bias steers the choice, and stays out of the weights."""

    weight: Tensor  # [E, D], in the model's dtype
    bias: Tensor  # float32 [E]
    top_k: int
    scaling: float
    normalise: bool
    image_bias: Tensor | None = None  # takes the place of `bias` for tokens that lie in an image
    table: Tensor | None = None  # int32 [vocabulary, top_k]: outside images, a token's id names its experts
    sigmoid: bool = False
    groups: int = 1  # equal runs of experts, ranked by the sum of their best two
    kept_groups: int = 1

"""What a layer of grouped-query attention keeps for each token."""

from baton.cache.spec import Field, Split
from baton.models.base import ModelSource


def key_value_fields(source: ModelSource, label: str, heads: int, head_dim: int) -> tuple[Field, ...]:
    dtype, split = str(source.dtype).removeprefix("torch."), Split(0, ((heads, 1),))
    return tuple(Field(f"{name}.{label}", (heads, head_dim), dtype, split=split) for name in ("keys", "values"))

"""What a layer of grouped-query attention keeps for each token."""

from baton.cache.spec import Field, Split
from baton.models.base import ModelSource


def honoured_row_settings(source: ModelSource) -> set[str]:
    """FP8 is the only choice besides the model's dtype."""
    return {"attention_rows"} if source.settings.attention_rows == "fp8" else set()


def key_value_fields(source: ModelSource, label: str, heads: int, head_dim: int) -> tuple[Field, ...]:
    is_fp8 = source.settings.attention_rows == "fp8" and source.settings.kv_cache == "native"
    dtype, split = "float8_e4m3fn" if is_fp8 else str(source.dtype).removeprefix("torch."), Split(0, ((heads, 1),))
    return tuple(Field(f"{name}.{label}", (heads, head_dim), dtype, split=split) for name in ("keys", "values"))

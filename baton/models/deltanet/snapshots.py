"""The cache group of a model with linear attention: for each block, a snapshot of every layer's recurrent state."""

from baton.cache.spec import CacheSpec, Field, Group, Split
from baton.distributed import sharding_plan
from baton.kernels.deltanet import Heads, Step
from baton.kernels.deltanet.step import prefill_grain
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors

SNAPSHOTS = "snapshots"
_REACHED = "reached"
# Large, because each block has a state snapshot, which in a released model outweighs 2,000 tokens of KV.
_DEFAULT_BLOCK_TOKENS = 256


class Snapshots:
    def __init__(self, source: ModelSource, max_drafts: int) -> None:
        self._source, self._max_drafts = source, max_drafts
        self.block_tokens = source.settings.block_tokens or _DEFAULT_BLOCK_TOKENS

    def layer_fields(self, label: str, heads: Heads, taps: int, gates: tuple[tuple[int, int], ...]) -> list[Field]:
        """A layer's state, and its recent inputs: the convolution's channels, then `gates`, as in `Split`."""
        sections, dtype = channel_split(heads).sections + gates, str(self._source.dtype).removeprefix("torch.")
        inputs = taps - 1 + self._max_drafts, sum(count * width for count, width in sections)
        state, by_head = (heads.value_count, heads.key_dim, heads.value_dim), Split(0, ((heads.value_count, 1),))
        return [
            Field(f"state.{label}", state, self._source.settings.state_dtype, self.block_tokens, by_head),
            Field(f"inputs.{label}", inputs, dtype, self.block_tokens, Split(1, sections)),
        ]

    def cache_spec(self, history: Group, fields: list[Field]) -> CacheSpec:
        # One number, padded so that parcels are copied in 16-byte pieces.
        reached = [Field(_REACHED, (4,), "int32", self.block_tokens)] if self._max_drafts else []
        groups = history, Group(SNAPSHOTS, "window", (*fields, *reached), lookback=1)
        return CacheSpec(self.block_tokens, groups, prefill_grain=prefill_grain(self.block_tokens, self._source.dtype))

    def step(self, batch: Batch, cache: CacheTensors) -> Step:
        if batch.max_drafts > self._max_drafts:
            raise ValueError(f"snapshots have room for {self._max_drafts} drafts, not {batch.max_drafts}")
        return Step(
            batch.block_tables[SNAPSHOTS],
            batch.rows,
            batch.positions,
            batch.query_starts,
            batch.draft_depths,
            batch.is_decode or batch.max_query <= 1,
            self.block_tokens,
            self._max_drafts,
            cache[_REACHED] if self._max_drafts else None,
            self._source.dtype,
        )


def gated_heads(source: ModelSource, key: str, count: int) -> sharding_plan.Heads:
    """For a sharding plan: the heads for which a snapshot keeps a gate's input, in the model's dtype."""
    return sharding_plan.Heads(key, ((count, 1),), paired=source.dtype.itemsize == 2)


def channel_split(heads: Heads) -> Split:
    """How ranks shard the convolution's channels: queries, then keys, then values."""
    keys = heads.key_count, heads.key_dim
    return Split(0, (keys, keys, (heads.value_count, heads.value_dim)))

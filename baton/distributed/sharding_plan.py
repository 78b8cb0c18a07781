"""Declares how a family's tensors are sharded, and so which parallel layouts are valid, before any weight is read."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.cache.spec import Split
from baton.distributed.process_group import ONE_RANK, ProcessGroup, Ranks
from baton.distributed.shards import describe, expert_process_group, held_experts, shard_range, vocabulary_range
from baton.errors import ConfigError

MOST_RANKS = 64  # the largest layout that an error message suggests


@dataclass(frozen=True)
class Heads:
    """An axis made of sections, each of which is sharded evenly by heads."""

    key: str  # in config.json
    sections: tuple[tuple[int, int], ...]  # as in `Split`
    copied: bool = False  # there may be more ranks than heads
    paired: bool = False  # the cache has a 16-bit number for each head, and parcels are copied in 32-bit words

    @classmethod
    def of(cls, key: str, count: int, width: int = 1, *, copied: bool = False) -> "Heads":
        return cls(key, ((count, width),), copied)

    @property
    def size(self) -> int:
        return sum(count * width for count, width in self.sections)

    def held(self, ranks: Ranks) -> list[range]:
        return Split(0, self.sections).held(ranks.tensor.rank, ranks.tensor.size)

    def problem(self, ranks: Ranks) -> str | None:
        (count, _), size = self.sections[0], ranks.tensor.size
        if count % size and (size % count or not self.copied):
            return f"tp must divide{' or be a multiple of' * self.copied} {self.key}, which is {count}"
        if self.paired and count // size % 2:
            return f"unless model.dtype is float32, each rank must hold an even share of {self.key}, which is {count}"
        return None


@dataclass(frozen=True)
class Inner:
    """The inner width of a feed-forward layer or, if `routed`, of each routed expert."""

    key: str
    size: int
    unit: int
    routed: bool = False

    def held(self, ranks: Ranks) -> list[range]:
        return [shard_range(self.size, self.unit, self._process_group(ranks))]

    def problem(self, ranks: Ranks) -> str | None:
        if (parts := self._process_group(ranks).size) > -(-self.size // self.unit):
            return f"{self.key}, which is {self.size}, cannot be cut into {parts} parts in units of {self.unit}"
        return None

    def _process_group(self, ranks: Ranks) -> ProcessGroup:
        return expert_process_group(ranks) if self.routed else ranks.tensor


@dataclass(frozen=True)
class Experts:
    key: str
    size: int

    def held(self, ranks: Ranks) -> list[range]:
        return [held_experts(self.size, ranks)]

    def problem(self, ranks: Ranks) -> str | None:
        return f"ep must not exceed {self.key}, which is {self.size}" if ranks.expert_groups > self.size else None


@dataclass(frozen=True)
class Tokens:
    size: int

    def held(self, ranks: Ranks) -> list[range]:
        return [vocabulary_range(self.size, ranks.tensor)]

    def problem(self, ranks: Ranks) -> str | None:
        return None


Division = Heads | Inner | Experts | Tokens


class Rule(NamedTuple):
    """How the tensors whose names match are sharded.

    An axis of another length, such as a scale tensor's, is cut at the same fractions.
    """

    pattern: str  # of whole names
    axes: tuple[Division | None, ...]  # the leading ones; None is whole
    experts: Experts | None = None  # set if each expert has its own tensor
    padded: int = 1  # on the device, a rank's shard of the last axis is padded to a multiple of this


@dataclass(frozen=True)
class ShardingPlan:
    """The first rule that matches a tensor applies. A tensor with no rule is replicated on every rank."""

    rules: list[Rule]
    unused: dict[str, str]  # patterns of the stored tensors that are not loaded, each with the reason that users read
    on_host: Callable[[str], bool] = lambda name: False
    splits_tokens: bool = False  # the family's `forward` honours `Ranks.context`

    def why_unused(self, name: str) -> str | None:
        return next((reason for pattern, reason in self.unused.items() if re.fullmatch(pattern, name)), None)

    def problem(self, ranks: Ranks) -> str | None:
        if ranks.attention_cp and not self.splits_tokens:
            return "it cannot split a step's tokens, which attention_cp needs"
        divisions = dict.fromkeys(each for rule in self.rules for each in (*rule.axes, rule.experts) if each)
        if (ranks.expert_groups > 1 or ranks.attention_dp) and not any(isinstance(d, Experts) for d in divisions):
            return "ep and attention_dp need routed experts, and it has none"
        return next(filter(None, (division.problem(ranks) for division in divisions)), None)

    def layouts(self, tp: int, like: Ranks = ONE_RANK) -> Iterator[Ranks]:
        """The valid layouts that treat attention as `like` does, each as its rank 0.

        Those with whole experts come first, because sharded experts run slower.
        """
        group = ProcessGroup(0, tp)
        candidates = (replace(like, all=group, expert_groups=ep) for ep in range(tp, 0, -1) if tp % ep == 0)
        return (ranks for ranks in candidates if self.problem(ranks) is None)

    def check(self, ranks: Ranks) -> None:
        if (problem := self.problem(ranks)) is None:
            return
        modes = ranks, Ranks(attention_dp=not ranks.has_own_tokens)
        same_size = [describe(each) for mode in modes for each in self.layouts(ranks.all.size, mode)]
        sizes = [str(tp) for tp in range(1, MOST_RANKS + 1) if any(self.layouts(tp))]
        nearest = f", and these would work: {'; '.join(same_size[:3])}" if same_size else ""
        advice = f". Without attention_dp it takes a tp of {', '.join(sizes)}{nearest}" if sizes else ""
        raise ConfigError(f"the model cannot run with {describe(ranks)}: {problem}{advice}")


def swiglu_rules(prefix: str, inner: Inner, experts: Experts | None = None, padded: int = 1) -> list[Rule]:
    """The matrices, scales and biases under `prefix`, by either set of names."""
    return [
        Rule(rf"{prefix}\.(w[123]\.weight_scale_2|down_proj\.bias)", (), experts),
        Rule(rf"{prefix}\.(w[13]|gate_proj|up_proj)\..+", (inner,), experts),
        Rule(rf"{prefix}\.(w2|down_proj)\..+", (None, inner), experts, padded),
    ]

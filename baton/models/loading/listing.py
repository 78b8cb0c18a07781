"""Lists the tensors that a config.json implies, by building its model on tensors that have no memory."""

import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from baton.distributed.process_group import ProcessGroup, Ranks
from baton.distributed.sharding_plan import Experts, ShardingPlan
from baton.models.loading.digests import EXPERT_NUMBER
from baton.models.loading.stored import KINDS, Stored
from baton.models.loading.weights import RandomWeights

META = torch.device("meta")


class ListedWeights(RandomWeights):
    def __init__(self) -> None:
        self._device = META
        self._stored: dict[str, Stored] = {}

    def list_tensors(self, plan: ShardingPlan, build: Callable[[Ranks], None]) -> dict[str, Stored]:
        """`build` makes a rank's model from these weights. One with few experts is far quicker than the whole."""
        divisions = [each for rule in plan.rules for each in (*rule.axes, rule.experts) if isinstance(each, Experts)]
        ranks = min((each.size for each in divisions), default=1)
        logging.disable(logging.WARNING)  # warnings about values would be false
        try:
            with _WithoutValues():
                build(Ranks(ProcessGroup(0, ranks), ranks, attention_dp=ranks > 1))
        finally:
            logging.disable(logging.NOTSET)
        stored = dict(self._stored)
        for name, tensor in self._stored.items():
            if experts := next((rule.experts for rule in plan.rules if re.fullmatch(rule.pattern, name)), None):
                stored |= {EXPERT_NUMBER.sub(str(each), name): tensor for each in range(experts.size)}
        return stored

    def _draw(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, mean: float, std: float) -> Tensor:
        self._stored[name] = Stored(Path(), 0, math.prod(shape) * dtype.itemsize, shape, KINDS[dtype])
        return torch.empty(shape, dtype=dtype, device=META)


class _WithoutValues(TorchFunctionMode):
    """Says yes to any question about values. Loading asks those only to choose among layouts of the same weights."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__bool__, torch.equal) and args[0].is_meta:
            return True
        return args[0] if func is Tensor.cpu and args[0].is_meta else func(*args, **kwargs or {})

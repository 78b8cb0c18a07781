"""What a layer needs to find and read its weights."""

from functools import cached_property

import torch
from torch import Tensor

from baton.models.base import ModelSource
from baton.models.deltanet.config import HybridConfig
from baton.models.layers.mtp import DEFAULT_DRAFTS


class Loader:
    def __init__(self, source: ModelSource, config: HybridConfig) -> None:
        self.source, self.config = source, config

    @property
    def max_drafts(self) -> int:
        return self.source.speculation.drafts(DEFAULT_DRAFTS if self.has("mtp.") else 0)

    @property
    def loads_mtp(self) -> bool:
        return self.source.speculation.method == "auto" and self.max_drafts > 0

    @property
    def root(self) -> str:
        """The prefix of the language model's tensors."""
        return "model.language_model" if self.has("model.language_model.") else "model"

    def has(self, prefix: str) -> bool:
        """Whether any tensor's name starts so. Releases and exporters differ in their names."""
        return any(name.startswith(prefix) for name in self._names)

    def norm(self, name: str, size: int) -> Tensor:
        """A norm's gain. Checkpoints store gain - 1, and adding the 1 in a 16-bit type would lose bits."""
        return 1 + self.source.weights.read(f"{name}.weight", (size,), torch.float32, std=0.1)

    @cached_property
    def _names(self) -> list[str]:
        if self.source.settings.weights == "random":
            return ["mtp."] * self.config.mtp_num_hidden_layers
        return self.source.weights.names()

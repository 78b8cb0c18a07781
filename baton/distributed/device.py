"""Chooses the device on which a rank computes."""

import torch

from baton.config.schema import ModelConfig
from baton.errors import ConfigError


def choose_device(settings: ModelConfig, gpu: int) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise ConfigError(f"model.device: GPU {gpu} was asked for, but torch sees {torch.cuda.device_count()}")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)

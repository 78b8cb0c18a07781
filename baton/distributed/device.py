"""Chooses the device on which a rank computes."""

import logging
import os
from pathlib import Path

import torch

from baton.config.schema import ModelConfig
from baton.errors import ConfigError

logger = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor, and the start of a PCI class
_DEVICE_FILES = Path("/dev")


def choose_device(settings: ModelConfig, gpu: int) -> torch.device:
    if settings.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if settings.device == "cuda":
            raise ConfigError(f"model.device: GPU {gpu} was asked for, but torch sees none: {why_cuda_is_unusable()}")
        if has_nvidia_gpu():
            logger.warning(
                "model.device is auto, and runs on the CPU although this machine has an NVIDIA GPU: %s",
                why_cuda_is_unusable(),
            )
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise ConfigError(f"model.device: GPU {gpu} was asked for, but torch sees {torch.cuda.device_count()}")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def has_nvidia_gpu() -> bool:
    """The PCI bus shows a card that has no driver. Device files show one in a sandbox that hides the bus."""
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or any(
        (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER)
        for device in _PCI_DEVICES.glob("*")
    )


def why_cuda_is_unusable() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{error}{hint}"
    return f"CUDA finds no device{hint}"

"""The sampling settings that a checkpoint recommends."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from baton.errors import CheckpointError

_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_SETTINGS: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_k": Annotated[int, Meta(ge=-1)],
    "top_p": _Share,
    "min_p": _Share,
    "repetition_penalty": Annotated[float, Meta(ge=0.01, le=100)],
    "presence_penalty": _Penalty,
    "frequency_penalty": _Penalty,
}


def read_sampling_defaults(generation_config: dict[str, Any], origin: Path) -> dict[str, float]:
    """By the names of the request fields that they stand in for."""
    defaults = {}
    for name, kind in _SETTINGS.items():
        if generation_config.get(name) is not None:
            try:
                defaults[name] = msgspec.convert(generation_config[name], kind, strict=False)
            except msgspec.ValidationError as error:
                raise CheckpointError(f"{origin}: {name}: {error}") from error
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults

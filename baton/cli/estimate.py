"""`baton estimate`."""

from pathlib import Path
from typing import Annotated

import typer

from baton.cli.workload import positive
from baton.config.load import load_config, override
from baton.config.schema import GPU_SHARE


def estimate(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.", show_default=False)],
    gpu_gb: Annotated[float, typer.Option(help="The memory of one GPU.", callback=positive)] = 80.0,
    config: Annotated[Path | None, typer.Option(help="A file of settings.")] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
) -> None:
    """Check a model's config.json, and show the memory of its weights and the smallest layout that fits.

    It needs no GPU, and downloads no weights.
    """
    chosen = load_config(config, [*(settings or []), override("model.name", model)])

    from baton.models.registry import estimate_weights

    room = int(gpu_gb * 1e9 * (chosen.decode.memory_fraction or GPU_SHARE))
    print(estimate_weights(chosen.model, chosen.speculation).summary(room))

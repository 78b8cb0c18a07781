"""`baton measure`."""

import gc
import os
import platform
import sys
from pathlib import Path
from typing import Annotated

import typer

from baton.cli.logs import LogLevelOption, set_log_level, start_log
from baton.config.load import as_overrides, load_config, override
from baton.errors import BatonError


def measure(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.", show_default=False)] = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("costs.json"),
    context: Annotated[int | None, typer.Option(help="The longest to time; by default 16 steps' worth.", min=1)] = None,
    config: Annotated[Path | None, typer.Option(help="A file of settings. The decode worker's apply.")] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
    log_level: LogLevelOption = None,
) -> None:
    """Time a model's steps on this machine, with and without drafts, for `baton simulate`."""
    named = [override("model.name", model)] if model else []
    level = start_log("measure", log_level)
    chosen = load_config(config, [*(settings or []), *named, *level])
    set_log_level(chosen.log)
    if chosen.decode.tp > 1:
        raise BatonError(f"decode.tp is {chosen.decode.tp}, but only a worker of one rank can be measured")
    if out.exists() or not os.access(out.parent, os.W_OK):
        raise BatonError(f"{out} exists; choose another name" if out.exists() else f"cannot write in {out.parent}")

    import torch

    from baton.bench.simulation.costs import Costs, StepTimes
    from baton.engine.startup import build_engine
    from baton.engine.step_profile import METHOD, StepProfile
    from baton.models.registry import load_model

    worker = chosen.decode
    if worker.threads:
        torch.set_num_threads(worker.threads)
    loaded = load_model(chosen.model, chosen.speculation, gpu=worker.gpu or 0)
    engine, _ = build_engine(loaded, worker, report=lambda activity: None)
    gc.freeze()  # as a worker does
    scheduler = engine.scheduler
    profile = StepProfile(engine, loaded.model.vocab_size, context or 16 * scheduler.budget.step_tokens)
    on_gpu = loaded.device.type == "cuda"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    costs = Costs(
        model=Path(chosen.model.name).name,
        device=torch.cuda.get_device_name(loaded.device) if on_gpu else cpu,
        method=METHOD,
        settings=[each for each in as_overrides(chosen) if not each.startswith("model.name=")],
        max_length=scheduler.max_length,
        step_tokens=scheduler.budget.step_tokens,
        block_counts={name: pool.capacity + 1 for name, pool in scheduler.cache.pools.items()},
        cache_spec=scheduler.cache.spec,
        timings=profile.run(worker.max_running, lambda activity: print(activity, file=sys.stderr)),
        host_computes=not on_gpu,
        runs_ahead=on_gpu and engine.overlap,
        graphs=sorted({(bucket.tokens, bucket.tail or 0) for bucket in scheduler.buckets.for_prompts}),
        drafts=loaded.drafts,
        draft_reach=loaded.draft_reach,
    )
    costs.write(out)
    print(
        f"wrote {len(costs.timings)} timings to {out}; the fit is off by {StepTimes(costs).mean_error:.1%} on average"
    )

"""Builds an engine: compiles its kernels, and gives the cache whatever memory is left."""

from collections.abc import Callable

import psutil
import torch

from baton.cache.manager import CacheManager
from baton.cache.sizing import SMALL_BATCH, block_counts, default_max_running
from baton.config.schema import GPU_SHARE, RAM_SHARE, WorkerConfig
from baton.engine.engine import Engine
from baton.engine.lockstep import LockstepEngine, Proposal
from baton.engine.runner.runner import Runner
from baton.engine.runner.step import Step
from baton.engine.runner.warm_up import warm_up
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget
from baton.models.registry import LoadedModel

_GPU_HEADROOM = 1536 << 20  # for the CUDA context, graphs and fragmentation, which the warm-up does not measure
_LOGIT_COPIES = 4  # for each output: the model's, the sampler's, its scratch, and the tables of penalties


def build_engine(
    loaded: LoadedModel,
    settings: WorkerConfig,
    *,
    generates: bool = True,
    staging_bytes: int = 0,
    report: Callable[[str], None] = print,
    tell: Callable[[Step | Proposal], None] = lambda message: None,
) -> tuple[Engine, Runner]:
    """All of a worker's ranks build theirs at once, and `tell` reaches the others."""
    spec, ranks, on_gpu = loaded.model.cache_spec, loaded.ranks, loaded.device.type == "cuda"
    step_tokens = settings.step_tokens or (8192 if on_gpu else 512)
    fraction = settings.memory_fraction or (GPU_SHARE if on_gpu else RAM_SHARE)
    max_running = settings.max_running or (_gpu_max_running(loaded, fraction) if on_gpu else SMALL_BATCH)
    draft_budget = DraftBudget(loaded.drafts if generates else 0, loaded.speculation.shorten)
    runs_ahead = not any(ranks.all.exchange(loaded.model.waits_for_device))  # which may depend on a node's memory
    runner = Runner(loaded, max_running, step_tokens, draft_budget.widest)
    if on_gpu:
        runner.graphs.reserve(warm_up(runner, loaded, max_running, step_tokens, draft_budget.widths, report))
        free, total = torch.cuda.mem_get_info(loaded.device)
        budget = min(int(fraction * total) - torch.cuda.memory_reserved(), free) - _GPU_HEADROOM
    else:
        memory = psutil.virtual_memory()
        budget = min(int(fraction * memory.total), memory.available)
    counts = block_counts(
        spec.on_each_of(ranks.tensor.size),
        min(ranks.all.exchange(budget - staging_bytes)),
        max_running=max_running,
        step_tokens=step_tokens,
        draft_reach=loaded.draft_reach,
        max_tokens=settings.cache_tokens,
    )
    runner.allocate_cache(counts)
    if on_gpu and runs_ahead and settings.cuda_graphs and ranks.all.fits_graphs:
        report("capturing graphs")
        if generates:
            runner.buckets.add_for_streams(max_running)
        runner.buckets.add_for_prompts(spec, max_running, step_tokens)
        runner.capture_graphs(draft_budget.widths)
    cache = CacheManager(spec, counts)
    scheduler = Scheduler(cache, max_running, step_tokens, loaded.max_length, loaded.draft_reach, runner.buckets)
    overlap = settings.overlap and runs_ahead
    if ranks.attention_dp:
        place = ranks.all.rank, ranks.all.size
        return LockstepEngine(scheduler, runner, draft_budget, *place, tell, overlap=overlap), runner
    runner.on_launch = tell
    return Engine(scheduler, runner, draft_budget, overlap=overlap), runner


def _gpu_max_running(loaded: LoadedModel, fraction: float) -> int:
    """It follows from the card's size and not from what is free, so that it is the same at every start."""
    ranks, total = loaded.ranks, torch.cuda.mem_get_info(loaded.device)[1]
    budget = min(ranks.all.exchange(int(fraction * total) - torch.cuda.memory_allocated()))
    place_bytes = _LOGIT_COPIES * (2 + loaded.drafts) * loaded.model.vocab_size * 4
    return default_max_running(
        loaded.model.cache_spec.on_each_of(ranks.tensor.size), budget, place_bytes, loaded.draft_reach
    )

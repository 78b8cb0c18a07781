"""Builds an engine: compiles its kernels, and gives the cache whatever memory is left."""

from collections.abc import Callable

import psutil
import torch

from baton.cache.manager import CacheManager
from baton.cache.sizing import block_counts
from baton.config.schema import GPU_SHARE, RAM_SHARE, WorkerConfig
from baton.engine.engine import Engine
from baton.engine.runner import Runner
from baton.engine.scheduler import Scheduler
from baton.models.registry import LoadedModel

Report = Callable[[str], None]
_GPU_HEADROOM = 1536 << 20  # for the CUDA context, graphs and fragmentation, which the rehearsal does not measure


def build_engine(
    loaded: LoadedModel, settings: WorkerConfig, *, staging_bytes: int = 0, report: Report = print
) -> Engine:
    spec, on_gpu = loaded.model.cache_spec, loaded.device.type == "cuda"
    step_tokens = settings.step_tokens or (8192 if on_gpu else 512)
    fraction = settings.memory_fraction or (GPU_SHARE if on_gpu else RAM_SHARE)
    if on_gpu:
        peak = _rehearse(loaded, settings.max_running, step_tokens, report)
        free, total = torch.cuda.mem_get_info(loaded.device)
        budget = min(int(fraction * total), free + torch.cuda.memory_reserved()) - peak - _GPU_HEADROOM
    else:
        memory = psutil.virtual_memory()
        budget = min(int(fraction * memory.total), memory.available)
    counts = block_counts(
        spec,
        budget - staging_bytes,
        max_running=settings.max_running,
        step_tokens=step_tokens,
        max_tokens=settings.cache_tokens,
    )
    runner = Runner(loaded, counts, settings.max_running)
    if on_gpu and settings.cuda_graphs:
        report("capturing graphs")
        runner.capture_graphs()
    scheduler = Scheduler(CacheManager(spec, counts), settings.max_running, step_tokens)
    return Engine(scheduler, runner, overlap=settings.overlap)


def _rehearse(loaded: LoadedModel, max_running: int, step_tokens: int, report: Report) -> int:
    """Run every size of step once. Returns the most memory in use, weights included."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    runner = Runner(loaded, {group.name: 1 for group in loaded.model.cache_spec.groups}, max_running)
    longest = loaded.max_length
    shapes = [(sequences, 1, longest) for sequences in _powers_of_two(min(max_running, step_tokens))]
    for tokens in _powers_of_two(min(step_tokens, longest)):
        shapes += [(1, tokens, tokens), (1, tokens, longest)]
    shapes.append((max(1, step_tokens // longest), min(step_tokens, longest), longest))
    for done, shape in enumerate(shapes):
        report(f"compiling kernels {done / len(shapes):.0%}")
        runner.rehearse(*shape)
    del runner
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated()


def _powers_of_two(limit: int) -> list[int]:
    """Up to and including `limit` itself."""
    return sorted({1 << exponent for exponent in range(limit.bit_length())} | {limit})

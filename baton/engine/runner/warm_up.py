"""Runs every size of step on the scratch block, to compile its kernels and to find the peak of memory."""

from collections.abc import Callable

import torch

from baton.engine.runner.runner import Runner
from baton.engine.scheduler.plan import Chunk, Plan, needs_of
from baton.engine.scheduler.prompt_budget import scored_tokens
from baton.engine.scheduler.sequence import Sequence
from baton.images import Image
from baton.messages import Job
from baton.models.registry import LoadedModel
from baton.sampling import Sampling

_COSTLIEST = Sampling(max_tokens=1, temperature=1, presence_penalty=1, top_logprobs=1)


def warm_up(
    runner: Runner,
    loaded: LoadedModel,
    max_running: int,
    step_tokens: int,
    widths: list[int],
    report: Callable[[str], None],
) -> int:
    """Returns the GPU memory that the largest step needs."""

    def chunk(tokens: int, context: int, images: tuple[Image, ...] = ()) -> Chunk:
        sequence = Sequence(loaded.model.cache_spec, 0, Job([0] * tokens, 0, _COSTLIEST, images=images))
        sequence.replay_floor = context if loaded.encoder_only else 0
        return Chunk(sequence, context - tokens, [0] * tokens, not loaded.encoder_only, tokens)

    longest, image = loaded.max_length, loaded.model.smallest_image
    anchor = chunk(1, max(1, longest - loaded.draft_reach))._replace(reach=max(1, loaded.draft_reach))
    steps = [([anchor] * count, list[Chunk](), width) for width in widths for count in _powers_of_two(max_running)]
    for tokens in _powers_of_two(min(step_tokens, longest)):
        steps.append(([], [chunk(tokens, tokens)], 0))
        if tokens > 1:  # one stream far along sizes the buffers for a long context, without all the work
            steps.append(([anchor], [chunk(tokens - 1, tokens - 1)], widths[-1]))
        if image and image.stop <= tokens:
            steps.append(([], [chunk(tokens, tokens, (image,))], 0))
    if not loaded.encoder_only:
        tokens = min(scored_tokens(step_tokens), longest)
        steps.append(([], [chunk(tokens, tokens)._replace(scored=tokens - 1)], 0))
    if loaded.ranks.attention_dp:  # one rank's streams can meet another's whole budget of prompt
        tokens = min(step_tokens, longest)
        steps.append(([anchor] * max_running, [chunk(tokens, tokens)], widths[-1]))
    if step_tokens > longest:
        steps.append(([], [chunk(longest, longest)] * (step_tokens // longest), 0))
    if loaded.encoder_only:  # it samples nothing, so it has no streams
        steps = [([], streams + prompts, 0) for streams, prompts, _ in steps if prompts]
    torch.cuda.reset_peak_memory_stats()
    for done, (streams, prompts, width) in enumerate(steps):
        report(f"compiling kernels {done / len(steps):.0%}")
        runner.launch(Plan(streams, prompts, width, [anchor.sequence], [], needs_of(streams, prompts))).result()
    working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return working


def _powers_of_two(limit: int) -> list[int]:
    """Up to and including `limit` itself."""
    return sorted({1 << exponent for exponent in range(limit.bit_length())} | {limit})

"""Turns plans into device work. Every step is one upload, and then three stages: draft, forward and sample."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from baton.engine.runner.copies import Download, upload_into
from baton.engine.runner.graphs import Graphs, use_side_stream
from baton.engine.runner.inputs import DEPTH, OUTPUTS, exact_bucket, lay_out
from baton.engine.runner.step import Span, Step, step_of
from baton.engine.runner.tables import Tables, entries_for
from baton.engine.sampling.pending_step import PendingStep
from baton.engine.sampling.sampler import Sampler
from baton.engine.scheduler.buckets import Bucket, Buckets, aligned
from baton.engine.scheduler.plan import Plan
from baton.engine.speculation.drafting import Drafting
from baton.engine.speculation.ngram import NgramDrafter
from baton.models.batch import ImageRun
from baton.models.cache_tensors import CacheTensors
from baton.models.registry import LoadedModel


class Runner:
    def __init__(self, loaded: LoadedModel, max_running: int, step_tokens: int, drafts: int) -> None:
        """Until `allocate_cache`, there is only the scratch block."""
        model, device, spec = loaded.model, loaded.device, loaded.model.cache_spec
        if device.type == "cuda":
            use_side_stream(device)
        self._loaded = loaded
        self.on_launch: Callable[[Step], None] = lambda step: None
        self.buckets = Buckets(loaded.max_length, drafts)
        self.graphs = Graphs(device)
        self.allocate_cache({group.name: 1 for group in spec.groups})
        outputs = max_running * (2 + drafts)  # padded streams with their drafts, and prompts
        entries = aligned(outputs + step_tokens + spec.overrun_tokens + 2)
        self._tables = Tables(spec, max_running, loaded.max_length, entries, device)
        self.sampler = Sampler(self._tables, self.graphs, outputs, model.vocab_size)
        self._images: dict[int, tuple[int, Tensor]] = {}  # by row: the image that its last chunk ended in, and where
        self._ngrams = None
        if drafts and model.drafter is None:
            self._ngrams = NgramDrafter(drafts, max_running, loaded.max_length, model.vocab_size, device)
        drafter = model.drafter or self._ngrams
        self.drafting = drafter and Drafting(drafter, self._tables, self.sampler, outputs)

    def allocate_cache(self, block_counts: dict[str, int]) -> None:
        loaded = self._loaded
        self.cache = CacheTensors(
            loaded.model.cache_spec.on_each_of(loaded.ranks.tensor.size), block_counts, loaded.device
        )

    @torch.no_grad()
    def capture_graphs(self, widths: list[int]) -> None:
        """Largest first, so that the others fit in its memory."""
        for bucket in reversed(self.buckets.for_prompts):
            self.graphs.capture(self._forward, bucket)
        for width in reversed(widths):
            for count in reversed(self.buckets.stream_counts):
                self.graphs.capture(self._forward, self.buckets.for_streams(count, width))
                if width:
                    self.graphs.capture(self._draft, count, width, self._loaded.max_length)
        self.sampler.capture_graphs()

    @torch.no_grad()
    def launch(self, plan: Plan) -> PendingStep:
        """Queue one step, without waiting for the device."""
        step = step_of(plan, self.buckets)
        self.on_launch(step)
        needs_drafts = any(chunk.sequence.grammar for chunk in plan.chunks)
        return PendingStep(plan, step, self.sampler, *self.run(step, download_drafts=needs_drafts))

    @torch.no_grad()
    def run(self, step: Step, *, download_drafts: bool = False) -> tuple[Tensor | None, Download | None]:
        """All of a step but its sampling. Returns an eager step's logits, and the drafts if they were asked for."""
        loaded, tables, drafts = self._loaded, self._tables, None
        loaded.ranks.replica.broadcast(tables.newest)  # only the first rank samples
        tables.add_blocks(step.new_blocks)
        self.sampler.tables.start(step.new_rows)
        for row, _, tokens, _ in step.new_rows:
            self._images.pop(row, None)
            if self._ngrams:
                self._ngrams.start(row, tokens)
        bucket = self.buckets.choose(step.needs, step.width) or exact_bucket(step, loaded.drafts)
        entries = max(entries_for(bucket), self.sampler.padded(bucket.outputs))
        upload_into(tables.inputs[:entries], lay_out(step, bucket, entries))
        if step.width:
            context = loaded.max_length if self.buckets.stream_counts else bucket.context
            self.graphs.run(self._draft, len(step.streams), step.width, context)
            if download_drafts:
                drafts = Download(loaded.device, tables.inputs[: step.stream_tokens, OUTPUTS, : DEPTH + 1].clone())
        extras = {"images": self._image_runs(step)} if step.needs.is_irregular else {}
        return self.graphs.run(self._forward, bucket, **extras), drafts

    def _draft(self, streams: int, width: int, context: int) -> None:
        assert self.drafting
        self.drafting.write_drafts(self.cache, streams, width, context)

    def _forward(self, bucket: Bucket, images: tuple[ImageRun, ...] = ()) -> Tensor:
        batch = replace(self._tables.batch(bucket), images=images)
        if self._ngrams:
            self._ngrams.record(batch)
        logits = self._loaded.model.forward(batch, self.cache)
        if count := min(len(logits), len(self.sampler.logits)):
            self.sampler.logits[:count] = logits[:count]
        # Once the first rank's step has ended, all have written their rows, so a transfer may copy them.
        self._loaded.ranks.replica.all_gather(self._tables.newest[0])
        return logits

    def _image_runs(self, step: Step) -> tuple[ImageRun, ...]:
        runs, first = [], step.stream_tokens
        for span in step.prompts:
            runs += self._encode_images(span, first)
            first += len(span.tokens)
        return tuple(runs)

    def _encode_images(self, span: Span, first: int) -> list[ImageRun]:
        runs, stop = [], span.start + len(span.tokens)
        for image in span.images:
            start, vectors = self._images.pop(span.row, (-1, None))
            if vectors is None or start != image.start:
                with self.graphs.in_pool():
                    vectors = self._loaded.model.encode_image(image)
                vectors = vectors.clone()  # out of the pool, since later steps may need them
            if image.stop > stop:
                self._images[span.row] = image.start, vectors
            position = max(image.start, span.start)
            runs.append(
                ImageRun(first + position - span.start, position, vectors[position - image.start : stop - image.start])
            )
        return runs

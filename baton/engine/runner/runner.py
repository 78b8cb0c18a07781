"""Turns plans into device work."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from baton.engine.runner.copies import upload
from baton.engine.runner.graphs import Graphs
from baton.engine.runner.short_prompts import Shape, run_padded
from baton.engine.runner.step import NewRow, Span, Step, span_of
from baton.engine.runner.tables import COLUMNS, EncodedImages, Tables, aligned, token_columns
from baton.engine.sampling.sampler import Outputs, PendingStep, Sampler
from baton.engine.scheduler.plan import Plan
from baton.engine.speculation.drafting import DecodeStep
from baton.engine.speculation.ngram import NgramDrafter
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.registry import LoadedModel


class Runner:
    def __init__(self, loaded: LoadedModel, block_counts: dict[str, int], max_running: int) -> None:
        model, device = loaded.model, loaded.device
        self._loaded = loaded
        self._max_running = max_running
        self.on_launch: Callable[[Step], None] = lambda step: None
        self.cache = CacheTensors(model.cache_spec.on_each_of(loaded.ranks.tensor.size), block_counts, device)
        self._images: EncodedImages = {}  # for each row, at most the one that its last chunk ended in
        self._tables = Tables(model.cache_spec, max_running, loaded.max_length, device)
        self._sampler = Sampler(max_running, model.vocab_size, device)
        self._ngrams = None
        if loaded.drafts and model.drafter is None:
            self._ngrams = NgramDrafter(loaded.drafts, max_running, loaded.max_length, model.vocab_size, device)
        counting = torch.arange(aligned(max_running * (1 + loaded.drafts)) + 1, dtype=torch.int32, device=device)
        drafter = model.drafter or self._ngrams
        self._decode_step = DecodeStep(self._forward, drafter, self.cache, self._tables, self._sampler, counting)
        self._graphs: Graphs | None = None
        self.prompt_shapes: list[Shape] = []  # a step that one of these holds is padded to the first that does

    @torch.no_grad()
    def capture_graphs(self, widths: list[int]) -> None:
        def decode(size: int, width: int, columns: Tensor) -> Outputs:
            return self._decode_step(columns.view(COLUMNS, -1), size, width, self._loaded.max_length)

        self._graphs = Graphs(self._loaded, self._max_running)
        self._graphs.capture_prompts(self._padded, self.prompt_shapes)
        self._graphs.capture_decodes(decode, widths)

    @torch.no_grad()
    def launch(self, plan: Plan, padding: Iterable[Span] = ()) -> PendingStep:
        """Queue one step, without waiting for the device."""
        rows = [NewRow(each.row, each.sampling, each.tokens if self._ngrams else []) for each in plan.new_rows]
        step = Step([*map(span_of, plan.chunks), *padding], rows, plan.new_blocks, plan.is_decode, plan.width)
        self.on_launch(step)
        return PendingStep(plan.chunks, self.run(step), self._sampler, self._tables)

    @torch.no_grad()
    def run(self, step: Step) -> Outputs:
        """All of a step but its sampling."""
        self._tables.share_newest(self._loaded.ranks.tensor)
        self._tables.add_blocks(step.new_blocks)
        if step.new_rows:
            self._sampler.start(step.new_rows)
        for row, _, tokens in step.new_rows:
            self._images.pop(row, None)
            if self._ngrams:
                self._ngrams.start(row, tokens)
        return self._decode(step.spans, step.width) if step.is_decode else self._mixed(step.spans)

    def _decode(self, spans: list[Span], width: int) -> Outputs:
        if self._graphs and self._graphs.holds_decodes:
            return self._graphs.replay_decode(spans, width)
        (columns,) = upload(self._loaded.device, token_columns(spans, aligned(len(spans))))
        max_context = max(span.start for span in spans) + (self._loaded.draft_reach if width else 1)
        return self._decode_step(columns, len(spans), width, max_context)

    def _mixed(self, spans: list[Span]) -> Outputs:
        if shape := next((each for each in self.prompt_shapes if each.holds(spans)), None):
            inputs = shape.inputs(spans)
            if self._graphs:
                return self._graphs.replay(shape, inputs)
            return self._padded(shape, *upload(self._loaded.device, inputs))
        batch = self._tables.batch(spans, {span.row: self._encode_images(span) for span in spans if span.images})
        return Outputs.of(self._forward(batch), batch)

    def _padded(self, shape: Shape, inputs: Tensor) -> Outputs:
        return run_padded(self._forward, self._tables, shape, inputs, self._loaded.max_length)

    def _forward(self, batch: Batch) -> Tensor:
        if self._ngrams:
            self._ngrams.record(batch)
        return self._loaded.model.forward(batch, self.cache)

    def _encode_images(self, span: Span) -> dict[int, Tensor]:
        kept, encode = self._images.pop(span.row, {}), self._loaded.model.encode_image
        encoded = {image.start: kept[image.start] if image.start in kept else encode(image) for image in span.images}
        if (last := span.images[-1]).stop > span.start + len(span.tokens):
            self._images[span.row] = {last.start: encoded[last.start]}
        return encoded

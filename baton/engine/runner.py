"""Turns plans into device work."""

import torch
from torch import Tensor

from baton.engine.decoding import DecodeStep
from baton.engine.device import upload
from baton.engine.graphs import DecodeGraphs
from baton.engine.ngram import NgramDrafter
from baton.engine.plan import Chunk, Plan
from baton.engine.sampler import Outputs, PendingStep, Sampler
from baton.engine.tables import Span, Tables, aligned, token_columns
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.registry import LoadedModel


class Runner:
    def __init__(self, loaded: LoadedModel, block_counts: dict[str, int], max_running: int) -> None:
        model, device = loaded.model, loaded.device
        self._loaded = loaded
        self._max_running = max_running
        self.cache = CacheTensors(model.cache_spec, block_counts, device)
        self._tables = Tables(model.cache_spec, max_running, loaded.max_length, device)
        self._sampler = Sampler(max_running, model.vocab_size, device)
        self._ngrams = None
        if loaded.drafts and model.drafter is None:
            self._ngrams = NgramDrafter(loaded.drafts, max_running, loaded.max_length, model.vocab_size, device)
        counting = torch.arange(aligned(max_running * (1 + loaded.drafts)) + 1, dtype=torch.int32, device=device)
        drafter = model.drafter or self._ngrams
        self._decode_step = DecodeStep(self._forward, drafter, self.cache, self._tables, self._sampler, counting)
        self._graphs: DecodeGraphs | None = None

    @torch.no_grad()
    def capture_graphs(self, widths: list[int]) -> None:
        self._graphs = DecodeGraphs(self._decode_step, self._loaded, self._max_running, widths)

    @torch.no_grad()
    def launch(self, plan: Plan) -> PendingStep:
        """Queue one step, without waiting for the device."""
        self._tables.add_blocks(plan.new_blocks)
        if plan.new_rows:
            self._sampler.start(plan.new_rows)
        if self._ngrams:
            for sequence in plan.new_rows:
                self._ngrams.start(sequence.row, sequence.tokens)
        spans = [self._span(chunk) for chunk in plan.chunks]
        outputs = self._decode(spans, plan.width) if plan.is_decode else self._mixed(spans)
        return PendingStep(plan.chunks, outputs, self._sampler, self._tables)

    def _decode(self, spans: list[Span], width: int) -> Outputs:
        if self._graphs:
            return self._graphs.replay(spans, width)
        (columns,) = upload(self._loaded.device, token_columns(spans, aligned(len(spans))))
        max_context = max(span.start for span in spans) + (self._loaded.draft_reach if width else 1)
        return self._decode_step(columns, len(spans), width, max_context)

    def _mixed(self, spans: list[Span]) -> Outputs:
        batch = self._tables.batch(spans)
        last = batch.tail or batch
        rows, positions = (each.index_select(0, batch.outputs) for each in (last.rows, last.positions))
        return Outputs(self._forward(batch), rows, positions)

    def _forward(self, batch: Batch) -> Tensor:
        if self._ngrams:
            self._ngrams.record(batch)
        return self._loaded.model.forward(batch, self.cache)

    def _span(self, chunk: Chunk) -> Span:
        sequence, match = chunk.sequence, chunk.sequence.holding.match
        floors = sequence.replay_floor, match.window_floor
        images = self._encode_images(chunk) if sequence.images else ()
        return Span(sequence.row, chunk.start, chunk.tokens, *floors, match.held, chunk.samples, chunk.scored, images)

    def _encode_images(self, chunk: Chunk) -> tuple[tuple[int, Tensor], ...]:
        kept, encode = chunk.sequence.encoded_images, self._loaded.model.encode_image
        encoded = {
            image.start: kept[image.start] if image.start in kept else encode(image)
            for image in chunk.sequence.images
            if image.start < chunk.start + len(chunk.tokens) and chunk.start < image.stop
        }
        chunk.sequence.encoded_images = dict(list(encoded.items())[-1:])
        return tuple(encoded.items())

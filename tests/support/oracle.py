"""A drafter that knows the answers, so that a test decides how many drafts each round accepts."""

import itertools

import torch


class Oracle:
    """Stands in front of a decode worker's own drafter, and keeps what that would have proposed."""

    def __init__(self, worker, texts, accepted):
        """`texts` are prompts with their replies. `accepted(text number, position)` works on tensors."""
        runner, self._accepted = worker.engine.runner, accepted
        self._inner, device = runner.drafting.drafter, runner.cache.device
        self._depths = torch.arange(self._inner.tokens, device=device)
        width = max(map(len, texts)) + 32
        self._texts = torch.tensor([text + [0] * (width - len(text)) for text in [*texts, []]], device=device)
        self._text_of_row = torch.full((len(runner.sampler.tables.seeds),), len(texts), device=device)
        self.own_drafts = torch.full((len(texts) + 1, width, self._inner.tokens), -1, dtype=torch.int32, device=device)
        launch = runner.launch

        def note_rows_and_launch(plan):
            for sequence in plan.new_rows:
                known = (n for n, text in enumerate(texts) if text[: len(sequence.tokens)] == sequence.tokens)
                self._text_of_row[sequence.row] = next(known, len(texts))
            return launch(plan)

        runner.launch, runner.drafting.drafter = note_rows_and_launch, self
        if runner.buckets.has_graphs and device.type == "cuda":
            runner.capture_graphs(worker.engine.draft_budget.widths)

    def draft(self, anchors, cache, choose):
        text, position = self._text_of_row[anchors.rows], anchors.positions
        self.own_drafts[text, position], _ = self._inner.draft(anchors, cache, choose)
        right = self._texts[text[:, None], position[:, None] + 1 + self._depths]
        is_wrong = self._depths == self._accepted(text, position)[:, None]  # and those after it are right again
        confidence = ((text + position)[:, None] * 7 + self._depths) % 10 / 10
        return torch.where(is_wrong, right ^ 1, right).int(), confidence


def force_widths(worker, *cycle):
    turns = itertools.cycle(cycle)
    worker.engine._width = lambda: next(turns)

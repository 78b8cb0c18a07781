"""Generates. A prompt is either computed here, on the prefix cache, or filled by a prefill worker."""

from baton import messages as m
from baton.engine.scheduler.plan import Prefilled, Sampled
from baton.engine.scheduler.sequence import Fill, Sequence
from baton.worker.behaviour import Behaviour


class DecodeBehaviour(Behaviour):
    def accept(self, order: m.Generate | m.Prefill) -> None:
        if isinstance(order, m.Generate):
            spec, self.worker.restores.borrowed_pace = self.worker.cache.spec, order.pace
            sequence = Sequence(spec, order.request, order.job, chunk_tokens=order.chunk_tokens, loan=order.loan)
            if order.bypass:
                replays_tail = self.worker.config.model.replay_on_generation
                sequence.fill = Fill(sequence.replay_floor if replays_tail else len(sequence.tokens), order.bypass)
            self.worker.add(sequence)

    def on_progress(self, event: Prefilled | Sampled) -> None:
        if isinstance(event, Sampled):
            sequence, sample, finish_reason = event
            scores, sequence.prompt_logprobs = sequence.prompt_logprobs, []
            self.worker.outbox.append(m.Tokens(sequence.key, sample, finish_reason, scores))
            if finish_reason:
                self.worker.end(sequence.key)
                self.worker.scheduler.release_ended()  # a follow-up turn must find the reply's blocks in the index

    def advance(self) -> None:
        self.worker.links.advance()

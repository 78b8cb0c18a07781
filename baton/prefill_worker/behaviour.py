"""Computes prompts, and sends the state that a decode worker lacks while it does."""

from msgspec.structs import replace

from baton import messages as m
from baton.engine.scheduler.plan import Prefilled, Sampled
from baton.engine.scheduler.sequence import Fill, Sequence, State
from baton.worker.behaviour import Behaviour


class PrefillBehaviour(Behaviour):
    """Its sequences are keyed by the transfer id of their hand-off."""

    def accept(self, order: m.Generate | m.Prefill) -> None:
        if isinstance(order, m.Prefill):
            job = replace(order.job, tokens=order.job.tokens[: order.position])
            fill = Fill(order.pull.position, m.Bypass(order.pull.limit)) if order.pull else None
            sequence = Sequence(self.worker.cache.spec, order.transfer, job, fill=fill, yields=order.yields)
            sequence.end = order.position + 1
            self.worker.sender.open(order.transfer, order.peer, order.position, order.wanted, order.parcel_bytes)
            self.worker.add(sequence)

    def on_progress(self, event: Prefilled | Sampled) -> None:
        sequence, sender = event.sequence, self.worker.sender
        sender.collect(sequence.key, sequence.table, sequence.computed)
        stops_short = len(sequence.tokens) < sequence.job.prompt_length
        if isinstance(event, Sampled) or (stops_short and sequence.state is State.ENDED):
            sender.finish(sequence.key, event.sample if isinstance(event, Sampled) else None)
            self.worker.end(sequence.key)

    def advance(self) -> None:
        """Queue a prompt's last parcel behind its last step, while the host has time."""
        if len(launched := self.worker.engine.launched) == 1:
            ending = (c.sequence for c in launched[0].plan.prompts if c.start + c.reach == len(c.sequence.tokens))
            self.worker.sender.collect_early([(each.key, each.table) for each in ending if each.state is State.RUNNING])

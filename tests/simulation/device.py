"""A GPU's memory, steps and copies. Each takes effect when it ends, as late as it could on a real one."""

import numpy as np

from baton.engine.runner.step import step_of
from baton.engine.scheduler.plan import ON_DEVICE, Outcome
from baton.kv_transfer.staging import Staging
from baton.sampling import Logprobs, Sample
from tests.simulation import model
from tests.simulation.model import BLOCK

JUNK = -7
BAD_GRAMMAR = "one that fails at its first token"


class Pending:
    """A step or a copy."""

    is_drawn = True
    value = None

    def ready(self):
        return self.value is not None

    advance = ready

    def result(self):
        return self.value


class GrammarStep(Pending):
    """Its sampling waits until the step before it has been committed, and nothing is launched behind it before that."""

    is_drawn = False

    def advance(self):
        self.is_drawn = True
        return self.ready()


class Runner:
    """Like the real one, it knows a sequence's blocks and newest token only by its row."""

    def __init__(self, process, spec, block_counts, buckets, draft_reach):
        self.memory = {each.name: [[JUNK] * BLOCK for _ in range(block_counts[each.name])] for each in spec.groups}
        self.free_at = 0.0
        self._process, self._spec, self._buckets, self._draft_reach = process, spec, buckets, draft_reach
        self._tables, self._newest, self._jobs = {}, {}, {}

    def launch(self, plan):
        process, step = self._process, step_of(plan, self._buckets)
        pending = GrammarStep() if any(chunk.sequence.grammar for chunk in plan.chunks) else Pending()
        jobs = {sequence.row: sequence.job for sequence in plan.new_rows}
        seconds = (0.004 + 0.0004 * plan.needs.tokens) * process.random.uniform(1, 1.5)
        self.free_at = max(self.free_at, process.timeline.now) + seconds

        def end():
            self._jobs |= jobs
            pending.value = self._run(step)

        process.on_device(self.free_at, end)
        if plan.prompts:
            process.wake(self.free_at - seconds / 10)  # to plan a step behind it
        return pending

    def _run(self, step):
        for group, row, index, block in step.new_blocks:
            self._tables[group, row, index] = block
        samples = [self._decode(span, step.width) for span in step.streams if span.row]
        for span in step.prompts:
            token = self._forward(span, span.tokens, span.start, span.samples)
            samples += [Sample([token])] if span.samples else []
        jobs = [self._jobs[span.row] for span in step.streams + step.prompts if span.samples]
        samples = [
            BAD_GRAMMAR if job.sampling.grammar == BAD_GRAMMAR else each
            for job, each in zip(jobs, samples, strict=True)
        ]
        positions = [span.start + offset for span in step.prompts for offset in range(span.scored)]
        return Outcome(samples, [Logprobs(position, [], []) for position in positions])

    def _decode(self, span, width):
        token, start = self._newest[span.row] if span.tokens[0] == ON_DEVICE else (span.tokens[0], span.start)
        accepted, tokens = self._process.random.randint(0, width), [token]
        for depth in range(accepted + 1):
            tokens.append(self._forward(span, tokens[-1:], start + depth, True))
        for position in range(start + accepted + 1, start + self._draft_reach) if width else ():  # rejected drafts
            for number, blocks in enumerate(self.memory.values()):
                blocks[self._tables[number, span.row, position // BLOCK]][position % BLOCK] = JUNK
        return Sample(tokens[1:], drafted=width, accepted=accepted)

    def _forward(self, span, tokens, start, samples):
        spec, job, stop = self._spec, self._jobs[span.row], start + len(tokens)
        rows, written_from = [], [max(start, min(span.held, stop)), start, start]
        for number, group in enumerate(spec.groups):
            first = max(0, start - group.lookback) // BLOCK if number else 0
            blocks, known = self.memory[group.name], [JUNK] * (first * BLOCK)
            for index in range(first, spec.blocks_for(written_from[number])):
                known += blocks[self._tables.get((number, span.row, index), 0)]
            rows.append(known[: written_from[number]])
        model.run(spec, rows, tokens, start, span.replay_floor, len(job.cache_salt))
        for number, blocks in enumerate(self.memory.values()):
            for position in range(written_from[number], stop):
                blocks[self._tables[number, span.row, position // BLOCK]][position % BLOCK] = rows[number][position]
        if samples:
            self._newest[span.row] = model.next_token(spec, rows, span.replay_floor, job.sampling.seed), stop
            return self._newest[span.row][0]
        return None


class Slots(Staging):
    """Copies run beside the steps, in order. A slot holds a flat list of rows."""

    def __init__(self, process, spec, settings, runner):
        super().__init__(spec, settings)
        self.contents = {}
        self._process, self._runner, self._free_at = process, runner, 0.0

    def wait_for_launched_steps(self):
        self._free_at = max(self._free_at, self._runner.free_at)

    def copy(self, slot, blocks, *, packing):
        pending = Pending()

        def end():
            places = [self._runner.memory[name][block] for name, ids in blocks.items() for block in ids]
            if packing:
                self.contents[slot] = [row for place in places for row in place]
            rows = (self.contents.get(slot, []) + [JUNK] * BLOCK * len(places))[: BLOCK * len(places)]
            for number, place in () if packing else enumerate(places):
                place[:] = rows[number * BLOCK :][:BLOCK]
            pending.value = [[hash(tuple(rows))]]

        self._queue(end)
        return pending

    def download(self, slot, group, blocks, rows):
        self.copy(slot, {group: blocks}, packing=True)
        pending = Pending()

        def end():
            rows.view(np.int64)[:, :BLOCK] = np.reshape(self.contents[slot], (-1, BLOCK))
            rows.view(np.int64)[:, BLOCK:], pending.value = 0, []

        self._queue(end)
        return pending

    def upload(self, slot, group, blocks, rows):
        self._queue(lambda: self.contents.update({slot: rows.view(np.int64)[:, :BLOCK].ravel().tolist()}))
        return self.copy(slot, {group: blocks}, packing=False)

    def _queue(self, end):
        process = self._process
        self._free_at = max(self._free_at, process.timeline.now) + process.random.expovariate(1 / 0.002)
        process.on_device(self._free_at, end)

"""Seeded random lives of a scheduler and its pools, against a device that checks every row that a step reads.

A row's content is a hash of the tokens up to it. Steps run as late as they may, just before they are committed.
"""

import random
from collections import deque

import pytest

from baton.cache.manager import CacheManager
from baton.cache.pool import BlockPool
from baton.cache.sizing import block_counts
from baton.cache.spec import CacheSpec, Field, Group
from baton.engine.scheduler.plan import ON_DEVICE, Outcome, Sampled
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Fill, Sequence, State
from baton.images import Image
from baton.messages import Bypass, Job
from baton.sampling import Sample, Sampling

BLOCK, DRAFTS, MAX_LENGTH = 8, 3, 120


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class Device:
    def __init__(self, cache, chance):
        self.spec, self.pools, self.chance = cache.spec, cache.pools, chance
        self.tables, self.rows, self.texts = {}, {}, {}

    def content(self, sequence, group, text, position):
        images = [image.digest for image in sequence.job.images if image.start <= position]
        return hash((*text[: position + 1], *images, sequence.replay_floor if group.private else 0))

    def run(self, plan):
        self.tables |= {(group, row, index): block for group, row, index, block in plan.new_blocks}
        samples = []
        for place, chunk in enumerate(plan.chunks):
            sequence = chunk.sequence
            text = (
                self.texts[sequence] if chunk.tokens == [ON_DEVICE] else sequence.tokens[: chunk.start] + chunk.tokens
            )
            start = len(text) - len(chunk.tokens)
            assert start <= chunk.start and not sequence.table.hashes.splits_image(len(text))
            drafted = self.chance.randint(0, DRAFTS) if plan.width and place < len(plan.streams) else 0
            accepted = self.chance.randint(0, drafted)
            drawn = []
            while len(drawn) <= accepted:
                drawn.append(next_token(text + drawn))
            self._forward(sequence, text + drawn[:-1] + [9] * (drafted - accepted), start)
            if chunk.samples:
                self.texts[sequence] = text + drawn
                samples.append(Sample(drawn, [], drafted, accepted))
        return Outcome(samples, [])

    def receive(self, sequence):
        for group in self.spec.groups:
            for index in sequence.fill.wanted.get(group.name, ()):
                for position in range(index * BLOCK, (index + 1) * BLOCK):
                    place = group.name, sequence.table.blocks[group.name][index], position % BLOCK
                    is_sent = position < sequence.fill.position
                    self.rows[place] = is_sent and self.content(sequence, group, sequence.tokens, position)

    def _forward(self, sequence, text, start):
        assert len(text) <= MAX_LENGTH
        match = sequence.table.match
        for number, group in enumerate(self.spec.groups):
            first = 0
            if group.retention == "window":
                floor = max(match.window_floor, sequence.replay_floor if group.private else 0)
                first = max(floor, start // group.stride * group.stride - group.lookback)
            for position in range(min(first, start), len(text)):
                place = group.name, self.tables[number, sequence.row, position // BLOCK], position % BLOCK
                right = position >= first and self.content(sequence, group, text, position)
                if position < start or (group.retention == "history" and position < match.held):
                    assert self.rows.get(place) == right, (group.name, position)
                else:
                    assert place[1] not in self.pools[group.name]._hash_of, "a published block is written to"
                    self.rows[place] = right


def random_spec(chance):
    def group(name, retention="window", **more):
        return Group(name, retention, (Field(name, (1,), "int32"),), **more)

    tail, lookback = chance.choice([0, 12]), chance.choice([1, 7, 8, 11, 11, 11])
    groups = [
        group("history", "history"),
        group("window", lookback=lookback),
        group("pending", stride=chance.choice([2, 4])),
    ]
    groups += [group("private", lookback=11, private=True)] * bool(tail)
    rebuild = chance.choice([0, 12])
    return CacheSpec(BLOCK, tuple(groups), tail, rebuild, rebuild and 4, indivisible_tokens=20)


def random_job(chance, spec, earlier):
    prompt = chance.choice(earlier)[: chance.randint(0, 70)] + chance.choices(range(3), k=chance.randint(1, 20))
    images = ()
    if len(prompt) > 40 and not spec.replay_tail and not spec.rebuild_tokens and chance.random() < 0.4:
        images = (Image(13, 20, 0, 0, b"", chance.choice([b"a", b"b"]), indivisible=True),)
    sampling = Sampling(
        max_tokens=chance.randint(1, MAX_LENGTH - len(prompt)), stop_token_ids=(2,) * (chance.random() < 0.3)
    )
    return Job(prompt, len(prompt), sampling, "", images, priority=chance.choice([0, 0, -1, 5]))


def evict_any(pool, chance):
    """Out of turn, which leaves the holes that a long life would."""
    if idle := [*pool._evictable, *pool._evictable_last]:
        block, free, pool._free = chance.choice(idle), pool._free, []
        del pool._queue_of(block)[block]
        pool._evictable[block] = None
        pool._evictable.move_to_end(block, last=False)
        assert pool.allocate() == block
        pool._free = free
        pool.unpin(block)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.thorough] * (n >= 60)) for n in range(100)])
def test_every_read_is_right_every_request_ends_and_nothing_leaks(seed):
    chance = random.Random(seed)
    spec, step_tokens = random_spec(chance), chance.choice([5, 16, 64])
    limits = {"max_running": 4, "step_tokens": step_tokens, "draft_reach": DRAFTS + 1}
    cache = CacheManager(spec, block_counts(spec, 1 << 20, **limits, max_tokens=chance.choice([120, 200, 600])))
    scheduler, device = Scheduler(cache, max_length=MAX_LENGTH, **limits), Device(cache, chance)
    sequences, finished, launched, hits = [], [], deque(), 0
    for _ in range(20_000):
        alive = [sequence for sequence in sequences if sequence.state is not State.ENDED]
        if len(sequences) >= 30 and not alive and not launched:
            break
        luck = chance.random()
        if luck < 0.04 and len(sequences) < 30:
            sequence = Sequence(spec, 0, random_job(chance, spec, [each.tokens for each in sequences] or [[]]))
            if bypass := chance.choice([None, Bypass(0), Bypass(10)]):
                stops_short = spec.replay_tail and seed % 2
                sequence.fill = Fill(sequence.replay_floor if stops_short else len(sequence.tokens), bypass)
            if chance.random() < 0.2:  # as a prefill worker's are
                sequence.end = len(sequence.tokens) + 1
            sequences.append(sequence)
            scheduler.add(sequence)
        elif luck < 0.043 and alive:
            scheduler.end(chance.choice(alive))
        elif luck < 0.1 and (filling := [each for each in scheduler.reserved if each.state is State.FILLING]):
            sequence = chance.choice(filling)
            if chance.random() < 0.2:
                scheduler.recompute(sequence)
            else:
                device.receive(sequence)
                is_whole = sequence.fill.position == len(sequence.tokens)
                scheduler.finish_fill(sequence, Sample([next_token(sequence.tokens)]) if is_whole else None)
        elif luck < 0.14:
            evict_any(cache.pools["window"], chance)
        elif luck < 0.16:
            scheduler.release_ended()
        elif luck < 0.6 and len(launched) < 2 and (plan := scheduler.plan(chance.choice([0, DRAFTS]))):
            launched.append(plan)
            hits += sum(sequence.table.match.cached > 0 for sequence in plan.new_rows)
        elif launched:
            scheduler.commit(launched[0], device.run(launched[0]))
            launched.popleft()
        finished += [e.sequence for e in scheduler.take_events() if isinstance(e, Sampled) and e.finish_reason]
    else:
        pytest.fail("some request never ended")
    assert len(set(finished)) == len(finished) > 10 and hits
    for sequence in finished:
        assert len(sequence.tokens) <= sequence.end
        assert all(
            sequence.tokens[n] == next_token(sequence.tokens[:n])
            for n in range(sequence.job.prompt_length, len(sequence.tokens))
        )
    scheduler.release_ended()
    assert (cache.pinned, len(scheduler._free_rows)) == (0, 4)


@pytest.mark.parametrize("seed", range(10))
def test_a_pool_never_hands_out_a_pinned_block_and_reports_every_change(seed):
    chance, pool = random.Random(seed), BlockPool(9)
    pins, contents, reported = [], {}, set()
    for _ in range(2000):
        luck, block_hash = chance.random(), bytes([chance.randrange(16)])
        if luck < 0.3 and pool.available:
            block = pool.allocate()
            assert block not in pins and 0 < block < 9
            pins.append(block)
            contents[block] = block_hash
        elif luck < 0.4 and (block := pool.lookup(block_hash)):
            assert contents[block] == block_hash
            pool.pin(block)
            pins.append(block)
        elif luck < 0.6 and pins:
            block = chance.choice(pins)
            pool.publish(block, contents[block], evict_last=luck < 0.45)
        elif pins:
            pool.unpin(pins.pop(chance.randrange(len(pins))))
        if chance.random() < 0.2:
            for changed, present in pool.take_changes().items():
                (reported.add if present else reported.discard)(changed)
            assert reported == set(pool.published())
        assert (pool.pinned, pool.available) == (len(set(pins)), 8 - len(set(pins)))

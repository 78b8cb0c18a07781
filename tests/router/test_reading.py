import asyncio

import pytest
from prometheus_client import REGISTRY

from baton import messages as m
from baton.config.load import load_config
from baton.errors import RequestError
from baton.router.core import Router
from baton.router.generation import Generation
from baton.sampling import Logprobs, Sample, Sampling
from benchmarks.mock_workers import registration


class Bench:
    """A router with one decode worker, whose part the test plays."""

    def __init__(self):
        self.sent, self.now = [], 0.0
        self.router = Router(load_config(), lambda link, message: self.sent.append(message), clock=lambda: self.now)
        self.router.on_message(b"link", registration("decode", 0))

    async def start(self, read):
        stream = self.router.generate(Generation([1, 2], Sampling(max_tokens=9)), read)
        waiting = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        return self.sent[-1].request, stream, waiting

    async def say(self, *messages):
        for message in messages:
            self.router.on_message(b"link", message)
        await asyncio.sleep(0)


def token(request, value, finish_reason=None):
    return m.Tokens(request, Sample([value], [Logprobs(-value, [], [])]), finish_reason)


def test_tokens_are_read_at_once_and_pile_up_only_while_the_reader_is_away():
    async def scenario():
        bench, seen = Bench(), []

        def read(update):
            seen.append(update.tokens)
            assert [-each.chosen for each in update.logprobs] == update.tokens
            return "behind" if 13 in update.tokens else update.finish_reason

        request, stream, waiting = await bench.start(read)
        await bench.say(token(request, 10))
        await bench.say(token(request, 11), token(request, 12))
        assert seen == [[10], [11, 12]] and not waiting.done()
        await bench.say(token(request, 13))
        assert await waiting == "behind"
        await bench.say(token(request, 14))
        await bench.say(token(request, 15, "length"))
        assert seen[2:] == [[13]]
        assert await anext(stream) == "length" and seen[3:] == [[14, 15]]

    asyncio.run(scenario())


def test_an_error_follows_the_tokens_before_it_and_spares_other_requests():
    async def scenario():
        bench, seen = Bench(), []
        broken, _, raising = await bench.start(lambda update: 1 / 0)
        failed, _, failing = await bench.start(lambda update: seen.append(update.tokens))
        await bench.say(token(broken, 10), token(failed, 11), m.GrammarFailed(failed, "stuck"))
        with pytest.raises(ZeroDivisionError):
            await raising
        with pytest.raises(RequestError, match="stuck"):
            await failing
        assert seen == [[11]] and m.Cancel(broken) in bench.sent

    asyncio.run(scenario())


def test_a_gap_counts_in_its_bucket_and_those_above():
    def figures():
        name = "baton_inter_token_seconds"
        buckets = [REGISTRY.get_sample_value(f"{name}_bucket", {"le": bound}) for bound in ("0.1", "0.25", "1.0")]
        return [*buckets, REGISTRY.get_sample_value(f"{name}_count"), REGISTRY.get_sample_value(f"{name}_sum")]

    bench, before = Bench(), figures()
    request = bench.router.submit(Generation([1], Sampling(max_tokens=9)))
    for bench.now in 0, 0.25, 1, 201:
        bench.router.on_message(b"link", token(request.id, 10))
    assert [now - then for now, then in zip(figures(), before, strict=True)] == pytest.approx([0, 1, 2, 3, 201])
    bench.now, before = 201.4, figures()
    bench.router.on_message(b"link", m.Tokens(request.id, Sample([10, 11]), None))  # two steps in one message
    assert [now - then for now, then in zip(figures(), before, strict=True)] == pytest.approx([0, 1, 1, 1, 0.2])

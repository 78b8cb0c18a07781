"""A request's choices cost the router and its links one copy of what they have in common."""

import asyncio
from array import array

from msgspec.structs import replace

from baton import messages as m
from baton.cache import hashing
from baton.cluster.ports import router_ports
from baton.config.load import load_config
from baton.images import Image
from baton.router.core import Router
from baton.router.generation import Generation, compact
from baton.router.links import WorkerLinks
from baton.sampling import Sampling
from baton.worker.link import RouterLink
from benchmarks.mock_workers import SPEC, registration
from tests.support.served import FREE_PORTS

PROMPT = compact(range(10 * SPEC.block_tokens))
SAMPLING = Sampling(max_tokens=1, grammar="g" * 100_000, logit_bias=((7, 1.0),))
IMAGES = (Image(3, 4, 100, 100, bytes(30_000), b"digest"),)


def choices(count, prompt=PROMPT):
    return [Generation(prompt, replace(SAMPLING, seed=seed), images=IMAGES) for seed in range(count)]


def over_a_link(generations):
    """The jobs as a worker gets them, and the bytes that brought them."""
    jobs, frames = [], []

    async def scenario(config):
        links = WorkerLinks(config)
        router = Router(config, links.send)
        relaying = asyncio.create_task(links.run(router.on_message, router.on_link_lost, router.tick))
        link = RouterLink(config, "127.0.0.1", config.router.worker_port)
        link.read_event()
        link.send([registration("decode", 0)])
        receive = link.socket.recv
        vars(link.socket)["recv"] = lambda: frames.append(receive()) or frames[-1]
        while router.trouble():
            await asyncio.sleep(0.001)
        for generation in generations:
            router.submit(generation)
            await asyncio.sleep(0)
        while len(jobs) < len(generations):
            jobs.extend(message.job for message in link.receive() if isinstance(message, m.Generate))
            await asyncio.sleep(0.001)
        relaying.cancel()
        link.close()

    with router_ports(load_config(overrides=FREE_PORTS)) as config:
        asyncio.run(asyncio.wait_for(scenario(config), 60))
    return jobs, sum(map(len, frames))


def job_of(generation):
    return m.Job(list(generation.prompt), len(generation.prompt), generation.sampling, images=generation.images)


def test_choices_cross_a_link_once_and_share_their_parts_in_the_worker():
    generations = choices(50)
    jobs, size = over_a_link(generations)
    assert 130_000 < size < 170_000
    assert jobs == list(map(job_of, generations))
    assert len({(id(job.tokens), id(job.images), id(job.sampling.grammar)) for job in jobs}) == 1


def test_other_requests_between_the_choices_get_their_own_parts():
    plain = Generation(compact([1, 2]), Sampling(max_tokens=1))
    rival = Generation(PROMPT, Sampling(max_tokens=1, grammar="other"))
    first, second, third, fourth = choices(4)
    generations = [first, plain, second, rival, rival, third, *choices(2, compact([5])), plain, plain, fourth]
    assert over_a_link(generations)[0] == list(map(job_of, generations))


def test_choices_hash_their_prompt_once_unless_their_salts_differ(monkeypatch):
    router, digests, sha256 = Router(load_config(), lambda link, message: None), [], hashing.sha256
    router.on_message(b"link", registration("decode", 0))
    monkeypatch.setattr(hashing, "sha256", lambda data: digests.append(data) or sha256(data))
    requests = [router.submit(generation) for generation in choices(20)]
    assert len([data for data in digests if not data.startswith(b"salt:")]) == 10
    salted = router.submit(replace(choices(1)[0], cache_salt="other"))
    assert set(salted.blocks_from(0)).isdisjoint(requests[0].blocks_from(0))


def test_an_array_of_token_ids_arrives_as_the_same_list():
    for tokens in [], [0, 1, 255, 256, 0x01020304, 2**31 - 1]:
        message = m.Generate(1, m.Job(array("i", tokens), 1, SAMPLING), None)
        assert m.decode_to_worker(m.encode([message]))[0].job.tokens == tokens

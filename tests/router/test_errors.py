"""An error inside the router ends one request or drops one worker."""

from baton import messages as m
from baton.config.load import load_config
from baton.router.core import Router
from baton.router.generation import Generation
from baton.sampling import Sample, Sampling
from benchmarks.mock_workers import registration


def two_workers():
    sent = []
    router = Router(load_config(), lambda link, message: sent.append((link, message)))
    for number in range(2):
        router.on_message(b"%d" % number, registration("decode", number))
    return router, [router.submit(Generation([number], Sampling(max_tokens=1))) for number in range(2)], sent


def finish(router, request):
    router.on_message(request.decode.link, m.Tokens(request.id, Sample([7]), "length"))
    assert (request.reply, request.error) == ([7], None)


def test_an_error_about_a_request_ends_it_alone():
    router, (failing, other), sent = two_workers()
    link = failing.decode.link
    router.on_message(link, m.Admitted(failing.id, "not a count", None, 0))
    assert "the router failed while serving this request: TypeError" in str(failing.error)
    assert sent[-1] == (link, m.Cancel(failing.id)) and len(router.workers()) == 2
    finish(router, other)


def test_an_error_about_a_worker_drops_it_and_moves_its_requests():
    router, requests, sent = two_workers()
    link = requests[0].decode.link
    router.on_message(link, m.CacheEvents("not a number", False, {}, {}))
    assert [to for to, message in sent if isinstance(message, m.Refuse)] == [link] and len(router.workers()) == 1
    for request in requests:
        finish(router, request)
    assert [request.served.migrations for request in requests] == [1, 0]

"""A router as its own process, under the common limit of 1,024 open files, beside a client that misbehaves."""

import resource
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest
import zmq

from baton.client import Client
from benchmarks.neighbour_loads import LOADS, Ports, with_grammar
from benchmarks.neighbours import MAX_BYTES_PER_BYTE, MAX_BYTES_PER_SOCKET, TINY, peak_memory, reset_peak_memory
from benchmarks.relay import free_ports, running
from tests.support.served import Served, wait_until

pytestmark = pytest.mark.timeout(120)

QUICK_LOADS = ["ids", "objects", "text-emoji", "gzip", "grpc-objects"]
SLOW_LOADS = ["ids-million", "ids-batch", "most-values", "text", "text-escapes", "image", "grpc-ids", "grpc-gzip"]


def mock_worker(ports):
    return running(sys.executable, "-m", "benchmarks.mock_workers", ports.workers, 0)


def is_ready(served):
    with suppress(OSError), served.open("/ready") as response:
        return response.status == 200


@contextmanager
def started(open_files):
    ports = Ports(*free_ports(3))
    options = f"--port={ports.http}", f"--grpc-port={ports.grpc}", f"--set=router.worker_port={ports.workers}"
    command = "prlimit", f"--nofile={open_files}", sys.executable, "-m", "baton", "router", TINY, *options
    served = Served(f"http://127.0.0.1:{ports.http}", None)
    with running(*command) as process, mock_worker(ports):
        wait_until(lambda: is_ready(served))
        yield SimpleNamespace(process=process, ports=ports, http=served)


@pytest.fixture(scope="module")
def router():
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with started("1024:1024") as router:
        yield router


@pytest.mark.parametrize(
    ("port", "opening"),
    [
        ("http", b""),
        ("http", b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"),
        ("http", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"),
        ("grpc", b""),
        ("workers", b""),
    ],
    ids=["silent", "half a body", "kept alive", "grpc", "workers"],
)
def test_more_idle_sockets_than_open_files_stop_nobody(router, port, opening):
    grpc_address = f"127.0.0.1:{router.ports.grpc}"
    with ExitStack() as held:
        over_http = router.http.stream([1], max_tokens=10**5)
        over_grpc = held.enter_context(Client(grpc_address)).stream([1], max_tokens=10**5)
        next(over_http), next(over_grpc)
        for _ in range(1200):
            idle = held.enter_context(socket.create_connection(("127.0.0.1", getattr(router.ports, port)), timeout=20))
            idle.sendall(opening)
        with Client(grpc_address, timeout=20) as newcomer:
            assert newcomer.generate([1], max_tokens=2).token_ids == [300, 300]
        assert router.http.complete([1], max_tokens=2)["choices"][0]["token_ids"] == [300, 300]
        assert [worker["requests"] for worker in router.http.workers()] == [2]  # both streams, and their worker
        over_http.close(), over_grpc.close()
    router.http.wait_until_idle()


def test_the_router_raises_its_soft_limit_on_open_files():
    with started("256:4096") as router:
        assert router.process.rlimit(resource.RLIMIT_NOFILE) == (4096, 4096)


def test_frames_that_are_not_a_worker_s_are_ignored(router):
    too_deep = b"\x91\x92\xa7Present" + b"\x91" * 100_000 + b"\x00"
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger, stranger.rcvtimeo = 0, 20_000
        stranger.connect(f"tcp://127.0.0.1:{router.ports.workers}")
        for frame in b"", b"GET / HTTP/1.1", b"\xdd\xff\xff\xff\xff", too_deep, b"\x90":
            stranger.send(frame)
        assert b"Ping" in stranger.recv()  # for the last frame, an empty list of messages
    assert router.http.complete([1], max_tokens=1)["choices"][0]["token_ids"] == [300]


def growth_under(router, load):
    reset_peak_memory(router.process)
    before = peak_memory(router.process)
    assert load.send(router.ports) == load.statuses
    return peak_memory(router.process) - before


@pytest.mark.parametrize("name", QUICK_LOADS + [pytest.param(each, marks=pytest.mark.thorough) for each in SLOW_LOADS])
def test_the_largest_bodies_take_less_than_ten_times_their_size(router, name):
    load = LOADS[name]()
    assert growth_under(router, load) < MAX_BYTES_PER_BYTE * load.size


def test_a_request_that_trickles_in_takes_a_few_kilobytes():
    with started("4096:4096") as router, ExitStack() as held:
        reset_peak_memory(router.process)
        before = peak_memory(router.process)
        for _ in range(2000):
            client = held.enter_context(socket.create_connection(("127.0.0.1", router.ports.http)))
            client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
        assert is_ready(router.http)  # it is accepted and read after all of those
        assert peak_memory(router.process) - before < 2000 * MAX_BYTES_PER_SOCKET


def test_a_thousand_choices_do_not_copy_their_grammar(router):
    router.http.call("/v1/completions", with_grammar(1024, 1))
    load = LOADS["grammar"]()
    assert growth_under(router, load) < MAX_BYTES_PER_BYTE * load.size

"""Real NIXL over TCP, where the source's process serves each read, so freezing that process holds reads in flight."""

import multiprocessing
import os
import signal
import threading
import uuid
from contextlib import closing, contextmanager

import pytest
import torch

from baton.kv_transfer.agent import Agent, LinkError
from baton.kv_transfer.reader import Reader

SIZE = 256 * 1024
WAIT_S = 60


def new_agent(device, fill):
    buffer = torch.full((SIZE,), fill, dtype=torch.uint8).to(device)
    return Agent(uuid.uuid4().hex, buffer, "lo"), buffer


def serve_sevens(pipe, device):
    agent, _ = new_agent(device, 7)
    pipe.send(agent.endpoint(SIZE))
    pipe.recv()


class Source:
    def __init__(self, device):
        self._pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve_sevens, args=(other_end, device))
        self.process.start()
        other_end.close()
        self.endpoint = self._pipe.recv()

    @contextmanager
    def frozen(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.thaw()

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def source(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_TLS", "tcp,cuda_copy" if device.type == "cuda" else "tcp")
        source = Source(device)
        yield source
        source.process.kill()
        source.process.join()


def reader_of(endpoint, device):
    agent, buffer = new_agent(device, 0)
    reader = Reader(agent, buffer.device, len(buffer))
    reader.add_peer("source", endpoint)
    return reader, buffer


def wait_for_earlier_commands(reader):
    with pytest.raises(LinkError, match="the peer has left"):
        reader.read("nobody", 0, 0, SIZE).result(WAIT_S)


def assert_reads(reader, buffer, fill=7):
    reader.read("source", 0, 0, SIZE).result(WAIT_S)
    assert (buffer == fill).all()


@pytest.mark.parametrize("give_up", [Reader.reset, Reader.remove_peer])
def test_a_read_stays_pending_while_it_can_still_write(source, device, give_up):
    reader, buffer = reader_of(source.endpoint, device)
    with closing(reader):
        with source.frozen():
            hung = reader.read("source", 0, 0, SIZE)
            give_up(reader, "source")
            wait_for_earlier_commands(reader)
            assert not hung.done()
            with pytest.raises(LinkError):
                reader.read("source", 0, 0, SIZE).result(WAIT_S)
        hung.result(WAIT_S)
        assert (buffer == 7).all()
        buffer.copy_(torch.zeros_like(buffer, device="cpu"))
        reader.add_peer("source", source.endpoint)
        assert_reads(reader, buffer)


def test_a_hung_read_does_not_hold_up_a_restarted_peer(source, device):
    reader, buffer = reader_of(source.endpoint, device)
    restarted, _ = new_agent(device, 9)
    with closing(restarted), closing(reader), source.frozen():
        reader.read("source", 0, 0, SIZE)
        reader.add_peer("source", restarted.endpoint(SIZE))
        assert_reads(reader, buffer, fill=9)


def test_reads_from_a_closed_peer_fail(source, device):
    peer, _ = new_agent(device, 7)
    reader, buffer = reader_of(peer.endpoint(SIZE), device)
    with closing(reader):
        assert_reads(reader, buffer)
        Reader(peer, buffer.device, len(buffer)).close()
        for read in [reader.read("source", 0, 0, SIZE) for _ in range(3)]:
            assert isinstance(read.exception(WAIT_S), LinkError)


def test_an_error_other_than_a_lost_link_fails_only_its_own_read(source, device):
    reader, buffer = reader_of(source.endpoint, device)
    with closing(reader):
        assert reader.read("source", 2**64, 0, SIZE).exception(WAIT_S)
        assert_reads(reader, buffer)


def test_closing_during_a_read_does_not_abort_the_source(source, device, monkeypatch):
    monkeypatch.setattr("baton.kv_transfer.reader._CLOSE_WAIT_S", WAIT_S)
    reader, buffer = reader_of(source.endpoint, device)
    assert_reads(reader, buffer)
    with source.frozen():
        in_flight = reader.read("source", 0, 0, SIZE)
        threading.Timer(0.5, source.thaw).start()
        reader.close()
        del reader
    reader, buffer = reader_of(source.endpoint, device)
    with closing(reader):
        assert_reads(reader, buffer)
    assert source.process.exitcode is None
    assert in_flight.result(0) > 0


def test_closing_gives_up_on_a_source_that_never_answers(source, device, monkeypatch):
    monkeypatch.setattr("baton.kv_transfer.reader._CLOSE_WAIT_S", 0.1)
    reader, _ = reader_of(source.endpoint, device)
    with source.frozen():
        measurement = reader.measure("source", 0, SIZE)
        reader.close()
    assert isinstance(measurement.exception(0), LinkError)

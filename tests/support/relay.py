"""A TCP relay between workers and their router, through which a test can delay, drop, repeat or alter any message."""

import socket
import threading
from contextlib import contextmanager, suppress

from baton import messages

_GREETING_BYTES = 64
_LONG, _COMMAND = 2, 4  # ZMTP's frame flags


class Relay:
    def __init__(self, router_port):
        self.registrations = {}  # by worker id
        self._router_port = router_port
        self._filters = []
        self._lock = threading.RLock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @contextmanager
    def altering(self, kind, alter, to_router=True):
        """`alter(message, deliver)` takes the place of delivery, for one kind of message going one way."""
        entry = kind, to_router, alter
        self._filters.append(entry)
        try:
            yield
        finally:
            with self._lock:
                self._filters.remove(entry)

    @contextmanager
    def holding(self, kind, to_router=True):
        """Yields the list of messages held so far. They are delivered at the end."""
        held, deliveries = [], []

        def hold(message, deliver):
            held.append(message)
            deliveries.append(deliver)

        with self.altering(kind, hold, to_router):
            try:
                yield held
            finally:
                self._lock.acquire()  # so that nothing overtakes them
        try:
            for message, deliver in zip(held, deliveries, strict=True):
                deliver(message)
        finally:
            self._lock.release()

    def _accept(self):
        with suppress(OSError):
            while True:
                worker, _ = self._listener.accept()
                try:
                    router = socket.create_connection(("127.0.0.1", self._router_port))
                except OSError:
                    worker.close()
                    continue
                for arguments in ((worker, router, True), (router, worker, False)):
                    arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, target, to_router):
        decode = messages.decode_to_router if to_router else messages.decode_to_worker

        def send(flags, body):
            with self._lock, suppress(OSError):
                short = bytes([flags & ~_LONG, len(body) % 256])
                target.sendall((short if len(body) < 256 else bytes([flags | _LONG]) + len(body).to_bytes(8)) + body)

        def deliver(message):
            send(0, message if isinstance(message, bytes) else messages.encode([message]))

        with suppress(OSError), source, source.makefile("rb") as stream:
            for _ in range(_GREETING_BYTES):  # each side sends part of it, and waits for the other's
                target.sendall(stream.read(1))
            while flags := stream.read(1):
                body = stream.read(int.from_bytes(stream.read(8 if flags[0] & _LONG else 1)))
                if flags[0] & _COMMAND:
                    send(flags[0], body)
                elif body:
                    self._pass_on(decode(body), to_router, deliver)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def _pass_on(self, batch, to_router, deliver):
        with self._lock:
            untouched = []
            for message in batch:
                if isinstance(message, messages.Register):
                    self.registrations[message.identity.id] = message
                alters = [f for kind, way, f in self._filters if isinstance(message, kind) and way == to_router]
                if alters:
                    deliver(messages.encode(untouched))
                    untouched = []
                    alters[0](message, deliver)
                else:
                    untouched.append(message)
            deliver(messages.encode(untouched))


@contextmanager
def stopping_after(lab, *counts):
    """Lets the nth placement of a request deliver about counts[n] tokens. The rest are lost with its worker.

    Yields the list of placements that have been stopped so far.
    """
    delivered, stopped = {}, []

    def meter(message, deliver):
        delivered.setdefault(message.request, 0)
        turn = list(delivered).index(message.request)
        if turn >= len(counts) or delivered[message.request] < counts[turn]:
            delivered[message.request] += len(message.sample.tokens)
            deliver(message)
        elif message.request not in stopped:
            stopped.append(message.request)

    with lab.relay.altering(messages.Tokens, meter):
        yield stopped

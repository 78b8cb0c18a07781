"""A worker's connection to its router."""

import time
import uuid

import zmq

from baton import messages, wire
from baton.config.schema import Config

_RETRY_S = 1


class LinkLostError(Exception):
    """The router has forgotten this worker. The link has reconnected, and nothing queued will be delivered."""


class RouterLink:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._was_answered = False
        self._connect()

    def send(self, batch: list[messages.ToRouter]) -> None:
        self._socket.send(messages.encode(batch))

    def receive(self, timeout_s: float) -> list[messages.ToWorker]:
        if timeout_s < 1e-3:  # finer than ZMQ can wait
            if timeout_s:
                time.sleep(timeout_s)
            timeout_s = 0
        ready = dict(self._poller.poll(int(timeout_s * 1000)))
        if self._disconnections in ready:
            self.close()
            self._connect()
            if self._was_answered:
                self._was_answered = False
                raise LinkLostError("lost the router; dropping its requests and registering again")
            time.sleep(_RETRY_S)
            raise LinkLostError(f"the router closed the connection unanswered; is {wire.SECRET_VARIABLE} the same?")
        received = []
        while ready and self._socket.poll(0):
            received += messages.decode_to_worker(self._socket.recv())
        self._was_answered |= bool(received)
        return received

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnections.close(linger=0)
        self._socket.close()

    def _connect(self) -> None:
        router = self._config.router
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        wire.configure(self._socket, self._config)
        monitor = f"inproc://{uuid.uuid4()}"
        self._disconnections: zmq.Socket[bytes] = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, monitor)
        self._socket.connect(wire.address(router.worker_host, router.worker_port))
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._disconnections, zmq.POLLIN)

"""A worker's connection to one router."""

import uuid

import zmq
from zmq.utils.monitor import recv_monitor_message

from baton import messages, wire
from baton.config.schema import Config
from baton.job_repeats import JobRepeats


class RouterLink:
    """Good for one connection: once lost it is replaced, so that nothing queued is ever delivered late."""

    def __init__(self, config: Config, host: str, port: int) -> None:
        self.is_up = self.is_lost = False
        self._repeats = JobRepeats()
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        wire.configure(self.socket, config, host)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self.monitor: zmq.Socket[bytes] = self.socket.get_monitor_socket(events, f"inproc://{uuid.uuid4()}")
        self.socket.connect(wire.address(host, port))

    def send(self, batch: list[messages.ToRouter]) -> None:
        self.socket.send(messages.encode(batch))

    def receive(self) -> list[messages.ToWorker]:
        received: list[messages.ToWorker] = []
        while self.socket.poll(0):
            received += map(self._repeats.restore, messages.decode_to_worker(self.socket.recv()))
        return received

    def read_event(self) -> None:
        if recv_monitor_message(self.monitor)["event"] == zmq.EVENT_DISCONNECTED:
            self.is_lost = True
        else:
            self.is_up = True

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()

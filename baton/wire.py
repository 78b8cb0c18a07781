"""ZMQ sockets, set up alike at both ends of a router's links."""

from typing import Any

import zmq


def address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def configure(socket: zmq.Socket[Any], host: str, timeout_s: float) -> None:
    socket.linger = 0
    socket.ipv6 = ":" in host
    # A dropped message would lose tokens, so the queues have no limit of their own. What bounds them is the cap on
    # requests, and the heartbeat: ZMQ's own thread answers it, so it tells a frozen peer from a busy one.
    socket.sndhwm = socket.rcvhwm = 0
    socket.heartbeat_ivl = max(1, int(timeout_s * 1000 / 10))
    socket.heartbeat_timeout = int(timeout_s * 1000)

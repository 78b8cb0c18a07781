"""ZMQ sockets, set up alike at both ends of a link to a router or between ranks."""

import functools
import hashlib
import ipaddress
import os
import socket
from typing import Any

import psutil
import zmq
from zmq.utils import z85

from baton.config.schema import Config
from baton.errors import ConfigError

SECRET_VARIABLE = "BATON_CLUSTER_SECRET"
_SHORTEST_SECRET = 16


def address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def interface_of(address: str) -> str | None:
    devices = psutil.net_if_addrs().items()
    return next((name for name, bound in devices if any(each.address == address for each in bound)), None)


def configure(link: zmq.Socket[Any], config: Config, host: str) -> None:
    timeout_s = config.transfer.timeout_s
    link.linger = 0
    link.ipv6 = ":" in host
    # A dropped message would lose tokens, so the queues have no limit of their own. What bounds them is the cap on
    # requests, and the heartbeat: ZMQ's own thread answers it, so it tells a frozen peer from a busy one.
    link.sndhwm = link.rcvhwm = 0
    link.heartbeat_ivl = max(1, int(timeout_s * 1000 / 10))
    link.heartbeat_timeout = link.handshake_ivl = link.connect_timeout = int(timeout_s * 1000)
    if secret := cluster_secret(config, host):
        # CurveZMQ never sends the server's public key, and no handshake succeeds without it.
        private_key = _router_key(secret)
        if link.type == zmq.ROUTER:
            link.curve_server, link.curve_secretkey = True, private_key
        else:
            link.curve_serverkey = zmq.curve_public(private_key)
            link.curve_publickey, link.curve_secretkey = zmq.curve_keypair()


def cluster_secret(config: Config, host: str) -> str:
    """Empty if there is none and none is needed."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if secret and len(secret) < _SHORTEST_SECRET:
        raise ConfigError(f"{SECRET_VARIABLE} must have at least {_SHORTEST_SECRET} characters")
    if not secret and not config.security.allow_insecure and not _is_loopback(host):
        raise ConfigError(f"the host {host} is not loopback: set {SECRET_VARIABLE} or security.allow_insecure")
    return secret


@functools.cache
def _router_key(secret: str) -> bytes:
    return bytes(z85.encode(hashlib.scrypt(secret.encode(), salt=b"baton router", n=2**14, r=8, p=1, dklen=32)))


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False

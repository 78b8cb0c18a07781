"""A port that is chosen for a process is still free when the process binds it."""

import socket
from pathlib import Path

import pytest

from baton.cluster.local import LocalCluster
from baton.cluster.ports import router_ports
from baton.config.load import load_config
from baton.errors import ConfigError
from tests.deploy.hosts import Hosts
from tests.support.served import FREE_PORTS


def test_a_launchers_chosen_ports_are_given_to_nobody_else(namespaces):
    with Hosts("machine") as hosts, hosts.inside("machine"):
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40007")
        with LocalCluster(load_config(overrides=[*FREE_PORTS, "model.device=cpu"])) as cluster:
            router, others = cluster.config.router, []
            with pytest.raises(OSError, match="already in use"):
                while True:
                    others.append(socket.create_server(("127.0.0.1", 0)))
            assert len(others) == 5
            for port in (router.port, router.grpc_port, router.worker_port):
                socket.create_server(("127.0.0.1", port)).close()


def test_one_port_for_two_uses_is_refused():
    with router_ports(load_config(overrides=FREE_PORTS)) as free:
        twice = [f"router.{key}={free.router.port}" for key in ("port", "grpc_port")]
        with pytest.raises(ConfigError, match=r"router\.grpc_port: cannot listen"):
            router_ports(load_config(overrides=twice)).__enter__()

"""Several hosts on one machine: network namespaces on a bridge, with no route to anywhere else."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

INTERFACE = "eth0"
_CLONE_NEWNET = 0x40000000


def can_make_networks():
    tools = all(map(shutil.which, ("ip", "nft", "unshare")))
    return tools and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


class Network:
    """A context manager. Stop the processes in it before it ends."""

    def __init__(self, *nodes):
        self._prefix = f"baton-{os.urandom(4).hex()}"
        self.addresses = {node: f"10.77.0.{number}" for number, node in enumerate(nodes, 1)}

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for node in ("switch", *self.addresses):
            subprocess.run(["ip", "netns", "delete", self.name(node)], capture_output=True)

    def command(self, node, *arguments):
        """`ip` replaces itself with the command, so the process id is the command's."""
        return ["ip", "netns", "exec", self.name(node), *map(str, arguments)]

    @contextmanager
    def inside(self, node):
        """Move this thread, and the threads that it starts meanwhile, to a node."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name(node)}") as target:
            _enter(target)
            try:
                yield
            finally:
                _enter(home)

    @contextmanager
    def partition(self, node, other):
        """Drop every packet between two nodes, without a word to either."""
        address = self.addresses[other]
        rules = f"""table ip cut_{other} {{
            chain incoming {{ type filter hook input priority 0; ip saddr {address} drop; }}
        }}"""
        reverse = rules.replace(address, self.addresses[node]).replace(f"cut_{other}", f"cut_{node}")
        for where, table in ((node, rules), (other, reverse)):
            subprocess.run(self.command(where, "nft", "-f", "-"), input=table, text=True, check=True)
        try:
            yield
        finally:
            for where, cut in ((node, other), (other, node)):
                subprocess.run(self.command(where, "nft", "delete", "table", "ip", f"cut_{cut}"), check=True)

    def _build(self):
        for node in ("switch", *self.addresses):
            subprocess.run(["ip", "netns", "add", self.name(node)], check=True)
        self._ip("switch", "link add name hub type bridge", "link set hub up")
        for number, (node, address) in enumerate(self.addresses.items()):
            pair = f"link add name port{number} type veth peer name {INTERFACE} netns {self.name(node)}"
            self._ip("switch", pair, f"link set port{number} master hub up")
            self._ip(node, f"address add {address}/24 dev {INTERFACE}", f"link set {INTERFACE} up", "link set lo up")

    def _ip(self, node, *commands):
        subprocess.run(["ip", "-n", self.name(node), "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def name(self, node):
        return f"{self._prefix}-{node}"


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")

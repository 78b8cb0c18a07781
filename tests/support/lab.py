"""Components started one by one, as an operator would, so that each can be hurt on its own."""

import os
import signal
import sys
from contextlib import ExitStack, contextmanager, suppress

from baton.cluster.ports import router_ports
from baton.config.load import load_config
from tests.support.forked import popen
from tests.support.network import INTERFACE
from tests.support.served import FREE_PORTS, MODEST, Served, wait_until

SECRET = {"BATON_CLUSTER_SECRET": "known to this test alone"}


class Component:
    def __init__(self, role, command, environment, log_path):
        self.role, self._command, self._environment, self._log_path = role, command, environment, log_path
        self.start()

    def start(self):
        with self._log_path.open("a") as log:
            self.process = popen(self._command, stdout=log, stderr=log, env=os.environ | self._environment)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def is_alive(self):
        return self.process.poll() is None

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Lab(Served):
    """With a network, the router runs on its node "router", and the caller must be inside that node."""

    def __init__(self, model, logs, *settings, network=None):
        self._ports = ExitStack()  # reserved also while a killed router is away
        ports = self._ports.enter_context(router_ports(load_config(overrides=FREE_PORTS))).router
        self.settings = [f"model.name={model}", "model.dtype=float32", *MODEST]  # so every path gives equal tokens
        self.settings += [f"router.{key}={getattr(ports, key)}" for key in ("port", "grpc_port", "worker_port")]
        self._environment = {}
        if network:
            self.settings += [f"router.worker_host={network.addresses['router']}", f"transfer.interfaces={INTERFACE}"]
            self._environment = SECRET | {"UCX_TLS": "tcp"}  # or UCX would find that the nodes share memory
        self.settings += settings
        super().__init__(f"http://127.0.0.1:{ports.port}", load_config(overrides=self.settings))
        self.components, self._logs, self._network = [], logs, network

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for component in self.components:
            component.kill()
        self._ports.close()

    def start(self, role, *settings, node=None, environment=None):
        command = [sys.executable, "-m", "baton", role, *(f"--set={each}" for each in (*self.settings, *settings))]
        if self._network:
            command = self._network.command(node or role, *command)
        log = self._logs / f"{len(self.components)}-{role}.log"
        self.components.append(Component(role, command, self._environment | (environment or {}), log))
        return self.components[-1]

    def dismiss(self, component):
        component.kill()
        self.components.remove(component)

    def restore(self):
        """Restart whatever has died, and wait until every worker has joined and every link works."""
        for component in self.components:
            if not component.is_alive:
                component.start()
        wait_until(self._is_whole)

    def component(self, worker_id):
        (pid,) = (worker["pid"] for worker in self.workers() if worker["id"] == worker_id)
        return next(component for component in self.components if component.process.pid == pid)

    def _is_whole(self):
        for component in self.components:
            assert component.is_alive, component.log
        with suppress(OSError):  # the router may not be listening yet
            ready = [worker for worker in self.workers() if worker["state"] == "ready"]
            prefills = {worker["id"] for worker in ready if worker["role"] == "prefill"}
            working = [{peer for peer, speed in worker["links"].items() if speed} for worker in ready]
            linked = all(
                peers >= prefills for peers, each in zip(working, ready, strict=True) if each["role"] == "decode"
            )
            pids = {component.process.pid for component in self.components if component.role != "router"}
            return linked and {worker["pid"] for worker in ready} == pids
        return False

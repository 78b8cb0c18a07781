"""The Ray actor that runs a router, or one node of a worker, as its child."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import ray
from msgspec.structs import replace

from baton.cluster.on_ray.placement import Kind
from baton.cluster.ports import reserve_port
from baton.cluster.router_query import ask_about_cluster
from baton.config.schema import Config, PolicyConfig, Role
from baton.kv_transfer.rdma import for_other_nodes
from baton.wire import interface_of

_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass
class DesiredState:
    """What the supervisor passes to a `ProcessActor` on each poll."""

    config: Config
    routers: list[str]  # their addresses
    has_started: bool  # the whole cluster has been ready at least once
    rank_port: int = 0
    stop: bool = False


@dataclass
class Report:
    host: str
    pid: int
    last_lines: list[str]
    rank_port: int = 0  # where a worker's nodes meet
    url: str = ""  # of a router
    workers: list[dict[str, Any]] | None = None  # from a router's /v1/cluster; None until it answers
    demand: dict[Role, float] | None = None  # likewise
    is_released: bool = False  # a router has been told that the cluster has started
    exit_reason: str = ""  # how the child ended, if it has


class ProcessActor:
    """The child process is killed when the actor ends.

    Secrets come from the node's own environment, and never pass through Ray.
    """

    def __init__(self, kind: Kind, addresses: list[str], node: int) -> None:
        self._kind, self._address, self._first_node, self._node = kind, addresses[node], addresses[0], node
        self._reservation = reserve_port(self._address) if len(addresses) > 1 and node == 0 else None
        # Keep the files in Ray's session folder, because an actor that is killed cannot delete a temporary one.
        session = ray._private.worker.global_worker.node.get_session_dir_path()
        folder = Path(tempfile.mkdtemp(prefix=f"baton-{kind}-", dir=session))
        self._settings_file, self._policy_file = folder / "settings.json", folder / "policy.json"
        self._routers_file = folder / "routers"
        self._is_released = False  # a router reports that it is ready only after SIGUSR1
        self._process: subprocess.Popen[str] | None = None
        self._is_stopping = False
        self._last_lines: deque[str] = deque(maxlen=12)
        self._relay = threading.Thread(target=self._relay_log, daemon=True)

    def poll(self, desired: DesiredState) -> Report:
        """The first call starts the child. Later ones pass on the policy and the routers' addresses."""
        config = desired.config
        rank_port = self._reservation.getsockname()[1] if self._reservation else desired.rank_port
        _write(self._policy_file, msgspec.json.encode({"policy": replace(config.policy, file="")}))
        _write(self._routers_file, "\n".join(map(_bracketed, desired.routers)).encode())
        process = self._process or self._start(self._for_this_node(config, rank_port))
        if desired.stop and not self._is_stopping:
            self._is_stopping = True
            process.terminate()
        report = Report(socket.gethostname(), process.pid, list(self._last_lines), rank_port)
        if (code := process.poll()) is not None:
            self._relay.join(1)
            report.exit_reason = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            report.last_lines = list(self._last_lines)
        elif self._kind == "router":
            host = config.router.host
            report.url = _url(config, self._address if host in _ANY_HOST else host)
            if cluster := ask_about_cluster(_url(config, _ANY_HOST.get(host, host))):
                report.workers, report.demand = cluster["workers"], cluster["planner"]["demand"]
            if report.workers is not None and desired.has_started and not self._is_released:
                self._is_released = True
                process.send_signal(signal.SIGUSR1)
            report.is_released = self._is_released
        return report

    def _for_this_node(self, config: Config, rank_port: int) -> Config:
        if self._kind != "router":
            worker = config.worker(self._kind)
            if worker.nodes > 1:
                worker = replace(worker, node=self._node, first_node=self._first_node, rank_port=rank_port)
            config = replace(config, **{self._kind: replace(worker, threads=worker.threads or 1)})
            if ray.get_gpu_ids():  # under `auto`, a worker that cannot use the GPU reserved for it would take the CPU
                config = replace(config, model=replace(config.model, device="cuda"))
        config = for_other_nodes(config, interface_of(self._address))
        return replace(
            config,
            router=replace(config.router, worker_host=self._address, addresses=str(self._routers_file)),
            policy=PolicyConfig(file=str(self._policy_file)),
        )

    def _start(self, config: Config) -> subprocess.Popen[str]:
        _write(self._settings_file, msgspec.json.encode(config))
        self._process = subprocess.Popen(
            [sys.executable, "-m", "baton", self._kind, f"--parent={os.getpid()}", f"--config={self._settings_file}"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        )
        self._relay.start()
        return self._process

    def _relay_log(self) -> None:
        assert self._process and self._process.stderr
        for line in self._process.stderr:
            self._last_lines.append(line.rstrip())
            print(line, end="", file=sys.stderr, flush=True)


def _write(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        draft = path.with_suffix(".new")
        draft.write_bytes(content)
        draft.replace(path)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _url(config: Config, host: str) -> str:
    return f"{'https' if config.security.tls_cert else 'http'}://{_bracketed(host)}:{config.router.port}"

"""Runs programs on a network's nodes, and leaves none behind."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.network import Network

ROOT = Path(__file__).parents[2]


class Hosts(Network):
    def __init__(self, *nodes, environment=None):
        super().__init__(*nodes)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path} | (environment or {})
        self._started = []

    def __exit__(self, *exception):
        for node in self.addresses:
            kill(self.processes(node))
        for process in self._started:
            process.wait()
        super().__exit__(*exception)

    def start(self, node, *command, log, environment=None, **options):
        with log.open("a") as output:
            process = subprocess.Popen(
                self.command(node, *command),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.environment | (environment or {}),
                **options,
            )
        self._started.append(process)
        return process

    def run(self, node, *command, status=0, **options):
        """Returns all that it printed."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 240} | options
        finished = subprocess.run(self.command(node, *command), env=self.environment, **options)
        assert finished.returncode == status, finished.stdout
        return finished.stdout

    def processes(self, node):
        """Those that run on a node, other than this one."""
        listed = subprocess.run(["ip", "netns", "pids", self.name(node)], capture_output=True, text=True).stdout
        found = []
        for pid in set(map(int, listed.split())) - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def programs(self, node, *roles):
        """The ids of a node's routers or workers."""
        pids = set()
        for process in self.processes(node):
            with suppress(psutil.Error):
                if process.cmdline()[1:4] in (["-m", "baton", role] for role in roles):
                    pids.add(process.pid)
        return pids


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()

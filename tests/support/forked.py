"""Starts `python -m baton` from a fork server that has imported Baton, which spares each process seconds of CPU.

The result is still a process of its own. Thorough runs start a fresh interpreter each time instead.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import site
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.reduction import DupFd

is_enabled = True  # conftest.py turns it off
CONTEXT = multiprocessing.get_context("forkserver")
_PROGRAMS = ["baton.cli.commands", "baton.router.program", "baton.roles", "baton.worker.program"]
_MODELS = [f"baton.models.{name}.model" for name in ("dense", "deltanet", "deepseek_v41")]
CONTEXT.set_forkserver_preload([*_PROGRAMS, *_MODELS, "pytest"])
_HOME_NETWORK = os.readlink("/proc/thread-self/ns/net")


def popen(command, *, env, stdout=None, stderr=None, **options):
    """Like `subprocess.Popen`, to which it leaves other programs, and processes in other network namespaces."""
    is_at_home = os.readlink("/proc/thread-self/ns/net") == _HOME_NETWORK
    if is_enabled and is_at_home and command[:3] == [sys.executable, "-m", "baton"]:
        return _Forked(command, env, stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2)
    return subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr, **options)


class _Forked:
    def __init__(self, command, environment, stdout, stderr):
        self.args = list(map(str, command))
        arguments = self.args, dict(environment), _Descriptor(stdout), _Descriptor(stderr)
        self._process = CONTEXT.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self._lock = threading.Lock()  # the exit status can be read from the fork server only once
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self.poll()

    def poll(self):
        with suppress(ChildProcessError):  # the fork server hears of a traced process's end only after the tracer
            os.waitpid(self.pid, os.WNOHANG)
        with self._lock:
            return self._process.exitcode

    def wait(self, timeout=None):
        start = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Descriptor:
    """A file descriptor that is passed to the new process when it is pickled."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _receive, (DupFd(self._number),)


def _receive(duplicate):
    return duplicate.detach()


def _run(command, environment, stdout, stderr):
    gc.freeze()  # or each collection would copy the fork server's pages
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.environ.clear()
    os.environ.update(environment)
    command = [f"--parent={os.getppid()}" if word.startswith("--parent=") else word for word in command]
    sys.orig_argv, sys.argv = command, command[2:]
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    threading.Thread(target=_die_with_the_test_run, daemon=True).start()
    runpy.run_module("baton", run_name="__main__")


def _die_with_the_test_run():
    multiprocessing.parent_process().join()
    os.kill(os.getpid(), signal.SIGKILL)

"""Runs a worker's start-up checks on this machine, with as many ranks and no model."""

import multiprocessing
import tempfile
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from baton.config.schema import Config
from baton.errors import BatonError


class Finding(NamedTuple):
    check: str
    text: str
    passed: bool


def try_ranks(config: Config, count: int) -> list[Finding]:
    """The first rank's findings, and any other's failures."""
    context, started = multiprocessing.get_context("spawn"), {}
    findings: dict[Finding, None] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe(duplex=False)
                started[ours] = context.Process(target=_run, args=(config, rank, count, Path(folder) / "store", theirs))
                started[ours].start()
                theirs.close()
            running = list(started)
            while running:
                for pipe in filter(wait(running).__contains__, list(running)):
                    try:
                        findings[pipe.recv()] = None
                    except EOFError:
                        running.remove(pipe)
                        started[pipe].join()
                        if status := started[pipe].exitcode:  # the others may be waiting for it
                            return [*findings, Finding("ranks", f"one ended with status {status}", False)]
        finally:
            for process in started.values():
                process.kill()
                process.join()
    return list(findings)


def _run(config: Config, rank: int, count: int, store: Path, pipe: Connection) -> None:
    import torch
    from torch.distributed import FileStore, destroy_process_group

    from baton.distributed.device import choose_device
    from baton.distributed.process_group import ONE_RANK, Ranks
    from baton.distributed.rendezvous import join
    from baton.worker.preflight import checks

    try:
        device = choose_device(config.model, rank % max(1, torch.cuda.device_count()))
    except BatonError as error:
        pipe.send(Finding("device", str(error), False))
        return
    ranks = Ranks(join(FileStore(str(store), count), rank, count, "127.0.0.1", device)[0]) if count > 1 else ONE_RANK
    for name, check in checks(config, ranks, device).items():
        try:
            text = check()
            if not rank:
                pipe.send(Finding(name, text, True))
        except BatonError as error:
            pipe.send(Finding(name, str(error), False))
    if count > 1:
        destroy_process_group()

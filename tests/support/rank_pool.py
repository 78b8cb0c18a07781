"""Processes joined over gloo on loopback, which run one job after another as the ranks of any layout."""

import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from baton.distributed.process_group import ProcessGroup, Ranks
from baton.errors import BatonError
from tests.support.forked import CONTEXT

PATIENCE_S = 240  # a GPU compiles kernels meanwhile


class RankPool:
    def __init__(self, size, folder):
        self._size, self._folder, self._starts, self._members = size, folder, 0, []

    def run(self, layout, job, *arguments):
        """What `job(ranks, *arguments)` returns, or its BatonError, on each rank of (tp, *the fields of Ranks)."""
        if not self._members:
            self._start()
        pipes, results = [pipe for _, pipe in self._members[: layout[0]]], {}
        try:
            for pipe in pipes:
                pipe.send((layout, job, arguments))
            while len(results) < len(pipes):
                ready = wait([pipe for pipe in pipes if pipe not in results], PATIENCE_S)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failure, results[pipe] = pipe.recv()
                    assert not failure, failure
        except BaseException:
            self.close()  # the others may wait in a collective
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self._members:
            process.kill()
            process.join()
        self._members = []

    def _start(self):
        self._starts += 1
        for rank in range(self._size):
            ours, theirs = CONTEXT.Pipe()
            meeting = self._folder / f"meeting-{self._starts}"
            process = CONTEXT.Process(target=_serve, args=(rank, self._size, meeting, theirs), daemon=True)
            process.start()
            theirs.close()
            self._members.append((process, ours))


def _serve(rank, size, meeting, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = timedelta(seconds=PATIENCE_S)
    dist.init_process_group("gloo", meeting.as_uri(), patience, size, rank)
    groups = {count: dist.new_group(range(count), patience) for count in range(1, size + 1)}
    while True:
        (tp, *layout), job, arguments = pipe.recv()
        try:
            pipe.send((None, job(Ranks(ProcessGroup(rank, tp, groups[tp], groups[tp]), *layout), *arguments)))
        except BatonError as error:
            pipe.send((None, error))
        except Exception:
            pipe.send((traceback.format_exc(), None))

"""Sends the large parts of a job once, however many of a request's choices go over the same link.

Each end of a link remembers the last prompt, grammar and so on. A job that has the very same object leaves it out, and
names it in `Job.repeats`. So the choices also share one copy in the worker, which must not change it.
"""

from typing import Any

from msgspec.structs import replace

from baton.messages import Generate, Job, Prefill, ToWorker

_OF_JOB = ("tokens", "images")
_OF_SAMPLING = ("grammar", "logit_bias")


class JobRepeats:
    """One end of one link. It must be given every message that crosses the link, in order."""

    def __init__(self) -> None:
        self._last: dict[str, Any] = {}

    def omit(self, message: ToWorker) -> ToWorker:
        if not isinstance(message, Generate | Prefill):
            return message
        parts = _parts(message.job)
        emptied = {name: parts[name][:0] for name in parts if parts[name] is self._last.get(name)}
        self._last |= parts
        return replace(message, job=_with(message.job, emptied, repeats=tuple(emptied))) if emptied else message

    def restore(self, message: ToWorker) -> ToWorker:
        if isinstance(message, Generate | Prefill):
            if repeats := message.job.repeats:
                message.job = _with(message.job, {name: self._last[name] for name in repeats}, repeats=())
            self._last |= _parts(message.job)
        return message


def _parts(job: Job) -> dict[str, Any]:
    """Empty parts are left out, so that a job without a grammar does not make the link forget the last one."""
    parts = {name: getattr(job, name) for name in _OF_JOB}
    parts |= {name: getattr(job.sampling, name) for name in _OF_SAMPLING}
    return {name: part for name, part in parts.items() if part}


def _with(job: Job, parts: dict[str, Any], repeats: tuple[str, ...]) -> Job:
    sampling = replace(job.sampling, **{name: parts[name] for name in _OF_SAMPLING if name in parts})
    return replace(job, sampling=sampling, repeats=repeats, **{name: parts[name] for name in _OF_JOB if name in parts})

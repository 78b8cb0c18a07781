"""A model's measured steps on one device, and the fit that prices any other step."""

from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.cache.sizing import SMALL_BATCH
from baton.cache.spec import CacheSpec
from baton.engine.step_time import StepShape
from baton.errors import BatonError

Matrix = NDArray[np.float64]


class Costs(Struct, frozen=True, kw_only=True):
    """What `baton measure` writes."""

    model: str
    device: str
    method: str
    settings: list[str]
    max_length: int
    step_tokens: int
    block_counts: dict[str, int]
    cache_spec: CacheSpec
    timings: list[tuple[StepShape, float]]
    host_computes: bool = False  # as on a CPU, where a worker attends to nothing else during a step
    runs_ahead: bool = False  # a step is queued on the device while another runs
    graphs: list[tuple[int, int]] = []  # for steps with a prompt: the tokens and tail tokens that each is padded to
    drafts: int = 0  # the most that a stream had verified in a step
    draft_reach: int = 0  # how many positions a round of drafting may write
    ranks: int = 1  # of the worker. The timings and the block counts are those of one
    attention_dp: bool = False
    max_running: int = SMALL_BATCH

    def write(self, path: Path) -> None:
        lines = [
            b'"%b": %b' % (name.encode(), msgspec.json.encode(getattr(self, name))) for name in self.__struct_fields__
        ]
        path.write_bytes(b"{\n" + b",\n".join(lines) + b"\n}\n")


def read_costs(path: Path) -> Costs:
    try:
        costs = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=Costs)
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise BatonError(f"{path} is not from `baton measure`: {error}") from error
    if {bool(shape.tokens) for shape, _ in costs.timings} != {True, False} or min(s for _, s in costs.timings) <= 0:
        raise BatonError(f"{path} needs timings above zero, of steps with a prompt and of steps without")
    if {shape.drafts > 0 for shape, _ in costs.timings if not shape.tokens} != {False, costs.drafts > 0}:
        raise BatonError(f"{path} needs timings of decode steps without drafts, and with them only if drafts is set")
    if costs.block_counts.keys() != {group.name for group in costs.cache_spec.groups}:
        raise BatonError(f"{path}: block_counts must name the groups of cache_spec")
    return costs


class StepTimes:
    """Decoding is interpolated between the measured batch sizes and widths of drafts, with a term for context.

    A step with a prompt takes the longer of two linear times: the host's to launch it, and the device's to run it.
    One that a graph holds has a linear time of its own, in the tokens that it is padded to.
    """

    def __init__(self, costs: Costs) -> None:
        decodes = [(shape, seconds) for shape, seconds in costs.timings if not shape.tokens]
        sizes = sorted({(_width(shape), shape.decodes) for shape, _ in decodes})
        rows = [[*((_width(s), s.decodes) == size for size in sizes), s.decode_context] for s, _ in decodes]
        *fitted, self._context_s = _fit(np.array(rows, float), np.array([s for _, s in decodes])).tolist()
        self._measured: dict[int, dict[int, float]] = {}  # by width, then by batch
        for (width, batch), seconds in zip(sizes, fitted, strict=True):
            self._measured.setdefault(width, {})[batch] = seconds
        self._batch_s = cache(self._interpolate)

        self._graphs = costs.graphs
        self._limits_tail = any(tail for _, tail in costs.graphs)
        prompts = [(shape, seconds) for shape, seconds in costs.timings if shape.tokens]
        if padded := [(amounts, seconds) for shape, seconds in prompts if (amounts := self._padded(shape))]:
            self._graph_terms = _fit(np.array([row for row, _ in padded], float), np.array([s for _, s in padded]))
        else:
            self._graphs = []
        self._terms = _fit_prompts([each for each in prompts if not self._padded(each[0])] or prompts)
        self.mean_error = float(np.mean([abs(self.seconds(shape) / seconds - 1) for shape, seconds in costs.timings]))

    def seconds(self, shape: StepShape, queued_s: float = 0.0) -> float:
        """From the end of the step before, of which `queued_s` was left when the host began to launch this one."""
        if not shape.tokens:
            return self._batch_s(shape.decodes, _width(shape)) + self._context_s * shape.decode_context
        if amounts := self._padded(shape):
            return float(self._graph_terms @ amounts)
        host_s, device_s = (self._terms @ _amounts(shape)).tolist()
        return float(max(host_s - queued_s, device_s))

    def _interpolate(self, batch: int, width: int) -> float:
        by_width = [
            np.interp(batch, list(seconds), list(seconds.values())) * max(1.0, batch / max(seconds))
            for seconds in self._measured.values()
        ]
        return float(np.interp(width, list(self._measured), by_width))

    def _padded(self, shape: StepShape) -> list[int] | None:
        own = shape.decodes + shape.drafts
        for tokens, tail in self._graphs:
            if shape.tokens + own <= tokens and (not self._limits_tail or shape.tail_tokens + own <= tail):
                return [1, tokens, tail, shape.pairs, shape.decode_context, shape.drafts > 0, shape.drafts]
        return None


def _width(shape: StepShape) -> int:
    return shape.drafts // shape.decodes


def _fit_prompts(prompts: list[tuple[StepShape, float]]) -> Matrix:
    """The host's terms and the device's."""
    amounts, seconds = np.array([_amounts(shape) for shape, _ in prompts], float), np.array([s for _, s in prompts])
    tokens = np.array([shape.tokens for shape, _ in prompts])
    fits = [np.stack([_fit(amounts, seconds)] * 2)]
    fits += [_fit_longer_of_two(amounts, seconds, tokens <= knee) for knee in np.unique(tokens)[:-1]]
    return min(fits, key=lambda terms: np.square((amounts @ terms.T).max(1) - seconds).sum())


def _amounts(shape: StepShape) -> list[int]:
    """The first four are all that the host's time depends on."""
    launched = [1, shape.samples > 0, shape.decodes, shape.drafts > 0]
    return [*launched, shape.tokens, shape.pairs, shape.tail_tokens, shape.decode_context, shape.drafts]


def _fit_longer_of_two(amounts: Matrix, seconds: Matrix, host_bound: NDArray[np.bool_]) -> Matrix:
    for _ in range(8):
        host = np.zeros(amounts.shape[1])
        host[:4] = _fit(amounts[host_bound, :4], seconds[host_bound])
        terms = np.stack([host, _fit(amounts[~host_bound], seconds[~host_bound])])
        host_bound = (amounts @ terms.T).argmax(1) == 0
        if host_bound.all() or not host_bound.any():
            break
    return terms


def _fit(amounts: Matrix, seconds: Matrix) -> Matrix:
    """Least squares, dropping terms until none is negative. Errors count relative to the fitted times."""
    terms, fitted = np.zeros(amounts.shape[1]), seconds
    for _ in range(3):  # relative to the measured ones, slow steps would count for less and the fit would run low
        scaled = amounts / fitted[:, None]
        norms = np.linalg.norm(scaled, axis=0)
        used = norms > 0
        while True:
            terms = np.zeros(len(norms))
            terms[used] = np.linalg.lstsq(scaled[:, used] / norms[used], seconds / fitted, rcond=None)[0]
            if terms.min() >= 0:
                break
            used[terms.argmin()] = False
        terms /= np.where(used, norms, 1)
        fitted = np.maximum(amounts @ terms, seconds.min() / 2)
    return terms

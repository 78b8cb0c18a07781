"""A model's measured steps on one device, and the fit that prices any other step."""

from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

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
    runs_ahead: bool = False  # a step is queued on the device while a decode step runs
    graphs: list[tuple[int, int]] = []  # for steps with a prompt: the tokens and tail tokens that each is padded to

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
    if costs.block_counts.keys() != {group.name for group in costs.cache_spec.groups}:
        raise BatonError(f"{path}: block_counts must name the groups of cache_spec")
    return costs


class StepTimes:
    """Decoding is interpolated between the measured batch sizes, with a term for context.

    A step with a prompt takes the longer of two linear times: the host's to launch it, and the device's to run it.
    One that a graph holds has a linear time of its own, in the tokens that it is padded to.
    """

    def __init__(self, costs: Costs) -> None:
        decodes = [(shape, seconds) for shape, seconds in costs.timings if not shape.tokens]
        self._batches = sorted({shape.decodes for shape, _ in decodes})
        rows = [[*(shape.decodes == batch for batch in self._batches), shape.decode_context] for shape, _ in decodes]
        *self._batch_s, self._context_s = _fit(np.array(rows, float), np.array([s for _, s in decodes])).tolist()

        self._graphs = costs.graphs
        prompts = [(shape, seconds) for shape, seconds in costs.timings if shape.tokens]
        if padded := [(amounts, seconds) for shape, seconds in prompts if (amounts := self._padded(shape))]:
            self._graph_terms = _fit(np.array([row for row, _ in padded], float), np.array([s for _, s in padded]))
        else:
            self._graphs = []
        self._terms = _fit_prompts([each for each in prompts if not self._padded(each[0])] or prompts)
        self.mean_error = float(np.mean([abs(self.seconds(shape) / seconds - 1) for shape, seconds in costs.timings]))

    def seconds(self, shape: StepShape, queued_s: float = 0.0) -> float:
        """`queued_s` is what the device has yet to run when the host begins a step with a prompt."""
        if shape.tokens and (amounts := self._padded(shape)):
            return queued_s + float(self._graph_terms @ amounts)
        if shape.tokens:
            host_s, device_s = (self._terms @ _amounts(shape)).tolist()
            return float(max(host_s, queued_s + device_s))
        past_largest = max(1.0, shape.decodes / self._batches[-1])
        batch_s = float(np.interp(shape.decodes, self._batches, self._batch_s))
        return batch_s * past_largest + self._context_s * shape.decode_context

    def _padded(self, shape: StepShape) -> list[int] | None:
        for tokens, tail in self._graphs:
            if shape.tokens + shape.decodes <= tokens and (not tail or shape.tail_tokens + shape.decodes <= tail):
                return [1, tokens, tail, shape.pairs, shape.decode_context]
        return None


def _fit_prompts(prompts: list[tuple[StepShape, float]]) -> Matrix:
    """The host's terms and the device's."""
    amounts, seconds = np.array([_amounts(shape) for shape, _ in prompts], float), np.array([s for _, s in prompts])
    tokens = np.array([shape.tokens for shape, _ in prompts])
    fits = [np.stack([_fit(amounts, seconds)] * 2)]
    fits += [_fit_longer_of_two(amounts, seconds, tokens <= knee) for knee in np.unique(tokens)[:-1]]
    return min(fits, key=lambda terms: np.square((amounts @ terms.T).max(1) - seconds).sum())


def _amounts(shape: StepShape) -> list[int]:
    """The first three are all that the host's time depends on."""
    return [1, shape.samples > 0, shape.decodes, shape.tokens, shape.pairs, shape.tail_tokens, shape.decode_context]


def _fit_longer_of_two(amounts: Matrix, seconds: Matrix, host_bound: NDArray[np.bool_]) -> Matrix:
    for _ in range(8):
        host = np.zeros(amounts.shape[1])
        host[:3] = _fit(amounts[host_bound, :3], seconds[host_bound])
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

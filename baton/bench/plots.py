"""Lays plots out in pixels. page.html draws them as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 58, 350, 10, 200


class Axis(NamedTuple):
    label: str
    spell: Callable[[float], str] = "{:,g}".format
    logarithmic: bool = False
    target: float | None = None  # drawn as a dashed line


class Series(NamedTuple):
    name: str
    style: int  # which colour and dash
    points: Sequence[tuple[float, float]]


class Scale:
    """Maps values to pixels, between round numbers that enclose them all."""

    def __init__(self, axis: Axis, values: list[float], start: float, stop: float) -> None:
        self.label = axis.label
        self._logarithmic, self._start, self._stop = axis.logarithmic, start, stop
        values = [self._position(value) for value in (values if axis.target is None else [*values, axis.target])]
        if axis.logarithmic:
            low = math.floor(min(values))
            marks: list[float] = list(range(low, max(low + 1, math.ceil(max(values))) + 1))
        else:
            top = max(values) or 1
            magnitude = 10.0 ** math.floor(math.log10(top / 5))
            step = next(factor * magnitude for factor in (1, 2, 5, 10) if 5.001 * factor * magnitude >= top)
            marks = [step * index for index in range(math.ceil(top / step - 1e-9) + 1)]
        self._low, self._high = marks[0], marks[-1]
        ticks = [10.0**mark for mark in marks] if axis.logarithmic else marks
        self.ticks = [(self.pixel(tick), axis.spell(tick)) for tick in ticks]
        self.target = None if axis.target is None else self.pixel(axis.target)

    def pixel(self, value: float) -> float:
        share = (self._position(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._stop - self._start), 1)

    def _position(self, value: float) -> float:
        return math.log10(max(value, 1e-4)) if self._logarithmic else value


class Plot(NamedTuple):
    title: str
    x: Scale
    y: Scale
    series: list[Series]  # in pixels
    lines: bool
    dots: bool


def plot(title: str, x: Axis, y: Axis, series: list[Series], *, lines: bool = True, dots: bool = False) -> Plot | None:
    """None if there is nothing to draw."""
    series = [each for each in series if each.points]
    if not series:
        return None
    across = Scale(x, [point[0] for each in series for point in each.points], LEFT, RIGHT)
    up = Scale(y, [point[1] for each in series for point in each.points], BOTTOM, TOP)
    placed = [each._replace(points=[(across.pixel(a), up.pixel(b)) for a, b in each.points]) for each in series]
    return Plot(title, across, up, placed, lines, dots)

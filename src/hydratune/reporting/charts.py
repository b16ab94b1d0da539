"""Charts as inline SVG. A plotting library would take longer to import than a short job takes to train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from hydratune.reporting.pages import templates

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 300, 58, 18, 28, 42
ROW_HEIGHT, NAME_WIDTH = 26, 350
MAX_POINTS, TICKS = 200, 5
FLAT = 1e-6  # values that differ by less than this share are drawn as one

Points = Sequence[tuple[float, float]]


@dataclass
class Series:
    name: str
    lines: list[Points]  # in one colour


class Axis:
    """Maps values to pixels, from one round number to another."""

    def __init__(self, values: Sequence[float], start: float, end: float, whole: bool = False) -> None:
        low, high = min(values), max(values)
        rough = (high - low if high - low > FLAT * abs(high) else abs(high) or 1) / TICKS
        power = 10 ** math.floor(math.log10(rough))
        step = max(next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough), whole)
        first, last = math.floor(low / step), math.ceil(high / step)
        marks = [index * step for index in range(first, max(last, first + 1) + 1)]
        self.low, self.scale, self.start = marks[0], (end - start) / (marks[-1] - marks[0]), start
        self.ticks = [(self(mark), f"{mark:,.8g}") for mark in marks]

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) * self.scale, 1)


def line_chart(title: str, x_name: str, series: list[Series], unit_square: bool = False) -> Markup:
    """Nothing, if there is no point to draw. A `unit_square` runs from 0 to 1 and has a diagonal."""
    lines = [(index, each.name, _thinned(line)) for index, each in enumerate(series) for line in each.lines if line]
    if not lines:
        return Markup()
    xs, ys = ([0, 1] if unit_square else [point[at] for *_, line in lines for point in line] for at in (0, 1))
    x, y = Axis(xs, LEFT, WIDTH - RIGHT, whole=not unit_square), Axis(ys, HEIGHT - BOTTOM, TOP)
    drawn = [(index, name, [(x(a), y(b)) for a, b in line]) for index, name, line in reversed(lines)]
    return _macros().lines(title, x_name, x, y, drawn, unit_square, WIDTH, HEIGHT)


def interval_chart(title: str, rows: list[tuple[str, list[float], Any]]) -> Markup:
    """For each name, a dot for each value and a bar for their (mean, margin)."""
    spans = [(mean - (margin or 0), mean, mean + (margin or 0)) for _, _, (mean, margin) in rows]
    width, height = 2 * WIDTH, TOP + ROW_HEIGHT * len(rows) + BOTTOM
    x = Axis([*np.ravel(spans), *(value for _, values, _ in rows for value in values)], NAME_WIDTH, width - 2 * RIGHT)
    drawn = [
        (TOP + ROW_HEIGHT * (index + 0.5), name, [*map(x, values)], [*map(x, span)])
        for index, ((name, values, _), span) in enumerate(zip(rows, spans, strict=True))
    ]
    return _macros().intervals(title, x, drawn, width, height)


def _thinned(line: Points) -> Points:
    if len(line) <= MAX_POINTS:
        return line
    return [tuple(part.mean(0)) for part in np.array_split(np.array(line), MAX_POINTS)]


def _macros() -> Any:
    return templates().get_template("charts.html").module

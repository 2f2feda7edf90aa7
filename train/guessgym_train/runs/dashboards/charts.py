"""The geometry of the report's curves and bars."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

Point = tuple[float, float]

_MOST_TICKS = 6
_SMOOTHING_SHARE = 0.04  # A noisy curve is averaged over this share of its points.


@dataclass(frozen=True)
class Scale:
    """A range of values, which is laid along an axis or a bar."""

    low: float
    high: float

    @classmethod
    def holding(cls, values: Iterable[float]) -> "Scale":
        """Return the smallest range that holds the values and 0."""
        with_zero = [0.0, *values]
        if not any(with_zero):
            return cls(0, 1)
        return cls(min(with_zero), max(with_zero))

    def share(self, value: float) -> float:
        """Return how far along the range a value lies, from 0 to 1."""
        return (value - self.low) / (self.high - self.low)

    def round_values(self) -> list[float]:
        """Return a few evenly spaced round numbers that span the range."""
        least_step = (self.high - self.low) / _MOST_TICKS
        power = 10.0 ** math.floor(math.log10(least_step))
        step = min(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
        first = math.floor(round(self.low / step, 9))
        last = math.ceil(round(self.high / step, 9))
        return [multiple * step for multiple in range(first, last + 1)]


@dataclass(frozen=True)
class Series:
    """One line of a chart."""

    label: str
    colour: str
    points: Sequence[Point]
    is_noisy: bool = False  # It is then smoothed, and drawn thin and without markers.

    def drawn_points(self) -> Sequence[Point]:
        """Return the points, with a moving average in place of a noisy line's values."""
        if not self.is_noisy:
            return self.points
        reach = int(len(self.points) * _SMOOTHING_SHARE / 2)
        smoothed = []
        for place, (x, _) in enumerate(self.points):
            neighbours = self.points[max(place - reach, 0) : place + reach + 1]
            smoothed.append((x, fmean(y for _, y in neighbours)))
        return smoothed


class Chart:
    """Lines on shared axes, in the coordinates of an SVG picture."""

    width = 520
    height = 270
    left = 56
    right = width - 16
    top = 12
    bottom = height - 46

    def __init__(
        self, title: str, series: Sequence[Series], axis: str = "step", is_share: bool = True
    ) -> None:
        """`axis` names the x axis. The y axis of a share always reaches 1."""
        self.title = title
        self.axis = axis
        self.series = [line for line in series if line.points]
        points = [point for line in self.series for point in line.drawn_points()]

        self._x_scale = Scale.holding([1, *(x for x, _ in points)])
        ticks = self._x_scale.round_values()
        self.x_ticks = [tick for tick in ticks if 0 <= self._x_scale.share(tick) <= 1]
        if axis == "step":
            self.x_ticks = [tick for tick in self.x_ticks if tick.is_integer()]

        values = [y for _, y in points]
        if is_share:
            values.append(1)
        self.y_ticks = Scale.holding(values).round_values()
        self._y_scale = Scale(self.y_ticks[0], self.y_ticks[-1])

    def x(self, value: float) -> float:
        """Return where a value of the x axis lies in the picture."""
        return round(self.left + self._x_scale.share(value) * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        """Return where a value of the y axis lies in the picture."""
        return round(self.bottom - self._y_scale.share(value) * (self.bottom - self.top), 1)

    def polyline(self, series: Series) -> str:
        """Return a line's points as SVG writes them."""
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in series.drawn_points())

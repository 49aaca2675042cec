"""Contenders take short turns, so that a drift of the machine hits them all alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

#: A function that trains for a while and returns the mean step time in seconds.
Turn = Callable[[], float]


@dataclass(frozen=True)
class Series:
    """One value for each round."""

    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def over(self, other: Series) -> Series:
        return Series([mine / theirs for mine, theirs in zip(self.values, other.values)])

    @property
    def undisturbed(self) -> float:
        """The mean of the fastest quarter, since other work on the machine only ever adds time."""
        return statistics.mean(sorted(self.values)[: max(1, len(self.values) // 4)])

    def ratios(self, other: Series, digits: int) -> tuple[str, str]:
        """Returns the ratio to `other` round by round, and between the fastest turns."""
        return self.over(other).show(digits), f"{self.undisturbed / other.undisturbed:.{digits}f}"

    def mean_over(self, other: Series) -> str:
        """The mean ratio and its standard error. A median would miss costs that come rarely."""
        ratios = self.over(other).values
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        return f"{statistics.mean(ratios):.3f} ± {error:.3f}"

    def show(self, digits: int, scale: float = 1.0) -> str:
        """The median, and the quartiles around it."""
        low, middle, high = (scale * value for value in statistics.quantiles(self.values))
        return f"{middle:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def alternate(turns: Mapping[str, Turn], rounds: int) -> dict[str, Series]:
    """Runs the turns after a warm-up round, rotating their order to cancel its effect."""
    names = list(turns)
    results = {name: Series([]) for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            seconds = turns[name]()
            if number:
                results[name].values.append(seconds)
    return results


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))

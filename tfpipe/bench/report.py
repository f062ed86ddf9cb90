"""What a benchmark found: figures with their spread, and goals that were met or missed."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tfpipe.console import table


@dataclass(frozen=True, order=True)
class Result:
    """A median, and each round's value."""

    value: float
    rounds: tuple[float, ...]

    @classmethod
    def of(cls, rounds: Iterable[float]) -> "Result":
        values = tuple(map(float, rounds))
        return cls(statistics.median(values), values)

    def __truediv__(self, other: "Result") -> "Result":
        """The ratio of the medians. Its spread comes from the ratio within each round."""
        pairs = zip(self.rounds, other.rounds, strict=True)
        return Result(self.value / other.value, tuple(a / b for a, b in pairs))


@dataclass(frozen=True)
class Figure:
    table: str
    way: str
    unit: str
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Target:
    what: str
    limit: float
    at_most: bool
    value: float
    low: float
    high: float

    @property
    def met(self) -> bool:
        if self.at_most:
            return self.value <= self.limit
        return self.value >= self.limit


@dataclass
class Report:
    name: str
    setting: str
    figures: list[Figure] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def add(self, table: str, unit: str, ways: Mapping[str, Result | float]) -> None:
        """Each way is a row of that table, and the unit is a column. A number has no spread."""
        self.figures += [Figure(table, way, unit, *_spread(result)) for way, result in ways.items()]

    def compare(self, table: str, unit: str, rates: Mapping[str, Result]) -> None:
        """Adds the rates, and how the first way's compares with each of the others."""
        self.add(table, unit, rates)
        ours, *others = rates
        self.add(table, "The first ÷ this", {way: rates[ours] / rates[way] for way in others})

    def at_least(self, limit: float, what: str, result: Result | float) -> None:
        self.targets.append(Target(what, limit, False, *_spread(result)))

    def at_most(self, limit: float, what: str, result: Result | float) -> None:
        self.targets.append(Target(what, limit, True, *_spread(result)))

    def __str__(self) -> str:
        tables = [
            _table(title, [figure for figure in self.figures if figure.table == title])
            for title in dict.fromkeys(figure.table for figure in self.figures)
        ]
        goals = [
            (t.what, _cell(t), f"{'≥≤'[t.at_most]} {t.limit:g}", "met" if t.met else "MISSED")
            for t in self.targets
        ]
        tables.append(table(["Goal", "Result", "Target", "Outcome"], goals))
        return "\n\n".join([f"{self.name}: {self.setting}", *tables])


def _spread(result: Result | float) -> tuple[float, float, float]:
    if not isinstance(result, Result):
        result = Result.of([result])
    return result.value, min(result.rounds), max(result.rounds)


def _table(title: str, figures: list[Figure]) -> str:
    cells = {(figure.way, figure.unit): _cell(figure) for figure in figures}
    ways, units = (dict.fromkeys(names) for names in zip(*cells, strict=True))
    rows = [[way, *(cells.get((way, unit), "") for unit in units)] for way in ways]
    return table([title, *units], rows)


def _cell(figure: Figure | Target) -> str:
    value, low, high = (
        f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
        for number in (figure.value, figure.low, figure.high)
    )
    if low == high:
        return value
    return f"{value} ({low} to {high})"

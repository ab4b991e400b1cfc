"""Medians over the rounds, and the targets that they are held against."""

import operator
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import click
from rich.console import Console
from rich.table import Table

Figures = dict[str, float]

_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Target(NamedTuple):
    name: str
    measured: float
    relation: str
    bound: float

    @property
    def met(self) -> bool:
        return _RELATIONS[self.relation](self.measured, self.bound)

    def __str__(self) -> str:
        return f"{self.name}: {self.measured:.3g} ({self.relation} {self.bound:g}): {'met' if self.met else 'MISSED'}"


class Rounds:
    def __init__(self, title: str) -> None:
        self._title = title
        self._rounds: dict[str, list[Figures]] = {}

    def add(self, contestant: str, figures: Figures) -> None:
        self._rounds.setdefault(contestant, []).append(figures)
        listed = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        click.echo(f"{self._title}, {contestant}: {listed}", err=True)

    def medians(self) -> dict[str, Figures]:
        """Print them too."""
        medians = {name: _medians(rounds) for name, rounds in self._rounds.items()}
        table = Table("", *medians, title=self._title)
        for figure in {figure: None for each in medians.values() for figure in each}:
            table.add_row(figure, *(f"{each[figure]:,.2f}" if figure in each else "" for each in medians.values()))
        Console(width=100).print(table)
        return medians


def percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def _medians(rounds: Sequence[Mapping[str, float]]) -> Figures:
    return {figure: statistics.median(each[figure] for each in rounds) for figure in rounds[0]}

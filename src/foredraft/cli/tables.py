"""How `bench` prints its results: a table for each set of prompts, with a column for each concurrency."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from foredraft.bench.plot import draw_plot
from foredraft.cli import display, terminal


class ResultsTable(Table):
    def __init__(self, results: Sequence[Any]) -> None:
        super().__init__("Concurrency", box=box.SIMPLE_HEAD, show_edge=False)
        self._results = results
        for result in results:
            self.add_column(str(result.concurrency), justify="right", overflow="fold")

    def add_figure(self, label: str, form: str, value: Callable[[Any], object]) -> None:
        values = [value(result) for result in self._results]
        if any(value is not None for value in values):
            self.add_row(label, *("-" if value is None else form.format(value) for value in values))


def show_results(
    setup: Mapping[str, object], groups: Sequence[Sequence[Any]], table: Callable[[Any], Table], as_json: bool
) -> None:
    if as_json:
        terminal.write(json.dumps({**setup, "results": [asdict(r) for group in groups for r in group]}) + "\n")
        return
    for key, setting in setup.items():
        terminal.write(f"{key.replace('_', ' ')}: {'none' if setting is None else setting}\n")
    for group in groups:
        terminal.write(f"\n{group[0].prompts}, {group[0].num_prompts} prompts\n")
        display.show_table(table(group))


def plot_results(
    path: Path, setup: Mapping[str, object], groups: Sequence[Sequence[Any]], sides: Mapping[str, str]
) -> None:
    """`sides` names the results' fields to draw, the baseline first, and gives each its label."""
    results = [result for group in groups for result in group]
    labels = [Path(r.prompts).stem + f"\n{r.concurrency} at once" * (r.concurrency > 1) for r in results]
    series = {label: [getattr(result, side).tokens_per_second for result in results] for side, label in sides.items()}
    draw_plot(path, f"{Path(str(setup['model'])).name}\n{setup['processor']}", labels, series)

"""Interleaved timing, and the rows of the table."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

SECONDS = 1.0


class Timed(NamedTuple):
    seconds: float
    result: Any


def once(function: Callable[[], Any]) -> Timed:
    start = time.perf_counter()
    result = function()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return Timed(time.perf_counter() - start, result)


def race(entrants: Mapping[str, Callable[[], Any]], share: float = 1.0) -> dict[str, Timed]:
    """Median times, taking turns for up to nine rounds; each stops after a `share` of SECONDS."""
    runs: dict[str, list[Timed]] = {name: [] for name in entrants}
    for _ in range(9):
        for name, function in entrants.items():
            if sum(run.seconds for run in runs[name]) < share * SECONDS:
                runs[name].append(once(function))
    return {
        name: Timed(statistics.median(run.seconds for run in timed), timed[-1].result)
        for name, timed in runs.items()
    }


def fastest(options: Iterable[Any], function: Callable[[Any], Any]) -> Any:
    """The option for which `function` takes the least time."""
    options = list(options)
    if len(options) == 1:
        return options[0]
    times = race({option: lambda o=option: function(o) for option in options}, share=0.15)
    return min(options, key=lambda option: times[option].seconds)


@dataclass
class Row:
    """Our time for one piece of work beside others', with everyone's relative error."""

    work: str
    workload: str
    ours: float
    others: dict[str, float]
    errors: dict[str, float] = field(default_factory=dict)  # "ours" among them
    note: str = ""

    def __str__(self) -> str:
        others = ", ".join(
            f"{name} {seconds:.3g} s ({seconds / self.ours:.2f}x)"
            for name, seconds in self.others.items()
        )
        errors = ", ".join(f"{name} {error:.2g}" for name, error in self.errors.items())
        cells = [self.work, self.workload, f"{self.ours:.3g} s", others, errors, self.note]
        return f"| {' | '.join(cells)} |"

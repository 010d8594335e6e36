"""Random reshuffling beside gradient descent from one start, over rates and batch sizes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from sgd_dynamics.callbacks import BreakEvenDetector, Callback, FisherTrace, HessianEigenvalues
from sgd_dynamics.experiments.analysis.parting import MARGIN, find_parting
from sgd_dynamics.experiments.comparison.trainer import Trainer
from sgd_dynamics.experiments.comparison.twins import GD, Twin, scheme_twin
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.reproductions import Settings
from sgd_dynamics.experiments.reproductions._runs import base_config, sharpness, twin_problem
from sgd_dynamics.run import Run
from sgd_dynamics.samplers import RandomReshuffle
from sgd_dynamics.stability import Finding

# Where a gap grows gradually its step depends on the margin, so a second one is reported.
WIDE_MARGIN = 0.1
# A claim about a grid must hold in this share of its settings.
MOST = 0.75
BATCH_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Extra:
    """One more run in every cell. With `measurements`, it keeps that many of the cell's steps."""

    twin: Twin
    callbacks: Sequence[Callback]
    measurements: int | None = None

    def steps(self, steps: list[int]) -> list[int]:
        if self.measurements is None:
            return steps
        places = ((i / (self.measurements - 1)) ** 1.7 for i in range(self.measurements))
        return sorted({steps[math.ceil(place * (len(steps) - 1))] for place in places})


@dataclass(frozen=True)
class Cell:
    """The seeds of one rate and batch size, gradient descent at that rate, and any extra runs."""

    lr: float
    batch_size: int
    runs: list[Run]
    descent: Run
    extras: Mapping[str, Run] = field(default_factory=dict)

    def parting(self, margin: float = MARGIN) -> Finding:
        """The observed break-even point."""
        return find_parting(self.runs, [self.descent], margin=margin)

    def onsets(self, event: str) -> list[int]:
        """The step at which the event begins in each seed, or nothing unless most have one."""
        steps = [one.summary().events[event] for one in self.runs]
        seen = [step for step in steps if step is not None]
        return seen if 2 * len(seen) > len(steps) else []


@dataclass(frozen=True)
class Grid:
    """Every run lasts until η × step is about `time`, and is measured on all its examples."""

    config: TrainConfig
    batch_sizes: Mapping[float, Sequence[int]]
    time: float
    measurements: int
    seeds: int

    def run(
        self, folder: Path, callbacks: Sequence[Callback], extras: Sequence[Extra] = ()
    ) -> list[Cell]:
        """Train what is not in `folder` yet. One run of GD serves all batch sizes of a rate."""
        data = load_data(self.config, self.config.device)
        n = len(data.train[1])
        seeds = range(self.config.seed, self.config.seed + self.seeds)
        cells = []
        for lr, sizes in self.batch_sizes.items():
            config, here = replace(self.config, lr=lr), folder / f"lr={lr}"
            steps = {b: self._steps(lr, math.ceil(n / b)) for b in sizes}
            every_step = sorted(set().union(*steps.values()))
            descent = Trainer(twin_problem(config, data, n), every_step, folder=here).run(
                GD, 0, [HessianEigenvalues(1), FisherTrace(), sharpness]
            )
            for b in sizes:
                trainer = Trainer(twin_problem(config, data, b), steps[b], folder=here / f"b={b}")
                runs = [trainer.run(scheme_twin(RandomReshuffle), s, callbacks) for s in seeds]
                more = {
                    extra.twin.name: replace(trainer, steps=extra.steps(steps[b])).run(
                        extra.twin, self.config.seed, extra.callbacks
                    )
                    for extra in extras
                }
                cells.append(Cell(lr, b, runs, descent, more))
        return cells

    def _steps(self, lr: float, steps_per_epoch: int) -> list[int]:
        """Ends of epochs, closer together at the start, where the twins may part."""
        epochs = self.time / (lr * steps_per_epoch)
        shares = ((i / self.measurements) ** 1.5 for i in range(1, self.measurements + 1))
        return sorted({max(1, round(share * epochs)) * steps_per_epoch for share in shares})


def main_cells(settings: Settings, extras: Sequence[Extra] = ()) -> dict[str, list[Cell]]:
    """The grid on which predictors are judged, by data set. Reproductions can share its runs."""
    callbacks: list[Callback] = [HessianEigenvalues(2), FisherTrace(), BreakEvenDetector()]
    return {
        name: grid.run(settings.out / "runs" / name, callbacks, extras)
        for name, grid in _grids(settings).items()
    }


def _grids(settings: Settings) -> dict[str, Grid]:
    if settings.quick:
        config = base_config(settings, "digits", train_size=32, width=4, loss="mse")
        return {"digits": Grid(config, {0.5: (8, 16)}, time=6, measurements=3, seeds=1)}
    shared = {"train_size": 1024, "width": 64, "loss": "mse"}
    mnist = base_config(settings, "mnist", **shared, image_size=14, normalize="soft-pixel")
    cifar10 = base_config(settings, "cifar10", **shared, image_size=8)
    # With these rates, sharpness starts below 1/η and GD carries it to 2/η or near it.
    return {
        "mnist": Grid(mnist, dict.fromkeys((0.12, 0.18, 0.27), BATCH_SIZES), 300, 30, seeds=3),
        "cifar10": Grid(cifar10, dict.fromkeys((0.04, 0.06, 0.09), BATCH_SIZES), 160, 30, seeds=3),
    }


def value_range(values: list[float]) -> str:
    if not values:
        return "unknown"
    return f"{min(values):.3g} to {max(values):.3g} (median {median(values):.3g})"

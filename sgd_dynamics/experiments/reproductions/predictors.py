"""Which theory predicts where SGD leaves GD's path, and by how much?

The grid of proposition-8: 24 settings, with three orders each. The tests were fixed before the
predictors were run on it, and the flow and the noise share were developed on other data (digits).

1. When. The target is the observed break-even point with a margin of 10%. A predictor hits a
   setting if its step is within a factor of 1.5 of that, or if neither comes. A criterion's step
   is that of its event, as a median over seeds. A path's step is its own parting from GD. The noise
   share's is where it reaches 1/2, and its running total's where that reaches 0.1.
2. How far. Over the last quarter of the steps, a path explains (GD − path)/(GD − SGD) of the gap
   in sharpness. It hits a setting if that is from 90% to 110%. A gap under 5% of GD is not judged.

A predictor passes a test if it hits three quarters of the settings.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from sgd_dynamics import plotting
from sgd_dynamics.callbacks import Callback, FisherTrace, HessianEigenvalues, NoiseShare
from sgd_dynamics.experiments.analysis.parting import SHARPNESS, find_parting
from sgd_dynamics.experiments.analysis.seeds import over_seeds
from sgd_dynamics.experiments.comparison import gradients
from sgd_dynamics.experiments.comparison.twins import Twin, control_twins
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._grid import (
    MOST,
    WIDE_MARGIN,
    Cell,
    Extra,
    main_cells,
    value_range,
)
from sgd_dynamics.experiments.reproductions._grid_figure import plot_sharpness
from sgd_dynamics.experiments.reproductions._scores import (
    FACTOR,
    SMALLEST_GAP,
    Predictor,
    event_step,
    late_sharpness,
    timing,
)
from sgd_dynamics.samplers import RandomReshuffle

UNEXPLAINED = 0.1
FLOW, REGULARIZER, SHARE = "noise-flow", "regularizer", "noise-share"
PATHS = {REGULARIZER: "The explicit regularizer", FLOW: "The noise flow"}
# Odd, so that the draws meet an oscillation at the edge in both its phases.
_REGULARIZER_HOLD = 9


def run(settings: Settings) -> list[Claim]:
    cells = main_cells(settings, _extras(settings))
    every_cell = [cell for group in cells.values() for cell in group]
    _plot_curves(cells, settings)
    _plot_steps(every_cell, settings)
    return [
        *(timing(name, predictor, every_cell) for name, predictor in PREDICTORS.items()),
        *(_gap(path, every_cell) for path in PATHS),
    ]


def _extras(settings: Settings) -> list[Extra]:
    (flow,) = control_twins([RandomReshuffle], 0, None)[FLOW]
    regularizer = Twin(
        REGULARIZER,
        lambda problem, _: gradients.regularized_gradient(problem, _REGULARIZER_HOLD),
        full_batch=True,
        seeded=False,
    )
    curvature: list[Callback] = [HessianEigenvalues(1), FisherTrace()]
    share = NoiseShare(probes=2, settle=1) if settings.quick else NoiseShare(probes=4)
    return [
        Extra(replace(flow, seeded=False), curvature),
        Extra(regularizer, curvature),
        Extra(Twin(SHARE), [share], measurements=10),
    ]


def _parting_step(path: str, cell: Cell) -> int | None:
    return find_parting([cell.extras[path]], [cell.descent], margin=WIDE_MARGIN).step


def _crossing_step(key: str, level: float, cell: Cell) -> int | None:
    """The first of SGD's measured steps, after the start, at which `key` is at `level` or more."""
    steps, known = over_seeds(cell.runs, SHARPNESS).steps[1:], cell.extras[SHARE].series(key)
    reached = steps[np.interp(steps, *known) >= level] if known[0] else steps[:0]
    return int(reached[0]) if len(reached) else None


PREDICTORS: dict[str, Predictor] = {
    "Proposition 8": partial(event_step, "proposition_8"),
    "Jastrzębski's criterion": partial(event_step, "break_even"),
    "Batch sharpness": partial(event_step, "stochastic_edge"),
    "The noise share": partial(_crossing_step, "flow/noise_share", 0.5),
    "Its running total": partial(_crossing_step, "flow/flattened", WIDE_MARGIN),
    **{name: partial(_parting_step, path) for path, name in PATHS.items()},
}


def _explained(path: str, cell: Cell) -> float | None:
    groups = [cell.descent], cell.runs, [cell.extras[path]]
    descent, shuffled, predicted = (late_sharpness(runs, cell.runs[0]) for runs in groups)
    if abs(descent - shuffled) < SMALLEST_GAP * descent:
        return None
    return (descent - predicted) / (descent - shuffled)


def _gap(path: str, cells: Sequence[Cell]) -> Claim:
    shares = [share for cell in cells if (share := _explained(path, cell)) is not None]
    hits = sum(abs(share - 1) <= UNEXPLAINED for share in shares)
    return Claim(
        f"{PATHS[path]} explains the gap in sharpness to within {UNEXPLAINED:.0%}.",
        f"Hits {hits} of the {len(shares)} settings with a gap. The share explained is "
        f"{value_range(shares)}.",
        hits >= MOST * len(shares) if shares else None,
    )


def _plot_curves(cells: dict[str, list[Cell]], settings: Settings) -> None:
    def draw(ax: Axes, cell: Cell, colour: str) -> None:
        steps, values = cell.extras[FLOW].series(SHARPNESS)
        ax.plot(steps, cell.lr * np.array(values), "--", color=colour, lw=1.2)

    keys = {"noise flow": {"linestyle": "--"}}
    plot_sharpness(cells, draw, keys, settings.out / "noise_flow")


def _plot_steps(cells: Sequence[Cell], settings: Settings) -> None:
    """Each predictor's step over the observed one, with the settings where it never comes."""
    fig, ax = plotting.figure(panel=(7.5, 3.2))
    parted = [(cell, step) for cell in cells if (step := cell.parting(WIDE_MARGIN).step)]
    for row, predictor in enumerate(PREDICTORS.values()):
        ratios = [ours / step for cell, step in parted if (ours := predictor(cell))]
        ax.plot(ratios, row + np.linspace(-0.2, 0.2, len(ratios)), "o", color=plotting.BLUE, ms=4)
        never = f"never in {len(parted) - len(ratios)}"
        ax.text(1.02, row, never, va="center", transform=ax.get_yaxis_transform())
    ax.axvspan(1 / FACTOR, FACTOR, color=plotting.GREY, alpha=0.2)
    ax.set_yticks(range(len(PREDICTORS)), list(PREDICTORS))
    ax.set(xscale="log", xlabel="predicted step over that of the observed 10% parting")
    ax.invert_yaxis()
    plotting.save(fig, settings.out / "predictors")

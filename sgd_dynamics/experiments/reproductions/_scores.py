"""How well a predictor places the step at which SGD leaves GD's path."""

from collections.abc import Callable, Sequence
from statistics import median_low

import numpy as np

from sgd_dynamics.experiments.analysis.parting import SHARPNESS
from sgd_dynamics.experiments.analysis.seeds import over_seeds
from sgd_dynamics.experiments.reproductions import Claim
from sgd_dynamics.experiments.reproductions._grid import MOST, WIDE_MARGIN, Cell, value_range
from sgd_dynamics.run import Run

FACTOR = 1.5
# A smaller share of GD's sharpness is no gap to explain.
SMALLEST_GAP = 0.05

Predictor = Callable[[Cell], float | None]


def event_step(event: str, cell: Cell) -> int | None:
    """Where a criterion's event begins, as a median over the seeds."""
    onsets = cell.onsets(event)
    return median_low(onsets) if onsets else None


def timing(name: str, predictor: Predictor, cells: Sequence[Cell]) -> Claim:
    """It hits a setting if its step is near the observed one, or if neither comes."""
    pairs = [(predictor(cell), cell.parting(WIDE_MARGIN).step) for cell in cells]
    ratios = [ours / seen for ours, seen in pairs if ours is not None and seen]
    close = sum(1 / FACTOR <= ratio <= FACTOR for ratio in ratios)
    missed = sum(ours is None and seen is not None for ours, seen in pairs)
    false_alarms = sum(ours is not None and seen is None for ours, seen in pairs)
    neither = pairs.count((None, None))
    return Claim(
        f"{name} places the {WIDE_MARGIN:.0%} parting within a factor of {FACTOR}.",
        f"Hits {close + neither} of {len(cells)} settings, in {neither} of which neither comes. "
        f"Never comes in {missed} that part, and comes in {false_alarms} that do not. Its step "
        f"over the observed one is {value_range(ratios)}.",
        close + neither >= MOST * len(cells) if any(seen for _, seen in pairs) else None,
    )


def late_sharpness(runs: Sequence[Run], like: Run) -> float:
    """The mean at the steps of `like` in its last quarter, or NaN if a run ended before them."""
    steps, curve = np.array(like.series(SHARPNESS)[0]), over_seeds(runs, SHARPNESS)
    late = steps[steps >= 0.75 * steps[-1]]
    return float(np.interp(late, curve.steps, curve.mean, right=np.nan).mean())

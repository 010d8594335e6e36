"""Schemes and criteria on full-size images, with a convolutional network.

10,000 CIFAR-10 images (η = 0.03, b = 128, 8 epochs) and all of MNIST (η = 0.05, b = 1,024, 5
epochs); the ReLU network `cnn` with 4 and 8 channels; cross-entropy; momentum 0.9. Each of five
schemes has three seeds, beside GD, whose cost sets these sizes. All are measured at each epoch's
end on the same 512 images. The tests were fixed before the runs:

1. The scheme matters less than the noise if, over the last quarter of the steps, every scheme's
   sharpness is nearer to random reshuffling's than half of that one's gap to GD. A gap under 5% of
   GD, or under two standard deviations over seeds, is not judged.
2. Each criterion that applies with momentum is judged over the schemes as in `predictors`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.experiments.analysis.groups import GD_TWIN
from sgd_dynamics.experiments.analysis.seeds import plus_minus
from sgd_dynamics.experiments.comparison.from_config import compare_config
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._grid import Cell
from sgd_dynamics.experiments.reproductions._runs import base_config
from sgd_dynamics.experiments.reproductions._scores import (
    SMALLEST_GAP,
    event_step,
    late_sharpness,
    timing,
)
from sgd_dynamics.run import Run
from sgd_dynamics.samplers import RandomReshuffle

CRITERIA = {
    "proposition_8": "Proposition 8",
    "break_even": "Jastrzębski's criterion",
    "edge_of_stability": "The edge of stability",
}


def run(settings: Settings) -> list[Claim]:
    claims, cells = [], []
    few: dict[str, Any] = (
        {"seeds": 1, "schemes": RandomReshuffle} if settings.quick else {"seeds": 3}
    )
    for name, config in _configs(settings).items():
        config = replace(config, examples=512, out=settings.out / "runs" / name, resume=True)
        comparison = compare_config(config, progress=not settings.quick, **few)
        plotting.save(comparison.plot(), settings.out / f"convolutional_{name}")
        shuffled = dict(comparison.runs)
        (descent,) = shuffled.pop(GD_TWIN)
        claims.append(_schemes(name, shuffled, descent))
        cells += [Cell(config.rate, r[0].setting.batch_size, r, descent) for r in shuffled.values()]
    for event, title in CRITERIA.items():
        applies = [cell for cell in cells if not cell.runs[0].setting.obstacle(event)]
        claims.append(timing(title, partial(event_step, event), applies))
    return claims


def _configs(settings: Settings) -> dict[str, TrainConfig]:
    config = partial(base_config, settings, model="cnn", optimizer="momentum", width=4)
    if settings.quick:
        return {"digits": config("digits", train_size=16, width=1, batch_size=8, epochs=1)}
    return {
        "cifar10": config("cifar10", train_size=10_000, lr=0.03, batch_size=128, epochs=8),
        "mnist": config("mnist", lr=0.05, batch_size=1024, epochs=5),
    }


def _schemes(name: str, runs: dict[str, list[Run]], descent: Run) -> Claim:
    late = {scheme: [late_sharpness([one], descent) for one in runs[scheme]] for scheme in runs}
    reshuffled, level = late[RandomReshuffle.name], late_sharpness([descent], descent)
    gap = abs(level - np.mean(reshuffled))
    widest = np.max([abs(np.mean(values) - np.mean(reshuffled)) for values in late.values()])
    spread = np.std(reshuffled, ddof=1) if len(reshuffled) > 1 else np.inf
    judged = gap >= max(SMALLEST_GAP * level, 2 * spread) and np.isfinite(widest)
    return Claim(
        f"{name}: the scheme matters less than the noise.",
        f"Late sharpness: GD {level:.3g}; "
        + "; ".join(f"{scheme} {plus_minus(values)}" for scheme, values in late.items()),
        widest < gap / 2 if judged else None,
    )

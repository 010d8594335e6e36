"""The running loss within an epoch under the four shuffles, against what memory would make of it.

An example's loss is taken to be lower by f(age), where its age is the time since its last visit. At
the fraction x of an epoch that age is 1 under a single shuffle, 2x in a reversed epoch, and uniform
on (x, x + 1) after a new shuffle. So the flip-flop single shuffle shows f, and predicts the others.

The networks train for twelve epochs on every fourth image, and the last six epochs count.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from sgd_dynamics import plotting
from sgd_dynamics.experiments.analysis.seeds import plus_minus
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.samplers import SAMPLERS
from sgd_dynamics.seeds import derive_seed

SINGLE, RESHUFFLE = "single-shuffle", "random-reshuffle"
FLIP_SINGLE, FLIP_RESHUFFLE = "flip-flop-single-shuffle", "flip-flop-random-reshuffle"
SCHEMES = (SINGLE, RESHUFFLE, FLIP_SINGLE, FLIP_RESHUFFLE)
PARTS = 10
# A shape is as predicted if its root-mean-square error is within this share of its own size.
TOLERANCE = 0.3
# A rise counts as none below this share of the rise after a new shuffle.
FLAT = 0.25


class Stairs(NamedTuple):
    """`gap` (seeds, 2, PARTS) is running loss / fixed loss − 1, in even and odd epochs.

    The fixed loss is that of all the examples. `drops` (seeds, 2) is how far the running and the
    fixed loss fall from an epoch's last part to the next one's first, in percent of the fixed loss.
    """

    gap: np.ndarray
    drops: np.ndarray


def measure(configs: Sequence[TrainConfig], data: Data, quick: bool) -> dict[str, Stairs]:
    """One run of each scheme for each of the configs, which differ in their seeds."""
    if not quick:
        data = replace(data, train=(data.train[0][::4], data.train[1][::4]))
    epochs = 4 if quick else 12
    runs = [[_run(config, data, name, epochs) for config in configs] for name in SCHEMES]
    running, fixed, levels, orders = (
        np.array([[run[field] for run in row] for row in runs]) for field in range(4)
    )
    # A single shuffle keeps its hard examples in the same parts of every epoch. How hard each one
    # is comes from the other runs, whose orders are independent of this run's.
    others = (levels.sum((0, 1)) - levels) / (levels[..., 0].size - 1)
    hardness = np.take_along_axis(others[:, :, None], orders, -1)
    gap = running / fixed - hardness.reshape(*running.shape, -1).mean(-1)
    gap = gap.reshape(len(SCHEMES), len(configs), -1, 2, PARTS).mean(2)
    falls = [
        (loss[..., :-1, -1] - loss[..., 1:, 0]) / fixed[..., :-1, -1] for loss in (running, fixed)
    ]
    drops = 100 * np.stack(falls, -1).mean(2)
    return {name: Stairs(gap[index], drops[index]) for index, name in enumerate(SCHEMES)}


def _run(config: TrainConfig, data: Data, name: str, epochs: int) -> tuple[np.ndarray, ...]:
    """For the later epochs: both losses in each part, each example's relative loss, the orders."""
    (inputs, labels), loop = data.train, build_loop(config, data)
    loop.sampler = SAMPLERS[name](len(labels), derive_seed(config.seed, SCHEMES.index(name)), 0, 1)
    part, later = loop.steps_per_epoch // PARTS, range(epochs // 2, epochs)
    loop.advance(later.start * loop.steps_per_epoch)
    running, fixed, level = [], [], np.zeros(len(labels))
    for _ in range(len(later) * PARTS):
        losses = [*loop.run(loop.step + part // 2)]
        with torch.no_grad():
            each = F.cross_entropy(loop.model(inputs), labels, reduction="none").cpu().numpy()
        losses += loop.run(loop.step + part - part // 2)
        running.append(float(torch.stack(losses).mean()))
        fixed.append(float(each.mean()))
        level += each / each.mean() / (len(later) * PARTS)
    orders = np.array([loop.sampler.order(epoch) for epoch in later])
    return np.reshape(running, (-1, PARTS)), np.reshape(fixed, (-1, PARTS)), level, orders


def predicted(stairs: dict[str, Stairs]) -> dict[str, np.ndarray]:
    """Each scheme's centred gap (2, PARTS), from that of the flip-flop single shuffle."""
    memory = stairs[FLIP_SINGLE].gap.mean((0, 1))
    edges, x = np.linspace(0, 2, PARTS + 1), (np.arange(PARTS) + 0.5) / PARTS
    integral = np.concatenate([[0], memory.cumsum() * 2 / PARTS])
    fresh = np.interp(x + 1, edges, integral) - np.interp(x, edges, integral)
    shapes = {
        SINGLE: [0 * x, 0 * x],
        RESHUFFLE: [fresh, fresh],
        FLIP_SINGLE: [memory, memory],
        FLIP_RESHUFFLE: [fresh, memory],
    }
    return {name: _centred(np.array(shape)) for name, shape in shapes.items()}


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(-1, keepdims=True)


def _rises(values: np.ndarray) -> np.ndarray:
    """For each seed, the slope of a line through an epoch's parts, in percent an epoch."""
    return 100 * np.polyfit(np.arange(PARTS) / PARTS, values.mean(1).T, 1)[0]


def claims(stairs: dict[str, Stairs]) -> list[Claim]:
    rises = {name: _rises(one.gap) for name, one in stairs.items()}
    shapes, errors = predicted(stairs), {}
    for name in (RESHUFFLE, FLIP_RESHUFFLE):
        measured = _centred(stairs[name].gap.mean(0))
        errors[name] = np.linalg.norm(measured - shapes[name]) / np.linalg.norm(measured)
    drops, fixed_drops = stairs[RESHUFFLE].drops.T
    return [
        Claim(
            "Within an epoch the running loss climbs against the loss on fixed examples: not under "
            "a single shuffle, more after a new one, and most under flip-flop.",
            "rise over an epoch, in percent of the loss: "
            + "; ".join(f"{name} {plus_minus(rise)}" for name, rise in rises.items())
            + ".",
            abs(rises[SINGLE].mean()) < FLAT * rises[RESHUFFLE].mean()
            and rises[RESHUFFLE].min() > 0
            and rises[RESHUFFLE].max() < rises[FLIP_SINGLE].min(),
        ),
        Claim(
            "One curve of memory against age gives the shape under every scheme.",
            "error of the predicted shape, as a share of the measured one: "
            + "; ".join(f"{name} {error:.2f}" for name, error in errors.items())
            + ".",
            float(max(errors.values())) <= TOLERANCE,
        ),
        Claim(
            "The running loss drops as a reshuffled epoch starts, and the fixed loss does not.",
            f"they drop by {plus_minus(drops)}% and by {plus_minus(fixed_drops)}%.",
            drops.min() > 0 and fixed_drops.mean() < FLAT * drops.mean(),
        ),
    ]


def plot(found: dict[str, dict[str, Stairs]], settings: Settings) -> None:
    options: dict[str, Any] = {"squeeze": False, "sharex": True, "sharey": "row"}
    fig, axes = plotting.figure(len(found), len(SCHEMES), panel=(2.8, 2.5), **options)
    x = (np.arange(2 * PARTS).reshape(2, PARTS) + 0.5) / PARTS
    for row, (title, stairs) in zip(axes, found.items(), strict=True):
        for ax, (name, shape) in zip(row, predicted(stairs).items(), strict=True):
            gaps, colour = 100 * _centred(stairs[name].gap), plotting.SCHEME_COLOURS[name]
            mean, spread = gaps.mean(0).ravel(), gaps.std(0, ddof=1).ravel()
            plotting.band(ax, x.ravel(), mean, spread, color=colour, label="measured")
            if name != FLIP_SINGLE:
                ax.plot(x.ravel(), 100 * shape.ravel(), "k--", linewidth=1, label="predicted")
            ax.set_title(name, fontsize=10)
        row[0].set_ylabel(f"{title}\nrunning − fixed loss (%)")
    for ax in axes[-1]:
        ax.set_xlabel("epoch")
    plotting.legend(axes[0, 0])
    plotting.save(fig, settings.out / "staircase")

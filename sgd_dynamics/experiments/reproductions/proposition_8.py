"""Beneventano, Proposition 8: does it predict where SGD leaves GD?

1,024 images of MNIST, scaled to 14×14, and of CIFAR-10, scaled to 8×8; two hidden layers of 64 tanh
units; ½‖f − onehot‖². For each data set: three rates, b = 16, 32, 64 and 128, and three seeds of
random reshuffling from one start, beside GD at the same rate. Everything is measured on all images.
"""

import math
from collections import Counter
from itertools import pairwise
from statistics import median, median_low
from typing import Any

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.experiments.analysis.parting import FISHER_TRACE, MARGIN, SHARPNESS
from sgd_dynamics.experiments.analysis.seeds import over_seeds, plus_minus
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._grid import (
    MOST,
    WIDE_MARGIN,
    Cell,
    main_cells,
    value_range,
)
from sgd_dynamics.experiments.reproductions._grid_figure import plot_sharpness
from sgd_dynamics.experiments.reproductions._scores import event_step
from sgd_dynamics.run import Run
from sgd_dynamics.stability import transition_width

# Two steps, or two growth factors, match within this factor.
FACTOR = 2

Cells = dict[str, list[Cell]]


def run(settings: Settings) -> list[Claim]:
    cells = main_cells(settings)
    _plot_curves(cells, settings)
    _plot_answers(cells, settings)
    every_cell = [cell for group in cells.values() for cell in group]
    return [
        _tracks(every_cell),
        _order(cells),
        *_alpha(cells),
        _transition(every_cell),
        _conclusion([one for cell in every_cell for one in cell.runs]),
    ]


def _tracks(cells: list[Cell]) -> Claim:
    texts, verdicts = [], []
    for margin in (MARGIN, WIDE_MARGIN):
        pairs = [(cell.onsets("proposition_8"), cell.parting(margin).step) for cell in cells]
        ratios = [median_low(onsets) / step for onsets, step in pairs if onsets and step]
        matches = sum(1 / FACTOR <= ratio <= FACTOR for ratio in ratios)
        missed = sum(not onsets and step is not None for onsets, step in pairs)
        false_alarms = sum(bool(onsets) and step is None for onsets, step in pairs)
        texts.append(
            f"With a margin of {margin:.0%}, of {len(cells)} settings: {missed} part without the "
            f"inequality, {false_alarms} meet it without parting, and {len(ratios)} do both. Its "
            f"step over the observed one is {value_range(ratios)}, and within a factor {FACTOR} in "
            f"{matches}."
        )
        if ratios or missed:
            verdicts.append(matches >= MOST * (len(ratios) + missed + false_alarms))
    published = "SGD leaves GD's path where λ₂ > 1/η and λ₁ ≥ 1/η + α."
    return Claim(published, " ".join(texts), any(verdicts) if verdicts else None)


def _order(cells: Cells) -> Claim:
    """Pairs of settings at one rate, with b halved. An event that never comes counts as late."""
    changes: dict[str, Counter[str]] = {"inequality": Counter(), "observed": Counter()}
    for group in cells.values():
        for small, large in pairwise(group):
            if small.lr == large.lr:
                onsets = [
                    median_low(cell.onsets("proposition_8") or [math.inf])
                    for cell in (small, large)
                ]
                partings = [cell.parting(WIDE_MARGIN).step or math.inf for cell in (small, large)]
                changes["inequality"][_change(*onsets)] += 1
                changes["observed"][_change(*partings)] += 1
    inequality, observed = (
        ", ".join(f"{counts[word]} {word}" for word in ("earlier", "later", "unchanged"))
        for counts in changes.values()
    )
    earlier, later = changes["inequality"]["earlier"], changes["inequality"]["later"]
    return Claim(
        "The inequality is met earlier at a larger η/b, as the observed break-even point is.",
        f"Halving b at one rate, the inequality: {inequality}. The observed point, with a margin "
        f"of {WIDE_MARGIN:.0%}: {observed}.",
        earlier >= MOST * (earlier + later) if earlier + later else None,
    )


def _change(new: float, old: float) -> str:
    return "unchanged" if new == old else "earlier" if new < old else "later"


def _typical_alpha(one: Run) -> float:
    return median(one.series("prop8/alpha")[1])


def _alpha(cells: Cells) -> list[Claim]:
    exponents = {}
    for name, group in cells.items():
        x = np.log([cell.lr / cell.batch_size for cell in group])
        alphas = [list(map(_typical_alpha, cell.runs)) for cell in group]
        exponents[name] = np.polyfit(x, np.log(alphas), 1)[0]
    text = "; ".join(f"{name} {plus_minus(values)}" for name, values in exponents.items())
    every_fit = np.concatenate(list(exponents.values()))
    products = [
        _typical_alpha(one) * _c(cell) for g in cells.values() for cell in g for one in cell.runs
    ]
    return [
        Claim(
            "α falls as η/b grows.",
            f"Exponent in η/b of a run's median α: {text}.",
            all(every_fit < 0),
        ),
        Claim(
            "It falls like the inverse of η/b, an exponent of −1.",
            f"The logarithm in α = |ln(c²λ₁λ₂‖g‖/u)|/c is not constant: "
            f"it is {value_range(products)}.",
            all(abs(every_fit + 1) <= 0.25),
        ),
    ]


def _c(cell: Cell) -> float:
    return cell.lr * cell.runs[0].setting.steps_per_epoch


def _gap_growth(cell: Cell, one: Run) -> float | None:
    """By what factor the gap to GD grew while λ₁ rose by |ln η|/c to where the inequality began.

    Of the gaps in sharpness and in Fisher trace it takes the one that grew more, and it starts from
    the last measurement below that range. Both choices favour a sudden transition.
    """
    onset = one.summary().events["proposition_8"]
    if not onset:
        return None
    sharpness = dict(zip(*one.series(SHARPNESS), strict=True))
    foot = sharpness[onset] - transition_width(cell.lr, one.setting.steps_per_epoch)
    below = [step for step, value in sharpness.items() if 0 < step < onset and value <= foot]
    if not below:
        return None
    steps, factors = (below[-1], onset), []
    for key in (SHARPNESS, FISHER_TRACE):
        ours, theirs = (np.interp(steps, *twin.series(key)) for twin in (one, cell.descent))
        before, after = np.abs(ours - theirs)
        factors.append(float(after / before))
    return max(factors)


def _growths(cell: Cell) -> list[float]:
    return [growth for one in cell.runs if (growth := _gap_growth(cell, one)) is not None]


def _transition(cells: list[Cell]) -> Claim:
    pairs = [(growth, 1 / cell.lr) for cell in cells for growth in _growths(cell)]
    sudden = sum(FACTOR * growth >= predicted for growth, predicted in pairs)
    return Claim(
        "It is a phase transition: the push off GD's path grows by 1/η as λ₁ rises by |ln η|/c.",
        f"Over that rise, up to where the inequality begins, the gap to GD grows by "
        f"{value_range([growth for growth, _ in pairs])}, where 1/η is "
        f"{value_range([predicted for _, predicted in pairs])}. It reaches half of 1/η in "
        f"{sudden} of {len(pairs)} runs.",
        sudden >= MOST * len(pairs) if pairs else None,
    )


def _conclusion(runs: list[Run]) -> Claim:
    held = [record for one in runs for record in one.records if record.get("prop8/holds")]
    published = "Where the inequality holds, the regularizer's step outgrows k steps of GD."
    if not held:
        return Claim(published, "The inequality held at no measurement.", None)
    paper, exact, locality = (
        [record[f"prop8/{key}"] for record in held if f"prop8/{key}" in record]
        for key in ("log_ratio_paper", "log_ratio_exact", "locality")
    )
    return Claim(
        published,
        f"Of {len(held):,} such measurements, it does in {sum(x > 0 for x in paper):,} with the "
        f"paper's kernel, where log₁₀ of the ratio is {value_range(paper)}, and in "
        f"{sum(x > 0 for x in exact):,} with the exact one, where it is {value_range(exact)}. The "
        f"hypothesis is c‖g‖ ≪ 1; it is {value_range(locality)}.",
        all(x > 0 for x in exact) if exact else None,
    )


def _plot_curves(cells: Cells, settings: Settings) -> None:
    markers = {"observed break-even": "*", "the inequality holds": "o"}
    keys = {label: {"marker": marker, "ls": ""} for label, marker in markers.items()}
    plot_sharpness(cells, _mark_steps, keys, settings.out / "proposition_8_curves")


def _mark_steps(ax: Any, cell: Cell, colour: str) -> None:
    steps, mean, _ = over_seeds(cell.runs, SHARPNESS)
    onset = event_step("proposition_8", cell)
    for step, marker, size in (cell.parting().step, "*", 12), (onset, "o", 7):
        at = steps == step
        ax.plot(steps[at], cell.lr * mean[at], marker, color=colour, ms=size, mec="white", zorder=3)


def _plot_answers(cells: Cells, settings: Settings) -> None:
    fig, (timing, alpha, growth) = plotting.figure(1, 3, panel=(3.7, 3.3))
    for (name, group), colour in zip(cells.items(), plotting.PALETTE, strict=False):
        dots = {"marker": "o", "ls": "", "color": colour, "ms": 4, "alpha": 0.6}
        for cell in group:
            onsets, parted = cell.onsets("proposition_8"), cell.parting().step
            if parted and onsets:
                timing.plot([parted] * len(onsets), onsets, **dots)
            elif parted:
                timing.plot(parted, 0.97, "x", color=colour, transform=timing.get_xaxis_transform())
            alphas, growths = list(map(_typical_alpha, cell.runs)), _growths(cell)
            alpha.plot([cell.lr / cell.batch_size] * len(alphas), alphas, **dots)
            growth.plot([1 / cell.lr] * len(growths), growths, **dots)
        alpha.plot([], [], **dots, label=name)
    for ax, ends in (timing, (10, 6000)), (growth, (0.7, 30)):
        ax.plot(ends, ends, ":", color=plotting.GREY, label="predicted")
        plotting.legend(ax, loc="lower right" if ax is timing else "upper left")
    log = {"xscale": "log", "yscale": "log"}
    timing.set(xlabel="observed break-even step", ylabel="inequality's step (×: never)", **log)
    alpha.set(xlabel="η/b", ylabel="median α", **log)
    growth.set(xlabel="1/η", ylabel="growth of the gap over |ln η|/c", **log)
    plotting.legend(alpha)
    plotting.save(fig, settings.out / "proposition_8")

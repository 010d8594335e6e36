"""The predicted drift against the measured one, as cλ₁ grows.

A 784-32-10 tanh network is trained for five epochs (η = 0.1, b = 50, cross-entropy) on 2,000 MNIST
images. From those weights, one reshuffled epoch is predicted and measured at rates that give each
cλ₁. The measurement is taken against GD, and against sampling with replacement.
"""

import math

from sgd_dynamics import plotting
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.models import LOSSES
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._exponents import tick_at
from sgd_dynamics.experiments.reproductions._runs import base_config
from sgd_dynamics.objective import Objective
from sgd_dynamics.theory import Agreement, VectorEstimate, agreement, measure_drift, predict_drift
from sgd_dynamics.theory.drift.hypotheses import SMALL

BATCH_SIZE, EPOCHS = 50, 5
SMITH, OURS, REPLACED = (
    "Smith et al. vs. shuffled − GD",
    "D vs. shuffled − GD",
    "D vs. shuffled − with replacement",
)
Table = dict[float, dict[str, Agreement]]


def run(settings: Settings) -> list[Claim]:
    objective = _trained(settings)
    largest = float(Hessian(objective).top(1).values[0])
    steps = objective.n // BATCH_SIZE
    table = {
        size: _compare(objective, size / (steps * largest), settings)
        for size in ((0.2, 2) if settings.quick else (0.2, 0.6, 2, 6, 20))
    }
    _draw(table, settings)
    return _claims(table, locality=float(objective.gradient().norm()) / largest)


def _claims(table: Table, locality: float) -> list[Claim]:
    """`table` is by cλ₁, and c‖g‖ is `locality` times that."""
    short, long = min(table), max(table)
    first, last = table[short], table[long]
    lead = last[OURS].cosine.value - last[SMITH].cosine.value
    # The theorem is judged at the longest epoch that still meets its hypothesis.
    local = max((size for size in table if locality * size <= SMALL), default=short)
    return [
        Claim(
            "While cλ₁ is small, a shuffled epoch ends on average at GD's point plus D",
            f"cλ₁ = {short}: {first[OURS]}",
            _holds(first[OURS]),
        ),
        Claim(
            "That needs no small cλ₁, only a small c‖g‖",
            "; ".join(f"cλ₁ = {size}: {row[OURS]}" for size, row in table.items() if size > short)
            + f" (c‖g‖ = {locality:.2g} · cλ₁, so judged at {local})",
            _holds(table[local][OURS]) if local > 1 else None,
        ),
        Claim(
            "The same D separates it from sampling with replacement",
            "; ".join(f"cλ₁ = {size}: {row[REPLACED]}" for size, row in table.items()),
            _holds(table[local][REPLACED]),
        ),
        Claim(
            "At large cλ₁ the kernel gives the direction better than Smith et al.'s regularizer",
            "; ".join(f"Smith et al., cλ₁ = {size}: {row[SMITH]}" for size, row in table.items()),
            None if math.isnan(lead) else lead > 0,
        ),
    ]


def _holds(found: Agreement) -> bool | None:
    """Cosine at least 0.98 and length within 10%; None unless two standard errors settle it."""
    margins = [
        (found.cosine.value - 0.98, found.cosine.stderr),
        (0.1 - abs(found.length_ratio.value - 1), found.length_ratio.stderr),
    ]
    if any(margin < -2 * stderr for margin, stderr in margins):
        return False
    return True if all(margin > 2 * stderr for margin, stderr in margins) else None


def _trained(settings: Settings) -> Objective:
    name, size, width = ("digits", 200, 2) if settings.quick else ("mnist", 2000, 32)
    config = base_config(
        settings, name, train_size=size, model="shallow", width=width, lr=0.1, batch_size=BATCH_SIZE
    )
    data = load_data(config, device=settings.device)
    loop = build_loop(config, data)
    loop.advance(EPOCHS * loop.steps_per_epoch)
    return Objective(loop.model, LOSSES[config.loss], data.train)


def _compare(objective: Objective, lr: float, settings: Settings) -> dict[str, Agreement]:
    predicted = predict_drift(objective, lr=lr, batch_size=BATCH_SIZE, tol=0.15, seed=settings.seed)
    shuffled, replaced = (
        measure_drift(
            objective,
            lr=lr,
            batch_size=BATCH_SIZE,
            sampler=sampler,
            replicas=64 if settings.quick else 640,
            seed=settings.seed + offset,
        )
        for offset, sampler in enumerate(("random-reshuffle", "with-replacement"))
    )
    return {
        SMITH: agreement(predicted.smith, shuffled),
        OURS: agreement(predicted, shuffled),
        REPLACED: agreement(predicted, VectorEstimate(shuffled.groups - replaced.groups)),
    }


def _draw(table: Table, settings: Settings) -> None:
    fig, axes = plotting.figure(1, 2)
    colours = {SMITH: plotting.ORANGE, OURS: plotting.BLUE, REPLACED: plotting.GREEN}
    for ax, field in zip(axes, ("cosine", "length_ratio"), strict=True):
        for label, colour in colours.items():
            points = [getattr(row[label], field) for row in table.values()]
            values, errors = [p.value for p in points], [p.stderr for p in points]
            ax.errorbar(list(table), values, errors, fmt="o-", color=colour, label=label)
        ax.axhline(1, color=plotting.GREY, linewidth=0.8)
        ax.set(xscale="log", xlabel="cλ₁")
        tick_at(ax, list(table))
    axes[0].set_ylabel("cosine")
    axes[1].set_ylabel("length, predicted over measured")
    plotting.legend(axes[0])
    plotting.save(fig, settings.out / "drift_on_mnist")

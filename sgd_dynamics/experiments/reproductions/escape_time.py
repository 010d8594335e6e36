"""Beneventano's Propositions 5 and 6: escape time against |λ|.

Sixteen losses ½λx² + ¼y² ± y(1 + ux) have a saddle at the origin. Their noise there is along y
alone, and the drift of shuffling along x. With u = 0.2, η = 0.05 and b = 2, replicas start at the
saddle and have escaped once |x| reaches ½.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sgd_dynamics import plotting
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._exponents import exponent, show_all
from sgd_dynamics.objective import Objective
from sgd_dynamics.theory import EscapePrediction, EscapeTimes, measure_escape, predict_escape
from sgd_dynamics.theory.saddles.measurement import METHODS, NOISY_GD

N, BATCH_SIZE, LR, U, DISTANCE = 16, 2, 0.05, 0.2, 0.5
RESHUFFLE, REPLACEMENT = "random-reshuffle", "with-replacement"
# How far a count may be from the measured median and still agree with it.
TOLERANCE = 0.2


class Saddle(nn.Module):
    """Maps each example's sign to its loss."""

    def __init__(self, eigenvalue: float) -> None:
        super().__init__()
        self.eigenvalue = eigenvalue
        self.theta = nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def forward(self, signs: Tensor) -> Tensor:
        x, y = self.theta.unbind()
        return self.eigenvalue / 2 * x * x + y * y / 4 + signs * y * (1 + U * x)


def run(settings: Settings) -> list[Claim]:
    sizes = [1.0, 2.0] if settings.quick else [0.01, 0.03, 0.1, 0.3, 1.0]
    methods = (RESHUFFLE, REPLACEMENT, NOISY_GD) if settings.quick else METHODS
    results = [_escape(-size, methods, settings) for size in sizes]
    predicted, measured = [p for p, _ in results], [m for _, m in results]
    _draw(sizes, predicted, measured, settings)
    claims = _strict_claims(sizes, predicted, measured)
    return (
        claims if settings.quick else [*claims, _flat_claim(*_escape(0.0, [RESHUFFLE], settings))]
    )


def _escape(
    eigenvalue: float, methods: Sequence[str], settings: Settings
) -> tuple[EscapePrediction, dict[str, EscapeTimes]]:
    signs = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat(N // 2)
    objective = Objective(Saddle(eigenvalue), lambda losses, _: losses.mean(), (signs, signs))
    along = torch.tensor([1.0, 0.0])
    predicted = predict_escape(
        objective, lr=LR, batch_size=BATCH_SIZE, direction=along, distance=DISTANCE
    )
    measured = measure_escape(
        objective,
        lr=LR,
        batch_size=BATCH_SIZE,
        direction=along,
        distance=DISTANCE,
        replicas=20 if settings.quick else 200,
        max_epochs=round(3 * predicted.epochs.value),
        seed=settings.seed,
        methods=methods,
    )
    return predicted, measured


def _close(counts: list[float], medians: list[float]) -> bool:
    return all(abs(a / b - 1) <= TOLERANCE for a, b in zip(counts, medians, strict=True))


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.0f}" for value in values)


def _strict_claims(
    sizes: list[float], predicted: list[EscapePrediction], measured: list[dict[str, EscapeTimes]]
) -> list[Claim]:
    medians = {name: [times[name].median.value for times in measured] for name in measured[0]}
    exact = [prediction.epochs.value for prediction in predicted]
    printed = [prediction.printed_strict_epochs for prediction in predicted]
    powers = {
        name: exponent(
            sizes,
            torch.column_stack([times[name].epochs for times in measured]),
            lambda epochs: epochs.median(0).values,
        )
        for name in (RESHUFFLE, REPLACEMENT, NOISY_GD)
    }

    def faster_than(other: str) -> bool:
        return all(a < b for a, b in zip(medians[RESHUFFLE], medians[other], strict=True))

    return [
        Claim(
            "The drift carries reshuffling out of a strict saddle (counted by the exact kernel)",
            f"for |λ| = {', '.join(map(str, sizes))}: {_listed(exact)} epochs predicted, "
            f"median {_listed(medians[RESHUFFLE])} measured",
            _close(exact, medians[RESHUFFLE]),
        ),
        Claim(
            "It takes about 2(ln η + ln u + 2 ln c − ln b)/(cλ) epochs",
            f"that gives {_listed(printed)}",
            _close(printed, medians[RESHUFFLE]),
        ),
        Claim(
            "Reshuffling escapes faster than sampling with replacement",
            f"with replacement: {_listed(medians[REPLACEMENT])}",
            faster_than(REPLACEMENT),
        ),
        Claim(
            "and than GD with Gaussian noise",
            f"with isotropic noise of a batch's variance: {_listed(medians[NOISY_GD])}",
            faster_than(NOISY_GD),
        ),
        Claim(
            "The time is O(1/|λ|), where the bounds for those two are |λ|^−3.5 and |λ|^−2",
            f"fitted powers of |λ|: {show_all(powers)}",
            powers[RESHUFFLE].value >= -1,
        ),
    ]


def _flat_claim(predicted: EscapePrediction, measured: dict[str, EscapeTimes]) -> Claim:
    median = measured[RESHUFFLE].median.value
    return Claim(
        "Along a flat direction a unit of distance takes 2b/(ηc²u) epochs",
        f"{predicted.printed_flat_epochs:.0f} as printed, {predicted.small_c_epochs:.0f} with c "
        f"for c², {predicted.epochs.value:.0f} by the exact kernel, {median:.0f} measured",
        _close([predicted.printed_flat_epochs], [median]),
    )


def _draw(
    sizes: list[float],
    predicted: list[EscapePrediction],
    measured: list[dict[str, EscapeTimes]],
    settings: Settings,
) -> None:
    fig, ax = plotting.figure(panel=(5.6, 4.2))
    exact = [prediction.epochs.value for prediction in predicted]
    printed = [prediction.printed_strict_epochs for prediction in predicted]
    ax.loglog(sizes, exact, color=plotting.BLACK, label="exact kernel")
    ax.loglog(sizes, printed, "--", color=plotting.BLACK, label="Proposition 5 as printed")
    for name in measured[0]:
        medians = [times[name].median for times in measured]
        ax.errorbar(
            sizes,
            [median.value for median in medians],
            [median.stderr for median in medians],
            fmt="o:",
            markersize=4,
            color=plotting.SCHEME_COLOURS.get(name, plotting.GREY),
            label=name,
        )
    ax.set(xlabel="|λ|", ylabel="median epochs to escape")
    plotting.legend(ax)
    plotting.save(fig, settings.out / "escape_time")

"""Beneventano's Figures 1 and 2: where noise leads f = θ₁θ₂x.

Three examples with x = 1 and y = 0, 1, 2, mean squared error, batch size 1, from θ = (1, 6). All
of θ₁θ₂ = 1 is a minimum, and (1, 1) has the least norm. The paper gives no rates and no level for
the Gaussian noise: ours has the variance of an example's gradient at (1, 1).
"""

import torch
from torch import Tensor, nn

from sgd_dynamics import plotting
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.objective import Objective
from sgd_dynamics.samplers import SAMPLERS
from sgd_dynamics.theory.replicas import Stepper
from sgd_dynamics.theory.saddles.measurement import NOISY_GD, batch_noise
from sgd_dynamics.theory.sgd_epoch import Epoch

GD, WITH, WITHOUT = "full-batch", "with-replacement", "random-reshuffle"
TITLES = {
    GD: "GD",
    NOISY_GD: "GD with Gaussian noise",
    WITH: "SGD with replacement",
    WITHOUT: "SGD without replacement",
}
SMALL, LARGE = 0.01, 0.02
# The imbalance θ₂² − θ₁² decays over 1/(8η²) epochs; a run lasts this many of those.
DECAYS = 8
ARRIVED = 1.0
Paths = dict[tuple[str, float], Tensor]


def run(settings: Settings) -> list[Claim]:
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)).double()
    data = torch.ones(3, 1, dtype=torch.float64), torch.arange(3.0, dtype=torch.float64)[:, None]
    objective = Objective(model, nn.MSELoss(), data).at(torch.tensor([1.0, 6.0]))
    stepper, generator = Stepper(objective), torch.Generator().manual_seed(settings.seed)
    paths = {}
    for lr in (SMALL, LARGE):
        epochs = 20 if settings.quick else round(DECAYS / (8 * lr**2))
        for method in TITLES:
            paths[method, lr] = _paths(stepper, method, lr, epochs, generator)
    _draw(paths, settings)
    claims = _claims(paths)
    return [Claim(c.published, c.measured, None) for c in claims] if settings.quick else claims


def _paths(
    stepper: Stepper, method: str, lr: float, epochs: int, generator: torch.Generator
) -> Tensor:
    """The weights at the start and after each epoch of three steps: (epochs + 1, replicas, 2)."""
    objective, replicas = stepper.objective, 64
    epoch, thetas = Epoch(3, 1, lr), objective.theta.repeat(replicas, 1)
    path = [thetas.clone()]
    if method in SAMPLERS:
        for orders in SAMPLERS[method].ensemble(3, epochs, replicas, generator):
            stepper.sgd_epoch(thetas, orders, epoch)
            path.append(thetas.clone())
        return torch.stack(path)
    noise = batch_noise(objective.at(torch.ones(2)), 1) if method == NOISY_GD else 0.0
    for _ in range(epochs):
        for _ in range(epoch.steps):
            stepper.noisy_gd_step(thetas, lr, noise, generator)
        path.append(thetas.clone())
    return torch.stack(path)


def _imbalance(path: Tensor) -> Tensor:
    """The median of |θ₂² − θ₁²| at each epoch: 35 at the start, 0 at the least norm."""
    return path.square().diff().abs()[..., 0].median(1).values


def _claims(paths: Paths) -> list[Claim]:
    ends = {key: float(_imbalance(path)[-1]) for key, path in paths.items()}
    arrivals = {key: int((_imbalance(path) > ARRIVED).sum()) for key, path in paths.items()}
    swings = {
        key: float((path[-len(path) // 10 :].prod(2) - 1).square().mean().sqrt())
        for key, path in paths.items()
    }
    rates = (SMALL, LARGE)

    def listed(values: dict[tuple[str, float], float] | dict[tuple[str, float], int]) -> str:
        return "; ".join(
            f"η = {lr}: {values[WITHOUT, lr]:.4g} without, {values[WITH, lr]:.4g} with"
            for lr in rates
        )

    return [
        Claim(
            "GD stops at the first minimum it meets, nearer the least norm at a larger rate",
            f"|θ₂² − θ₁²| goes from 35 to {ends[GD, SMALL]:.1f} at η = {SMALL} and "
            f"{ends[GD, LARGE]:.1f} at η = {LARGE}",
            ARRIVED < ends[GD, LARGE] < ends[GD, SMALL],
        ),
        Claim(
            "Both kinds of SGD travel to the least norm; GD with Gaussian noise does not",
            f"median |θ₂² − θ₁²| at the end, {listed(ends)}; Gaussian noise "
            f"{ends[NOISY_GD, SMALL]:.3g} and {ends[NOISY_GD, LARGE]:.3g}",
            all(max(ends[WITH, r], ends[WITHOUT, r]) < ARRIVED < ends[NOISY_GD, r] for r in rates),
        ),
        Claim(
            "SGD gets there faster without replacement",
            f"epochs until the median |θ₂² − θ₁²| is under {ARRIVED:g}, {listed(arrivals)}",
            all(arrivals[WITHOUT, lr] < arrivals[WITH, lr] for lr in rates),
        ),
        Claim(
            "and then oscillates less",
            f"RMS of θ₁θ₂ − 1 over the last tenth of the epochs, {listed(swings)}",
            all(swings[WITHOUT, lr] < swings[WITH, lr] for lr in rates),
        ),
    ]


def _draw(paths: Paths, settings: Settings) -> None:
    fig, axes = plotting.figure(1, len(TITLES), panel=(2.8, 4.0), sharey=True)
    first, second = torch.linspace(-0.3, 1.7, 200), torch.linspace(0.3, 8, 200)
    excess = (second[:, None] * first - 1).square()
    for ax, (method, title) in zip(axes, TITLES.items(), strict=True):
        ax.contourf(first, second, excess.log1p(), levels=20, cmap="Greys", vmax=9)
        ax.plot(1 / second, second, color=plotting.BLUE, linewidth=1, label="minima", zorder=3)
        for lr, colour in ((LARGE, plotting.ORANGE), (SMALL, plotting.VERMILION)):
            path = paths[method, lr][:, 0]
            ax.plot(*path.T, color=colour, linewidth=0.7, label=f"η = {lr}", rasterized=True)
            ax.plot(*path[-1], "o", color=colour, markeredgecolor="black", zorder=5)
        ax.plot(1, 6, "o", color="white", markeredgecolor="black", label="start")
        ax.plot(1, 1, "*", color=plotting.PURPLE, markersize=16, label="least norm", zorder=4)
        ax.set(title=title, xlabel="θ₁", xlim=(-0.3, 1.7), ylim=(0.3, 8))
        ax.grid(False)
    axes[0].set_ylabel("θ₂")
    plotting.legend(axes[0], loc="center right")
    plotting.save(fig, settings.out / "product_model")

"""Cohen et al.: under gradient descent, sharpness rises to 2/η.

The first 5,000 CIFAR-10 images, each pixel standardized over the whole training set; a
3072-200-200-10 tanh network; ½‖f − onehot‖²; full batch, η = 0.01, 5,000 steps. The published
values are read from their figure, which shows one initialization.
"""

from dataclasses import replace

from sgd_dynamics import plotting
from sgd_dynamics.experiments.comparison.trainer import Trainer
from sgd_dynamics.experiments.comparison.twins import GD
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.reproductions import Claim, Settings
from sgd_dynamics.experiments.reproductions._runs import base_config, sharpness, twin_problem
from sgd_dynamics.run import Run

# How far a value may lie from one that was read off a figure.
TOLERANCE = 0.05
EXAMPLES = 5000


def run(settings: Settings) -> list[Claim]:
    if settings.quick:
        config = base_config(settings, "digits", train_size=128, width=16, loss="mse", lr=0.6)
        steps = list(range(20, 201, 20))
    else:
        images = {"subset": "first", "normalize": "pixel"}
        config = base_config(settings, "cifar10", **images, loss="mse", lr=0.01)
        steps = [50, 100, 150, *range(250, 4000, 250), *range(4000, 5001, 50)]
    data = load_data(config, settings.device)
    inputs, labels = (tensor[:EXAMPLES].clone() for tensor in data.train)
    data = replace(data, train=(inputs, labels))
    problem = twin_problem(config, data, batch_size=len(labels))
    descent = Trainer(problem, steps, folder=settings.out / "runs").run(GD, 0, [sharpness])
    threshold = 2 / config.rate
    _plot(descent, threshold, settings)
    return _claims(descent, threshold)


def _claims(descent: Run, threshold: float) -> list[Claim]:
    steps, values = descent.series("stability/sharpness")
    start = Claim(
        "Sharpness starts near 78 and dips to 70.",
        f"It starts at {values[0]:.1f}; its lowest value is {min(values):.1f}.",
        _near(values[0], 78) and _near(min(values), 70),
    )
    published = "It reaches 2/η = 200 near step 4,350."
    first = next((i for i, value in enumerate(values) if value >= threshold), 0)
    if not first:
        return [start, Claim(published, f"It never rose through {threshold:.4g}.", False)]
    before, crossing, after = steps[first - 1], steps[first], values[first:]
    return [
        start,
        Claim(
            published,
            f"It passes {threshold:.4g} between steps {before:,} and {crossing:,}.",
            _near((before + crossing) / 2, 4350),
        ),
        Claim(
            "It then stays within 200 to 213.",
            f"It stays within {min(after):.1f} to {max(after):.1f} over the {len(after)} "
            f"measurements up to step {steps[-1]:,}.",
            _near(min(after), 200) and _near(max(after), 213),
        ),
    ]


def _near(measured: float, published: float) -> bool:
    return abs(measured / published - 1) <= TOLERANCE


def _plot(descent: Run, threshold: float, settings: Settings) -> None:
    fig, (left, right) = plotting.figure(1, 2)
    left.plot(*descent.series("stability/sharpness"), ".-", color=plotting.BLACK, label="sharpness")
    left.axhline(threshold, color=plotting.VERMILION, linestyle="--", label="2/η")
    left.set(xlabel="step", ylabel="top Hessian eigenvalue λ₁")
    plotting.legend(left)
    right.plot(*descent.series("probe/loss"), ".-", color=plotting.BLACK)
    right.set(xlabel="step", ylabel="training loss")
    plotting.save(fig, settings.out / "edge_of_stability")

"""The measured escape from a saddle: replicas of each scheme and of noisy GD, until they leave."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgd_dynamics.arguments import positive, whole_number
from sgd_dynamics.curvature import GradientCovariance
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.progress import Advance, progress_bar
from sgd_dynamics.samplers import scheme_of
from sgd_dynamics.theory.replicas import FULL_BATCH_CHUNK, Stepper, blocks
from sgd_dynamics.theory.saddles.prediction import escape_direction
from sgd_dynamics.theory.schemes import Scheme
from sgd_dynamics.theory.sgd_epoch import Epoch

NOISY_GD = "noisy-gd"
METHODS = (
    "random-reshuffle",
    "single-shuffle",
    "flip-flop-random-reshuffle",
    "flip-flop-single-shuffle",
    "with-replacement",
    NOISY_GD,
)


@dataclass(frozen=True, eq=False)
class EscapeTimes:
    """`epochs` (replicas,): the first epoch at whose end each replica was out; inf if none was."""

    epochs: Tensor = field(repr=False)

    @property
    def escaped(self) -> float:
        """The share of the replicas that got out."""
        return float(self.epochs.isfinite().double().mean())

    @property
    def median(self) -> Estimate:
        """The median, inf unless half got out. Its error is from the order statistics about it."""
        reach = 0.5 / math.sqrt(len(self.epochs))
        levels = self.epochs.new_tensor([0.5 - reach, 0.5, 0.5 + reach])
        low, middle, high = self.epochs.quantile(levels, interpolation="nearest").tolist()
        return Estimate(middle, (high - low) / 2 if high < math.inf else math.inf)

    def __str__(self) -> str:
        median = self.median
        return f"median {median.value:g} ± {median.stderr:g} epochs, {self.escaped:.0%} escaped"


def measure_escape(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    direction: Tensor | None = None,
    distance: float = 1.0,
    methods: Iterable[Scheme | str] = METHODS,
    replicas: int = 100,
    max_epochs: int = 1000,
    noise: float | None = None,
    drop_last: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, EscapeTimes]:
    """For each method, when replicas are first `distance` from the start, either way along v.

    v is `direction`, by default H's bottom eigenvector. A method is a sampler class or name, or
    "noisy-gd": k full-batch steps an epoch, with Gaussian noise of deviation `noise` on each
    coordinate of the gradient. Its default, √(tr C/(b·d)), has the total variance of a batch.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last)
    positive("distance", distance)
    whole_number("replicas", replicas, minimum=2)
    whole_number("max_epochs", max_epochs, minimum=1)
    if noise is not None and not 0 <= noise < math.inf:
        raise ValueError(f"noise must be a standard deviation of 0 or more, not {noise!r}")
    if isinstance(methods, str | type):
        methods = [methods]
    schemes = [None if method == NOISY_GD else scheme_of(method) for method in methods]
    generator, times = torch.Generator().manual_seed(seed), {}
    work = replicas * max_epochs * len(schemes)
    with untouched(objective.device), progress_bar("Escape", work, progress) as advance:
        objective = epoch.as_trained(objective).double()
        v, stepper = escape_direction(objective, direction), Stepper(objective)
        race = _Race(stepper, epoch, v, distance, max_epochs, generator, advance)
        for scheme in schemes:
            if scheme is None:
                deviation = batch_noise(objective, batch_size) if noise is None else noise
                sizes = blocks(objective, min(epoch.n, FULL_BATCH_CHUNK), replicas)
                runs = [race.noisy_gd(size, deviation) for size in sizes]
            else:
                runs = [race.sgd(size, scheme) for size in blocks(objective, batch_size, replicas)]
            times[NOISY_GD if scheme is None else scheme.name] = EscapeTimes(torch.cat(runs))
    return times


@dataclass(frozen=True)
class _Race:
    """Gives the escape epochs of a block of `size` replicas."""

    stepper: Stepper
    epoch: Epoch
    direction: Tensor
    distance: float
    max_epochs: int
    generator: torch.Generator
    advance: Advance

    def sgd(self, size: int, scheme: Scheme) -> Tensor:
        orders = scheme.ensemble(self.epoch.n, self.max_epochs, size, self.generator)

        def train(thetas: Tensor, members: Tensor) -> None:
            self.stepper.sgd_epoch(thetas, next(orders)[members], self.epoch)

        return self._run(size, train)

    def noisy_gd(self, size: int, noise: float) -> Tensor:
        def train(thetas: Tensor, members: Tensor) -> None:
            for _ in range(self.epoch.steps):
                self.stepper.noisy_gd_step(thetas, self.epoch.lr, noise, self.generator)

        return self._run(size, train)

    def _run(self, size: int, train: Callable[[Tensor, Tensor], None]) -> Tensor:
        """`train` takes the weights (m, d) of the replicas with these m numbers for an epoch."""
        start = self.stepper.objective.theta
        thetas, members = start.repeat(size, 1), torch.arange(size)
        epochs = torch.full((size,), math.inf, dtype=torch.float64)
        for count in range(1, self.max_epochs + 1):
            train(thetas, members)
            self.advance(advance=size)
            travelled = ((thetas - start) @ self.direction).abs().cpu()
            waiting = epochs[members].isinf()
            if not travelled[waiting].isfinite().all():
                raise ValueError(f"A replica diverged in epoch {count}. Lower lr or distance.")
            epochs[members[waiting & (travelled >= self.distance)]] = count
            waiting = epochs[members].isinf()
            if not waiting.any():
                break
            # The block shrinks seldom, since the stepper is fastest on a shape that it knows.
            if waiting.sum() <= len(members) // 4:
                thetas, members = thetas[waiting], members[waiting]
        self.advance(advance=size * (self.max_epochs - count))
        return epochs


def batch_noise(objective: Objective, batch_size: int) -> float:
    """√(tr C/(b·d)): the deviation of isotropic noise with a batch gradient's total variance."""
    trace = GradientCovariance(objective).trace().value
    return math.sqrt(max(trace, 0) / (batch_size * objective.dim))

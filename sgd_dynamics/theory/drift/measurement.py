"""The drift as it happens: real epochs of SGD, forked many times from the present weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.progress import Advance, progress_bar
from sgd_dynamics.samplers import Incremental, RandomReshuffle, scheme_of
from sgd_dynamics.theory.replicas import Stepper, blocks
from sgd_dynamics.theory.schemes import Scheme, has_known_noise
from sgd_dynamics.theory.sgd_epoch import Epoch
from sgd_dynamics.theory.vector_estimate import Tally, VectorEstimate, controlled, group_count


@dataclass(frozen=True, eq=False)
class DriftMeasurement(VectorEstimate):
    """The mean end point less the baseline's: `value` (d,) in float64, and `stderr`.

    `spread` is the root mean squared distance of the sampler's replicas from their mean, and
    `baseline_spread` that of the baseline's (0 for GD). `paired` says if orders met their reverses.
    """

    spread: float
    baseline_spread: float
    replicas: int
    paired: bool

    def __str__(self) -> str:
        return (
            f"Measured drift: length {self.length().value:.3g}, standard error "
            f"{float(self.stderr):.2g}, spread {self.spread:.3g} over {self.replicas} replicas"
        )


def measure_drift(
    objective: Objective,
    *,
    lr: float,
    batch_size: int,
    sampler: Scheme | str = RandomReshuffle,
    epochs: int = 1,
    replicas: int = 1000,
    against: Scheme | str = "gd",
    drop_last: bool = False,
    pair: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> DriftMeasurement:
    """Run `epochs` epochs of plain SGD `replicas` times from the objective's weights, in float64.

    `sampler` is a sampler class or its name. The baseline `against` is "gd", as many full-batch
    steps, or another sampler such as "with-replacement". With `pair`, half of the replicas run the
    other half's epochs backwards, for the schemes under which that is as likely; an odd number is
    rounded up. Memory does not grow with `replicas`, and the model is not touched.
    """
    epoch = Epoch(objective.n, batch_size, lr, drop_last)
    whole_number("epochs", epochs, minimum=1)
    schemes = [scheme_of(sampler)] if against == "gd" else [scheme_of(sampler), scheme_of(against)]
    whole_number("replicas", replicas, minimum=1 if all(map(_is_fixed, schemes)) else 2)
    generator = torch.Generator().manual_seed(seed)
    work = epochs * replicas * len(schemes)
    with untouched(objective.device), progress_bar("Replicas", work, progress) as advance:
        objective = epoch.as_trained(objective).double()
        origin = _gd(objective, lr, epochs * epoch.steps) if against == "gd" else objective.theta
        fork = _Fork(objective, Stepper(objective), epoch, epochs, origin, generator, advance)
        ours, *baseline = (fork.run(scheme, replicas, pair) for scheme in schemes)
    if not baseline:
        return ours
    return DriftMeasurement(
        ours.groups - baseline[0].groups,
        ours.spread,
        baseline[0].spread,
        max(ours.replicas, baseline[0].replicas),
        ours.paired,
    )


def _is_fixed(scheme: Scheme) -> bool:
    """Whether all replicas are alike, so that one is enough and has no error."""
    return scheme.is_described() and issubclass(scheme, Incremental)


def _gd(objective: Objective, lr: float, steps: int) -> Tensor:
    theta = objective.theta
    for _ in range(steps):
        theta = theta - lr * objective.at(theta).gradient()
    return _finite(theta, "GD")


def _finite(thetas: Tensor, name: str) -> Tensor:
    if not thetas.isfinite().all():
        raise ValueError(f"Training by {name} diverged, so it has no mean end point. Lower lr.")
    return thetas


class _Scatter:
    """The root mean squared distance of points from their mean, in constant memory."""

    def __init__(self) -> None:
        self._count, self._squares, self._mean = 0, 0.0, torch.zeros(())

    def add(self, points: Tensor) -> None:
        """Add points (m, d). No two large sums are subtracted, since the mean may be far away."""
        mean, share = points.mean(0), len(points) / (self._count + len(points))
        shift = mean - self._mean
        self._squares += float((points - mean).square().sum() + self._count * share * shift @ shift)
        self._count, self._mean = self._count + len(points), self._mean + share * shift

    def radius(self) -> float:
        return math.sqrt(self._squares / self._count)


@dataclass(frozen=True)
class _Fork:
    """Runs replicas from the objective's weights, and measures their end points from `origin`."""

    objective: Objective
    stepper: Stepper
    epoch: Epoch
    epochs: int
    origin: Tensor
    generator: torch.Generator
    advance: Advance

    def run(self, scheme: Scheme, replicas: int, pair: bool) -> DriftMeasurement:
        fixed = _is_fixed(scheme)
        # Nothing is known about the law of an order that a user wrote.
        uniform = has_known_noise(scheme)
        copies = 2 if pair and uniform and not scheme.replacement and replicas >= 4 else 1
        samples = 1 if fixed else math.ceil(replicas / copies)
        groups = max(min(group_count(self.objective.dim), replicas // 2), 2)
        ends, visits, scatter = Tally(groups), Tally(groups), _Scatter()
        for size in blocks(self.objective, self.epoch.batch_size, samples, copies):
            moves, weights = self._block(scheme, size, copies)
            ends.add(moves.unflatten(0, (copies, size)).mean(0))
            visits.add(weights.unflatten(0, (copies, size)).mean(0))
            scatter.add(moves)
        means = ends.means()
        # The replicas' own mean lies nearer to them than the true one, by its standard error.
        spread = math.hypot(scatter.radius(), float(VectorEstimate(means).stderr))
        means = self._without_imbalance(means, visits.means()) if uniform else means
        return DriftMeasurement(means, spread, 0.0, samples * copies, paired=copies == 2)

    def _block(self, scheme: Scheme, size: int, copies: int) -> tuple[Tensor, Tensor]:
        """Each replica's end point from the origin (R, d), and each example's weight (R, n)."""
        thetas = self.objective.theta.repeat(size * copies, 1)
        weights = torch.zeros(len(thetas), self.epoch.n, dtype=torch.float64)
        for orders in scheme.ensemble(self.epoch.n, self.epochs, size, self.generator):
            both = torch.cat([orders, orders.flip(1)]) if copies == 2 else orders
            self.stepper.sgd_epoch(thetas, both, self.epoch)
            for indices in self.epoch.batches(both):
                share = weights.new_tensor(1 / indices.shape[1]).expand(indices.shape)
                weights.scatter_add_(1, indices, share)
            self.advance(advance=len(thetas))
        return _finite(thetas, scheme.name) - self.origin, weights

    def _without_imbalance(self, means: Tensor, weights: Tensor) -> Tensor:
        """Remove the noise of examples that weighed more than others.

        With replacement, or with a short or dropped last batch, that noise is of first order in η
        and buries the drift. The gradient under the centred weights follows it and has mean zero.
        """
        excess = weights / weights.mean() - 1
        if excess.abs().max() < 1e-9 or not self.objective.separable:
            return means
        return controlled(means, self.objective.gradient(excess.T.to(means)).T)

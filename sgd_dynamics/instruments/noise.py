"""The size and shape of the gradient noise, and how it lies against the curvature."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.curvature import EmpiricalFisher, Fisher, GradientCovariance, Hessian
from sgd_dynamics.estimation.sample import uniform_design
from sgd_dynamics.linalg import (
    Eigenpairs,
    Estimate,
    Estimates,
    FunctionOperator,
    random_signs,
    stochastic_trace,
)
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.stability import population_gradient_norm
from sgd_dynamics.statistics import Moment, propagate
from sgd_dynamics.theory.fluctuations import noise_as_weights

VECTOR_TOL = 0.01  # radians
SQUARE_PROBES = 16


class Noise:
    """Statistics of the examples' gradients g_z, with mean g and covariance C. They share work.

    Args:
        population: the size of the data set, if the objective holds a random subset of it. The
            bias that this gives ‖g‖² is then removed, and the errors of `scale`, the three tests
            and `conditioning` include the subset's. The callbacks add it for all the others.
        top: (name, k) -> eigenpairs of "hessian" or "covariance", if they are solved elsewhere.
    """

    def __init__(
        self,
        objective: Objective,
        population: int | None = None,
        top: Callable[[str, int], Eigenpairs] | None = None,
    ) -> None:
        self._hessian, self._covariance = Hessian(objective), GradientCovariance(objective)
        self.objective = objective
        population = objective.n if population is None else population
        whole_number("population", population, minimum=objective.n)
        self._design = uniform_design(objective, population)
        self._factor = self._design.factor
        self._top = top or self._solve
        self._solved: dict[tuple[str, int], Eigenpairs] = {}

    # Size

    def scale(self) -> Estimate:
        """tr C/‖g‖²: the batch size at which a gradient's noise is as long as its mean."""
        return self._of(lambda trace, signal: trace / signal, self._trace, self._signal)

    def gradient_is_resolved(self) -> bool:
        """False if ‖g‖² is lost in a subset's noise. What depends on it has an infinite error."""
        return math.isfinite(self._signal.stderr)

    def norm_test(self, batch_size: int) -> Estimate:
        """√(tr C/b)/‖g‖: the radius of a batch gradient's noise, in lengths of g."""
        b = whole_number("batch_size", batch_size, minimum=1)
        return self._of(
            lambda trace, signal: (trace / b / signal).sqrt(), self._trace, self._signal
        )

    def inner_test(self, batch_size: int) -> Estimate:
        """√(gᵀCg/b)/‖g‖²: the part of that radius along g."""
        b = whole_number("batch_size", batch_size, minimum=1)
        return self._of(
            lambda along, signal: (along / b).sqrt() / signal, self._along, self._signal
        )

    def orthogonality_test(self, batch_size: int) -> Estimate:
        """√((tr C − gᵀCg/‖g‖²)/b)/‖g‖: the part of it across g."""
        b = whole_number("batch_size", batch_size, minimum=1)

        def width(trace: Tensor, along: Tensor, signal: Tensor) -> Tensor:
            return ((trace - along / signal).clamp(min=0) / b / signal).sqrt()

        return self._of(width, self._trace, self._along, self._signal)

    def signal_to_noise(self) -> Estimate:
        """The mean of g_j²/C_jj over the coordinates j in which the examples differ."""
        variances, squares = self._variances, self._gradient.square()
        noisy = variances.value > 100 * torch.finfo(squares.dtype).eps * squares
        total, count = _sum_of_ratios(Estimates.exact(squares), variances, noisy), int(noisy.sum())
        if not count:
            return Estimate(math.nan)
        return Estimate(total.value / count - self._factor, total.stderr / count)

    # Shape

    def conditioning(self, k: int = 5) -> Estimate:
        """λ_k/λ₁ of C: 1 if the noise is even over its top k directions, 0 if it has fewer."""
        pairs = self._top("covariance", k)
        effects = self._deviations(pairs.vectors[:, [0, -1]]).square()
        first, last = Moment(float(pairs.values[0]), effects[:, 0]), float(pairs.values[-1])
        return self._of(torch.div, Moment(max(last, 0), effects[:, 1]), first)

    def overlap(self, k: int = 5) -> Estimate:
        """‖UᵀV‖²/k for the top k eigenvectors of H and C: 1 for the same subspace, k/d by chance.

        The error is the most that the vectors' angles can cause.
        """
        cosines = self._top("hessian", k).vectors.T @ self._top("covariance", k).vectors
        value = float(cosines.square().sum()) / len(cosines)
        return Estimate(value, 4 * VECTOR_TOL * math.sqrt(abs(value - value**2)))

    def gradient_share(self, k: int = 5) -> Estimate:
        """The share of ‖g‖² that lies in the span of H's top k eigenvectors."""
        vectors = self._top("hessian", k).vectors
        means, deviations = self._gradient @ vectors, self._deviations(vectors)
        bias = self._factor * deviations.square().mean(0).sum()
        inside = Moment(float(means.square().sum() - bias), 2 * deviations @ means)
        share = self._of(torch.div, inside, self._signal)
        value = min(max(share.value, 0.0), 1.0)
        return Estimate(value, math.hypot(share.stderr, 2 * VECTOR_TOL * (value - value**2) ** 0.5))

    # Against the curvature

    def hessian_weighted_trace(self, tol: float = 0.05) -> Estimate:
        """tr(HC). A step's noise raises the loss by η²·tr(HC)/(2b) on average."""
        with untouched(self.objective.device):
            return stochastic_trace(_noise_curvature(self.objective), tol)

    def tic(self) -> Estimate:
        """Takeuchi's criterion from traces: tr E/tr H, with E the empirical Fisher matrix."""
        traces = self._hessian.trace(), EmpiricalFisher(self.objective).trace()
        hessian, moment = (Moment(trace.value, stderr=trace.stderr) for trace in traces)
        return self._of(torch.div, moment, hessian)

    def tic_diagonal(self) -> Estimate:
        """The same from diagonals: Σ_j E_jj/F_jj, over the Fisher matrix's positive entries.

        That stands in for the Hessian, whose entries near zero would decide the sum.
        """
        moments = Estimates(self._variances.value + self._gradient.square(), self._variances.stderr)
        fisher = Fisher(self.objective).diagonal()
        return _sum_of_ratios(moments, fisher, fisher.value > 0)

    # Shared statistics

    def _of(self, formula: Callable[..., Tensor], *moments: Moment) -> Estimate:
        return propagate(formula, moments, self._design)

    def _solve(self, name: str, k: int) -> Eigenpairs:
        if (name, k) not in self._solved:
            matrix = self._hessian if name == "hessian" else self._covariance
            self._solved[name, k] = matrix.top(k, vector_tol=VECTOR_TOL)
        return self._solved[name, k]

    def _deviations(self, v: Tensor) -> Tensor:
        """(g_z − g)·v for every example."""
        return _centred(self.objective.slopes(v))

    @cached_property
    def _gradient(self) -> Tensor:
        return self.objective.gradient()

    @cached_property
    def _slopes(self) -> Tensor:
        return self._deviations(self._gradient)

    @cached_property
    def _variances(self) -> Estimates:
        return self._covariance.diagonal()

    @cached_property
    def _trace(self) -> Moment:
        """tr C."""
        trace = self._covariance.trace()
        effects = self._covariance.trace_terms() if self._factor else None
        return Moment(trace.value / (1 - self._factor), effects, trace.stderr)

    @cached_property
    def _trace_of_square(self) -> Estimate:
        """tr C², as the mean of sᵀCs over random sums s of the examples' gradients."""
        n, generator = self.objective.n, torch.Generator(self.objective.device).manual_seed(0)
        weights = noise_as_weights(random_signs((n, SQUARE_PROBES), self._gradient, generator))
        sums = map(self.objective.gradient, weights.T)
        samples = torch.stack([self._deviations(total).square().mean() for total in sums])
        return Estimate.mean_of(samples)

    @cached_property
    def _signal(self) -> Moment:
        """‖g‖²."""
        square = float(self._gradient.square().sum())
        if not self._factor:
            return Moment(square)
        norm, error = population_gradient_norm(
            square,
            self._factor,
            trace=self._trace.value,
            trace_of_square=self._trace_of_square.value,
            along=float(self._slopes.square().mean()),
        )
        # Within two standard errors of zero, what is divided by ‖g‖² has no upper limit.
        stderr = self._factor * self._trace.stderr if norm > 4 * error else math.inf
        return Moment(norm**2, 2 * self._slopes, stderr)

    @cached_property
    def _along(self) -> Moment:
        """gᵀCg. A subset's is too large by f·tr C², and like ‖g‖² is floored at its error."""
        squares = self._slopes.square()
        if not self._factor:
            return Moment(float(squares.mean()))
        effects = squares + 2 * self._deviations(self.objective.gradient(self._slopes))
        value = float(squares.mean()) - self._factor * self._trace_of_square.value
        floor = math.sqrt(self._factor * float(effects.var()))
        if value > 2 * floor:
            return Moment(value, effects, self._factor * self._trace_of_square.stderr)
        # It may be zero, so its root's error must be as large as the root.
        return Moment(max(value, floor), stderr=2 * max(value, floor))


def _noise_curvature(objective: Objective) -> FunctionOperator:
    """The n × n matrix (g_y − g)ᵀH(g_z − g)/n, whose trace is tr(HC)."""

    def product(block: Tensor) -> Tensor:
        # By columns, since each becomes a vector of length d.
        sums = map(objective.gradient, _centred(block).T)
        slopes = [objective.slopes(objective.hessian_product(total)) for total in sums]
        return _centred(torch.column_stack(slopes))

    return FunctionOperator(product, objective.n, objective.theta)


def _centred(per_example: Tensor) -> Tensor:
    return per_example - per_example.mean(0)


def _sum_of_ratios(above: Estimates, below: Estimates, kept: Tensor) -> Estimate:
    """The entries' errors come from the same draws, so they are added as if fully correlated."""
    ratios = (above.value / below.value)[kept]
    errors = (above.stderr[kept] + ratios.abs() * below.stderr[kept]) / below.value[kept]
    return Estimate(float(ratios.sum()), float(errors.sum()))

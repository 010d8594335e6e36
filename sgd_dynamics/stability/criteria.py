"""The criteria, as pure functions of numbers. docs/stability.md derives them."""

import math
from dataclasses import dataclass, replace

from sgd_dynamics.theory.drift.kernel import log10_abs_kernel


def break_even_ratio(lr: float, sharpness: float, batch_variance: float) -> float:
    """η(λ₁ + σ²/λ₁)/2 for λ₁ > 0, which is 1 where (1 − ηλ₁)² + η²σ² = 1.

    σ² is the variance over batches of the curvature along the top eigenvector. With momentum, pass
    2/threshold for η, and σ² times `Update.noise_gain`.
    """
    return lr * (sharpness + batch_variance / sharpness) / 2


def population_gradient_norm(
    squared_norm: float, factor: float, *, trace: float, trace_of_square: float, along: float
) -> tuple[float, float]:
    """‖g‖ over all the data and its standard error, from ‖g‖² on a subset.

    With f = `factor`, the subset's ‖g‖² is too large by f·tr C. What is left is floored at its
    standard error √(4f·gᵀCg + 2f²·tr C²), where gᵀCg is `along`.
    """
    stderr = math.sqrt(4 * factor * along + 2 * factor**2 * trace_of_square)
    norm = math.sqrt(max(squared_norm - factor * trace, stderr))
    return norm, stderr / (2 * norm) if norm else 0.0


def transition_width(lr: float, steps: int) -> float:
    """|ln η|/c: the rise in λ₁ over which Proposition 8's step grows by a factor 1/η."""
    return abs(math.log(lr)) / (lr * steps)


@dataclass(frozen=True)
class Proposition8:
    """Beneventano's Proposition 8 at one point of training.

    `u` is |2 Cov_z(v₂·g_z, v₁ᵀH_z v₂)|, `steps` is k, the whole number of steps in an epoch of `n`
    examples, and c = ηk. Logarithms of zero make some results infinite, and those that need
    positive eigenvalues are NaN without them.
    """

    lambda_1: float
    lambda_2: float
    gradient_norm: float
    u: float
    lr: float
    steps: int
    n: int

    @property
    def c(self) -> float:
        return self.lr * self.steps

    @property
    def alpha(self) -> float:
        """|ln(c²λ₁λ₂‖g‖/u)|/c, in the units of an eigenvalue."""
        if self.lambda_2 <= 0:
            return math.nan
        if not (self.u and self.gradient_norm):
            return math.inf
        factors = (self.c, self.c, self.lambda_1, self.lambda_2, self.gradient_norm)
        return abs(sum(map(math.log, factors)) - math.log(self.u)) / self.c

    @property
    def threshold(self) -> float:
        """1/η + α."""
        return 1 / self.lr + self.alpha

    @property
    def holds(self) -> bool:
        """Whether λ₂ > 1/η, u > 0 and λ₁ ≥ 1/η + α."""
        return self.lambda_2 > 1 / self.lr and self.u > 0 and self.lambda_1 >= self.threshold

    @property
    def ratio(self) -> float:
        """min(ηλ₂, λ₁/(1/η + α)): the inequality holds from 1 on."""
        if self.lambda_2 <= 0:
            return 0.0
        return min(self.lr * self.lambda_2, self.lambda_1 / self.threshold)

    @property
    def hangs_on_u(self) -> bool:
        """Whether a u up to ten times larger or smaller would change `holds`."""
        # α is not monotonic in u: it vanishes where u balances the other factors.
        balance = self.c**2 * self.lambda_1 * self.lambda_2 * self.gradient_norm
        low, high = self.u / 10, self.u * 10
        candidates = (low, high, min(max(balance, low), high))
        return any(replace(self, u=u).holds != self.holds for u in candidates)

    @property
    def locality(self) -> float:
        """c‖g‖, which the proposition assumes to be far below 1."""
        return self.c * self.gradient_norm

    @property
    def log_ratio_paper(self) -> float:
        """log₁₀ of the regularizer's step over GD's, with R = (1 + (−ηλ₁)^k)/(2cλ₁λ₂)."""
        if self.lambda_2 <= 0:
            return math.nan
        log_power = self.steps * math.log10(self.lr * self.lambda_1)
        # |1 ± x| = max(1, x)·|1 ± min(x, 1/x)|, which does not overflow.
        remainder = 1 + (-1) ** self.steps * 10 ** -abs(log_power)
        log_numerator = max(log_power, 0) + _log10(remainder)
        denominator = 2 * self.c * self.lambda_1 * self.lambda_2
        return self._log_ratio(log_numerator - _log10(denominator))

    @property
    def log_ratio_exact(self) -> float:
        """The same with the exact kernel, which does not grow until ηλ₁ passes 2."""
        kernel = log10_abs_kernel(self.lambda_1, self.lambda_2, lr=self.lr, steps=self.steps)
        return self._log_ratio(float(kernel))

    def _log_ratio(self, log_kernel: float) -> float:
        """log₁₀ of c/(n − 1)·|R₁₂|·u over c‖g‖."""
        return log_kernel + _log10(self.u) - _log10((self.n - 1) * self.gradient_norm)


def _log10(value: float) -> float:
    return math.log10(value) if value > 0 else -math.inf

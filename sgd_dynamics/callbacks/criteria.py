"""Measures the numbers that the stability criteria are functions of."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sgd_dynamics.callbacks.batch_sharpness import batch_sharpness
from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.estimation.estimator import Spectrum
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.stability import Proposition8, Update, break_even_ratio, transition_width
from sgd_dynamics.statistics import batch_variance_factor, on_host, propagate, skewed

# u and s² are first order in an eigenvector's error, unlike its eigenvalue. In radians.
VECTOR_TOL = 2e-3
MIXING = 0.4  # about the angle between the true top eigenvector and that of enough examples
LEAST_OVERLAP = 0.1  # A squared cosine below this is lost in its own error.


@dataclass(frozen=True)
class Criteria:
    """The criteria at one step, in the coordinates S⁻¹θ in which the optimizer has a single rate.

    There the Hessian is S(H + W)S and the gradient S(g + Wθ), with W the coupled weight decay.
    With `confirming`, the context has more examples than usual and all of them are used.
    """

    context: Context
    update: Update
    confirming: bool = False

    def announce(self, events: Sequence[str]) -> None:
        vectors = 2 if "proposition_8" in events else 1 if "break_even" in events else 0
        angles = () if self.context.sampled else (VECTOR_TOL,) * vectors
        neighbour = self.context.sampled and vectors == 2  # v₂ turns towards it
        self.context.request(self._matrix, max(vectors + neighbour, 1), angles)

    def measure(self, events: Sequence[str]) -> dict[str, Any]:
        """The logged values of these events' criteria."""
        if self.update.left_out == 1:  # An adaptive optimizer has not yet taken a step.
            return {}
        self.announce(events)
        values: dict[str, Any] = {}
        if "edge_of_stability" in events:
            values |= self.sharpness()
        if "stochastic_edge" in events:
            values |= self.batch_sharpness()
        if "break_even" in events and self.context.objective.separable:
            values |= self.break_even()
        if "proposition_8" in events and self.context.objective.separable:
            values |= self.proposition_8()
        return values

    def sharpness(self) -> dict[str, Any]:
        sharpness, threshold = self._eigenvalue(0), self.update.threshold
        return {
            "stability/sharpness": sharpness,
            "stability/threshold": threshold if math.isfinite(threshold) else None,
            "stability/ratio": _divided(sharpness, threshold) if threshold > 0 else None,
            "stability/inverse_lr": 1 / self.update.rate if self.update.rate else None,
            "stability/left_out": None if self.update.scale is None else self.update.left_out,
            "stability/converged": self._spectrum(1).pairs.converged,
        }

    def break_even(self) -> dict[str, Any]:
        setting, sharpness = self.context.setting, self._eigenvalue(0)
        lr, value = 2 / self.update.threshold, sharpness.value
        if not value > 0:
            return {}
        factor = batch_variance_factor(setting.n, setting.batch_size, setting.replacement)
        factor *= self.update.noise_gain(value)
        if not factor:
            return {"stability/break_even": _divided(sharpness, self.update.threshold)}
        design, curvatures = self._spectrum(1).leading
        # σ² as a multiple of λ₁², which depends far less than σ² on the vector's own error.
        shortfall = value - self._unsampled(0) - design.mean(curvatures)
        mean = value - shortfall if self.context.sampled and shortfall < value / 2 else value
        deviations = design.centred(curvatures) / mean
        spread = factor * design.variance(deviations)
        # Each example's first-order effect on the ratio, through λ₁ and through σ².
        effects = (1 - spread) * deviations + factor * deviations**2
        beyond = max(sharpness.stderr**2 - (value * design.stderr(deviations)) ** 2, 0)
        error = math.sqrt((value * design.stderr(effects)) ** 2 + (1 + spread) ** 2 * beyond)
        error = math.hypot(error, MIXING * spread * value * self.context.sampled)
        ratio = Estimate(break_even_ratio(lr, value, spread * value**2), lr / 2 * error)
        # A sample that misses the few examples behind σ² finds a small error too.
        return {"stability/break_even": skewed(ratio) if self.context.sampled else ratio}

    def batch_sharpness(self) -> dict[str, Any]:
        value = batch_sharpness(self.context, self.update, self.confirming)
        if value is None:
            return {}
        ratio = _divided(value, self.update.threshold) if self.update.kind == "plain" else None
        return {"stability/batch_sharpness": value, "stability/batch_sharpness_ratio": ratio}

    def proposition_8(self) -> dict[str, Any]:
        context, setting, lr = self.context, self.context.setting, self.update.rate
        if not lr or context.objective.dim < 2:
            return {}
        u, uncertain = self._u()
        decay = self.update.weight_decay
        shift = decay * context.objective.theta if isinstance(decay, Tensor) or decay else None
        norm = context.estimator.gradient_norm(self.update.scale, shift)
        inputs = [self._eigenvalue(0), self._eigenvalue(1), norm, u]

        def at(*numbers: Any) -> Proposition8:
            first, second, norm, u = map(float, numbers)
            return Proposition8(first, second, norm, u, lr, setting.steps_per_epoch, setting.n)

        point = at(*inputs)
        names = ("u", "alpha", "threshold", "ratio", "locality")
        return {
            **{
                f"prop8/{name}": propagate(lambda *x, name=name: getattr(at(*x), name), inputs)
                for name in (*names, "log_ratio_paper", "log_ratio_exact")
                if math.isfinite(getattr(point, name))
            },
            "prop8/holds": point.holds,
            "prop8/undetermined": uncertain and point.hangs_on_u,
            "prop8/width": transition_width(lr, setting.steps_per_epoch),
        }

    def _u(self) -> tuple[Estimate, bool]:
        """u, floored at its error, and whether it may be off by much more than that."""
        spectrum = self._spectrum(2)
        sample, design = spectrum.sample, spectrum.sample.design
        cross = design.centred(sample.curvatures(spectrum.directions, [(0, 1)])[0].values)
        slopes = [design.centred(s) for s in sample.objective.slopes(spectrum.directions).T]
        terms = 2 * slopes[1] * cross
        value, stderr = abs(design.mean(terms)) / (1 - design.factor or 1), design.stderr(terms)
        # The eigenvectors turn into each other by about an error in H₁₂ over their gap.
        turning = design.stderr(cross) + float(spectrum.pairs.residuals[:2].norm())
        gap = self._eigenvalue(0).value - self._eigenvalue(1).value
        floor = stderr
        if self.context.sampled:
            # A sample's vectors are mixtures, and u takes in the other vectors' covariances.
            curvatures = [on_host(each.values) for each in spectrum.terms]
            others = [2 * design.mean(s * c) for s in slopes for c in curvatures]
            stderr = math.hypot(stderr, self._angle() * math.hypot(*others) / len(others) ** 0.5)
            # The rest of each vector is noise, which shrinks all these covariances alike.
            stderr /= math.sqrt(self._overlap(0)) * self._overlap(1)
        return Estimate(max(value, floor), stderr), value < stderr or 2 * turning > gap

    def _overlap(self, index: int) -> float:
        """cos² between a sample's vector and the top eigenvectors, from its quotient elsewhere."""
        spectrum = self._spectrum(index + 1)
        value = self._eigenvalue(index).value - self._unsampled(index)
        share = spectrum.sample.design.mean(spectrum.terms[index].values) / value if value else 0
        return min(max(share, LEAST_OVERLAP), 1)

    def _angle(self) -> float:
        """The sine of how far a sample's v₁ and v₂ together lie from the true ones.

        Two vectors turn into each other by the error in their entry of H over their gap, up to 45°.
        That error's square is about half the product of their own entries' errors.
        """
        spectrum = self._spectrum(2)
        design = spectrum.sample.design
        values, errors = spectrum.pairs.values.tolist(), list(map(design.stderr, spectrum.terms))
        square = 2 - self._overlap(0) - self._overlap(1)
        for i, j in itertools.permutations(range(spectrum.k), 2):
            if i < 2 and (noise := errors[i] * errors[j]) > 0:
                square += noise / 2 / ((values[i] - values[j]) ** 2 + noise)
        return math.sqrt(min(square, 1))

    @property
    def _uniform(self) -> bool:
        """Whether S(H + W)S is H + wI, and so has the Hessian's eigenvectors."""
        return self.update.scale is None and not isinstance(self.update.weight_decay, Tensor)

    @property
    def _matrix(self) -> str:
        return "hessian" if self._uniform else "preconditioned_hessian"

    def _spectrum(self, k: int) -> Spectrum:
        return self.context.spectrum(self._matrix, k)

    def _unsampled(self, index: int) -> float:
        """The part of an eigenvalue that comes from weight decay."""
        if self._uniform:
            return float(self.update.weight_decay)
        direction = self._spectrum(index + 1).directions[:, index]
        return self.context.objective.shards.dot(self.update.weight_decay * direction, direction)

    def _eigenvalue(self, index: int) -> Estimate:
        found = self._spectrum(index + 1).estimate(index)
        shift = self._unsampled(index) if self._uniform else 0.0
        return Estimate(found.value + shift, found.stderr)


def _divided(estimate: Estimate, divisor: float) -> Estimate:
    return Estimate(estimate.value / divisor, estimate.stderr / divisor)

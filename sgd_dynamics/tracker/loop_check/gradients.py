"""Compares the loop's gradient with ours, layer by layer."""

import math
from dataclasses import dataclass

from sgd_dynamics.tracker.loop_check.replay import Layers, Trial

# A layer with less than this share of the whole gradient is judged against that share.
FLOOR = 0.1


def norm(gradient: Layers) -> float:
    return math.hypot(*(float(layer.norm()) for layer in gradient))


def worst_layer(theirs: Layers, ours: Layers, factor: float = 1.0) -> tuple[float, int]:
    """The largest relative distance of a layer from `factor` times ours, and which layer it is."""
    floor = FLOOR * norm(theirs)
    distances = (
        float((a - factor * b).norm()) / max(float(a.norm()), floor)
        for a, b in zip(theirs, ours, strict=True)
    )
    return max((distance, index) for index, distance in enumerate(distances))


@dataclass(frozen=True)
class Fit:
    """The multiple of our gradient that is nearest to the loop's, and that of our loss.

    If `blurred`, the gradients are those in the model's outputs.
    """

    factor: float
    loss_factor: float
    distance: float
    layer: int
    blurred: bool = False

    @classmethod
    def of(cls, loss: float, gradient: Layers, trial: Trial) -> "Fit":
        size = norm(trial.gradient)
        if not (0 < size < math.inf):
            return cls(math.nan, math.nan, math.inf, 0)
        pairs = zip(gradient, trial.gradient, strict=True)
        factor = sum(float(a.double() @ b.double()) for a, b in pairs) / size**2
        loss_factor = loss / trial.loss if trial.loss else math.nan
        return cls(factor, loss_factor, *worst_layer(gradient, trial.gradient, factor))

    def holds(self, tolerance: float) -> bool:
        """Gradients can be parallel by chance, so the loss must agree, or differ by a constant."""
        if not (self.factor > 0 and self.distance < tolerance):
            return False
        agrees = math.isclose(self.factor, self.loss_factor, rel_tol=tolerance)
        return agrees or (self.distance < 1e-4 and whole_ratio(self.factor, 1e-5, 64) is not None)


def whole_ratio(value: float, tolerance: float, largest: int) -> float | None:
    """The k or 1/k, for a whole k up to `largest`, that `value` is within a relative tolerance."""
    k = round(max(value, 1 / value))
    ratio = k if value >= 1 else 1 / k
    return ratio if k <= largest and math.isclose(value, ratio, rel_tol=tolerance) else None


def rounded(value: float, tolerance: float) -> float:
    """The number that a programmer would have written, if one is this close."""
    short = float(f"{value:.2g}")
    close = short if math.isclose(value, short, rel_tol=tolerance) else value
    return whole_ratio(value, tolerance, round(0.1 / tolerance)) or close

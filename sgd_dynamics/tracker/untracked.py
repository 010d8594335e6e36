"""Finds weights that are trained by none of the optimizers that a tracker was given."""

from torch import Tensor, nn

from sgd_dynamics import torch_private
from sgd_dynamics.objective.sharded.layout import stored_weights


class Untracked:
    """Weights that ask for a gradient may still stand still, so only a change counts."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._norms: dict[Tensor, float] = {}

    def look(self, tracked: list[Tensor]) -> list[str]:
        """A doubt, if such weights have changed since the last look."""
        given, moved = set(tracked), []
        norms: dict[Tensor, float] = {}
        for name, weight in stored_weights(self._model):
            if weight.requires_grad and weight not in given:
                norms[weight] = norm = float(torch_private.total_norm([weight.detach()]))
                moved += [name] * (self._norms.get(weight, norm) != norm)
        self._norms = norms
        if not moved:
            return []
        which = moved[0] + (f" and {len(moved) - 1} more" if moved[1:] else "")
        return [
            f"Some weights ({which}) are trained by no optimizer that the tracker was given, so "
            "nothing measured includes them. Pass all: track(model, [first, second], ...)."
        ]

"""The callback for groups of parameters."""

from dataclasses import dataclass
from typing import Any

from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.estimation.parts import with_subset_error
from sgd_dynamics.instruments.layers import VECTOR_TOL, Groups, Layers, per_layer
from sgd_dynamics.linalg import Estimate


@dataclass(frozen=True)
class PerLayer:
    """Logs layer_<quantity>/<group> for each value of `instruments.per_layer`, and draws them."""

    groups: Groups = None
    tol: float = 0.02

    def announce(self, context: Context) -> None:
        context.request("hessian", 1, VECTOR_TOL)

    def __call__(self, context: Context) -> dict[str, Any]:
        top = context.top("hessian", 1, VECTOR_TOL)
        layers = per_layer(context.objective, self.groups, tol=self.tol, top=top)
        cells = with_subset_error(
            context.objective,
            context.subset_factor,
            _cells(layers),
            lambda part: _cells(per_layer(part, self.groups, tol=3 * self.tol)),
            unshrunk=[(group, "eigenvector_share") for group in layers.table],
        )
        for (group, quantity), estimate in cells.items():
            layers[group][quantity] = estimate
        return {
            **{f"layer_{quantity}/{group}": cell for (group, quantity), cell in cells.items()},
            "layers/converged": layers.converged,
            "layers/bars": layers.plot() if context.draws else None,
        }


def _cells(layers: Layers) -> dict[tuple[str, str], Estimate]:
    rows = layers.table.items()
    return {(group, quantity): cell for group, row in rows for quantity, cell in row.items()}

"""Curvature and gradient noise in each group of parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sgd_dynamics import plotting
from sgd_dynamics.curvature import EmpiricalFisher, Fisher, GradientCovariance, Hessian, Matrix
from sgd_dynamics.linalg import Eigenpairs, Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.model.parameters import Selection

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Groups = Mapping[str, Selection] | None
VECTOR_TOL = 0.005  # radians

_TRACES: dict[str, Callable[[Objective], Matrix]] = {
    "hessian_trace": Hessian,
    "fisher_trace": Fisher,
    "empirical_fisher_trace": EmpiricalFisher,
    "covariance_trace": GradientCovariance,
}
_PANELS = {
    "lambda_1": "top eigenvalue",
    "hessian_trace": "tr H",
    "fisher_trace": "tr Fisher",
    "covariance_trace": "gradient noise, tr C",
    "eigenvector_share": "share of the top eigenvector",
}


@dataclass(frozen=True)
class Layers:
    """`table[group][quantity]`, and whether every eigenvalue converged.

    `lambda_1` and the four traces are those of the group's diagonal block. `eigenvector_share` is
    the squared length of the group's part of the whole Hessian's top eigenvector.
    """

    table: dict[str, dict[str, Estimate]]
    converged: bool

    def __getitem__(self, group: str) -> dict[str, Estimate]:
        return self.table[group]

    def __str__(self) -> str:
        rows = [["group", *self._shown().values()]]
        for group, row in self.table.items():
            rows.append([group, *(_formatted(row[quantity]) for quantity in self._shown())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def plot(self) -> Figure:
        """A bar chart for each quantity, with standard errors."""
        shown, places = self._shown(), range(len(self.table))
        panel = (2.3, 1.0 + 0.22 * len(places))
        figure, axes = plotting.figure(1, len(shown), panel=panel, sharey=True)
        for ax, (quantity, title) in zip(axes, shown.items(), strict=True):
            column = [row[quantity] for row in self.table.values()]
            ax.barh(places, [cell.value for cell in column], xerr=[cell.stderr for cell in column])
            ax.set_title(title, fontsize=10)
        axes[0].set_yticks(places, list(self.table), parse_math=False)
        axes[0].invert_yaxis()
        return figure

    def _shown(self) -> dict[str, str]:
        row = next(iter(self.table.values()))
        return {quantity: title for quantity, title in _PANELS.items() if quantity in row}


def per_layer(
    objective: Objective, groups: Groups = None, *, tol: float = 0.02, top: Eigenpairs | None = None
) -> Layers:
    """Measure each group of parameters, at the price of one eigenvalue solve for each.

    Args:
        groups: names for selections, each as `Objective`'s `parameters=`. Default: each module.
        tol: the standard error of sampled traces, relative to all groups' together.
        top: the Hessian's top eigenpair to an angle of `VECTOR_TOL`, if it is known already.
    """
    blocks = _blocks(objective, groups)
    hessian = Hessian(objective)
    top = top or hessian.top(1, vector_tol=VECTOR_TOL)
    table, converged = {}, top.converged
    for group, block in blocks.items():
        own = _Block(hessian, block).top(1)
        share = float(_part(top.vectors[:, 0], block).square().sum())
        table[group] = {
            "lambda_1": Estimate(float(own.values[0])),
            # The most that a turn by that angle can change it, to first order.
            "eigenvector_share": Estimate(share, 2 * VECTOR_TOL * math.sqrt(abs(share - share**2))),
        }
        converged &= own.converged
    for quantity, matrix in _TRACES.items():
        if objective.separable or matrix in (Hessian, Fisher):
            traces = matrix(objective).block_traces(list(blocks.values()), tol)
            for index, row in enumerate(table.values()):
                row[quantity] = traces[index]
    return Layers(table, converged)


def _blocks(objective: Objective, groups: Groups) -> dict[str, list[slice]]:
    slices = objective.slices
    if groups is None:
        blocks: dict[str, list[slice]] = {}
        for name, part in slices.items():
            blocks.setdefault(name.rpartition(".")[0] or name, []).append(part)
        return blocks
    if not isinstance(groups, Mapping) or not groups:
        raise ValueError('groups must map names to parameters, such as {"head": "fc.*"}.')
    blocks = {group: [slices[name] for name in objective.select(groups[group])] for group in groups}
    if empty := [group for group, block in blocks.items() if not block]:
        raise ValueError(f"The group {empty[0]!r} holds no measured parameter. Check parameters=.")
    return blocks


def _part(vector: Tensor, block: list[slice]) -> Tensor:
    return torch.cat([vector[part] for part in block])


class _Block(Matrix):
    """The rows and columns of some slices."""

    def __init__(self, matrix: Matrix, block: list[slice]) -> None:
        super().__init__(matrix.objective)
        self.matrix, self.block = matrix, block
        self.sizes = [part.stop - part.start for part in block]

    @property
    def dim(self) -> int:
        return sum(self.sizes)

    def __matmul__(self, v: Tensor) -> Tensor:
        whole = v.new_zeros(self.matrix.dim, *v.shape[1:])
        for part, values in zip(self.block, v.split(self.sizes), strict=True):
            whole[part] = values
        return _part(self.matrix @ whole, self.block)


def _formatted(estimate: Estimate) -> str:
    return f"{estimate.value:.4g}" + (f" ± {estimate.stderr:.1g}" if estimate.stderr else "")

"""Finds a term of the loop's loss that adds no gradient to a step, but is in its graph.

A penalty at its minimum has its full curvature, and a hinge may act on a few examples only.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sgd_dynamics import torch_private
from sgd_dynamics.objective.autograd import node_uses

# Operations that are linear on one side of a kink, by how their nodes' names begin.
_HINGES = (
    "Abs", "Clamp", "Copysign", "Fmax", "Fmin", "Hardshrink", "Hardtanh", "LeakyRelu", "Maximum",
    "Minimum", "Relu", "Softshrink", "Threshold", "Where",
)  # fmt: skip


class Outline(NamedTuple):
    """How often a loss uses each of some weights, and how many hinges it has."""

    uses: dict[int, int]
    hinges: int

    @classmethod
    def of(cls, loss: Tensor, weights: Sequence[Tensor], keys: Sequence[Tensor]) -> "Outline":
        """`keys` are the user's own tensors of these weights."""
        nodes = node_uses([loss])
        leaves = {id(getattr(node, "variable", None)): count for node, count in nodes.items()}
        uses = {id(key): leaves.get(id(one), 0) for key, one in zip(keys, weights, strict=True)}
        return cls(uses, sum(torch_private.node_name(node).startswith(_HINGES) for node in nodes))

    def exceeds(self, ours: "Outline") -> bool:
        more = any(count > ours.uses.get(key, count) for key, count in self.uses.items())
        return more or self.hinges > ours.hinges

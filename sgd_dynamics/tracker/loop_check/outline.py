"""Finds a term of the loop's loss that adds no gradient to a step, but is in its graph.

A penalty at its minimum has its full curvature, and a hinge may act on a few examples only, and a
factor may be zero in all but a few steps.
"""

from collections import Counter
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
_SUMS, _PRODUCTS = ("AddBackward", "SubBackward"), ("MulBackward", "DivBackward", "View")


class Outline(NamedTuple):
    """How often a loss uses each of some weights, how many hinges it has, and its `terms`.

    Those are what it adds up, by their last operations. So many are `scaled` by a factor.
    """

    uses: dict[int, int]
    hinges: int
    terms: Counter[str]
    scaled: int

    @classmethod
    def of(cls, loss: Tensor, weights: Sequence[Tensor], keys: Sequence[Tensor]) -> "Outline":
        """`keys` are the user's own tensors of these weights."""
        nodes = node_uses([loss])
        leaves = {id(getattr(node, "variable", None)): count for node, count in nodes.items()}
        uses = {id(key): leaves.get(id(one), 0) for key, one in zip(keys, weights, strict=True)}
        hinges = sum(torch_private.node_name(node).startswith(_HINGES) for node in nodes)
        return cls(uses, hinges, *_terms(loss))

    def exceeds(self, ours: "Outline") -> bool:
        more = any(count > ours.uses.get(key, count) for key, count in self.uses.items())
        return more or self.hinges > ours.hinges or self.adds_to(ours)

    def adds_to(self, ours: "Outline") -> bool:
        return self.terms > ours.terms and self.scaled > ours.scaled


def _terms(loss: Tensor) -> tuple[Counter[str], int]:
    terms: list[tuple[str, bool]] = []
    pending, seen = [(loss.grad_fn, False)], set()
    while pending:
        node, scaled = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = torch_private.node_name(node)
        parts = [part for part, _ in node.next_functions if part is not None]
        if name.startswith(_SUMS):
            pending += [(part, False) for part in parts]
        elif name.startswith(_PRODUCTS) and len(parts) == 1:
            pending.append((parts[0], scaled or not name.startswith("View")))
        else:
            terms.append((name, scaled))
    count = sum(scaled for _, scaled in terms) if len(terms) > 1 else 0
    return Counter(name for name, _ in terms), count

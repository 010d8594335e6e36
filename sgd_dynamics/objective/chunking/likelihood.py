"""Recognizes outputs that are probabilities, since the Fisher matrix is taken in their logits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgd_dynamics import torch_private
from sgd_dynamics.objective.autograd import node_uses, or_zeros, pull
from sgd_dynamics.objective.chunking.link import TOLERANCE, Classes, Link, classes_of
from sgd_dynamics.torch_private import node_name

_BINARY = "BinaryCrossEntropyBackward"
_LOGARITHMS = ("LogBackward", "Log1P", "Log2", "Log10", "Xlogy", _BINARY)
_JOINS = ("CatBackward", "StackBackward")
GUARDED = 0.02  # What a clamp or an ε may do to the sum of a softmax, or to a slope of 1.


class _Logarithm(NamedTuple):
    """One in the loss. Its argument has summed `slopes` in the output, and may be `linear` in it.

    A `binary` one is a binary cross-entropy.
    """

    slopes: Tensor
    linear: bool
    binary: bool

    @property
    def entries(self) -> Tensor:
        """Those that it takes as they are, or from 1."""
        whole = self.slopes.round()
        return (whole != 0) & ((self.slopes - whole).abs() < GUARDED).all() & self.linear

    @property
    def complements(self) -> bool:
        return bool((self.entries & (self.binary | (self.slopes < 0))).any())


class Likelihood:
    """What one output is to the loss. Probabilities count only if the loss takes their logarithm.

    Under a squared error, a sigmoid is part of the model. `links` holds the inputs of the pass's
    softmaxes and sigmoids, by their graph nodes.
    """

    def __init__(
        self,
        output: Tensor,
        loss: Tensor,
        loss_nodes: Iterable[Any],
        links: Mapping[Any, Tensor],
    ) -> None:
        if not torch_private.node_names_hold() and (links or may_be_probabilities(output)):
            raise RuntimeError(
                f"PyTorch {torch.__version__} has renamed the nodes of its graphs, so it cannot be "
                "told whether the model's outputs are probabilities. Update sgd_dynamics."
            )
        self._output, self._values = output, output.detach()
        self._ends = {node: links[node] for node in _ends(output.grad_fn, links)}
        self._log_links = {node for node in links if node_name(node).startswith("Log")}
        self._logarithms = list(_logarithms(output, loss, loss_nodes))

    @cached_property
    def link(self) -> Link | None:
        if not self._values.numel():
            return None
        return (self._of_probabilities() if self._logarithms else None) or self._of_logarithms()

    @cached_property
    def own_logits(self) -> Tensor | None:
        """The model's own, if the output is just their softmax or sigmoid."""
        if self.link is None or len(self._ends) != 1:
            return None
        (logits,), shape = self._ends.values(), self._values.shape
        if logits.shape[: len(shape)] != shape or logits.numel() != shape.numel():
            return None
        same = self.link.output(logits.detach().reshape(shape)).allclose(self._values)
        return logits if same else None

    def is_unresolved(self, is_flat: Callable[[], bool]) -> bool:
        """Whether it stems from probabilities, in a form whose logits cannot be told.

        `is_flat` tells whether the loss has a slope in it, and no curvature.
        """
        if self.link is not None:
            return False
        classes, values = bool(self._ends_in("Softmax")), self._values
        negative = self._log_links and (values <= 0).all()
        logs = classes or (negative and self._log_links & node_uses([self._output]).keys())
        if logs and (values < 0).any() and is_flat():
            return True
        pooled = (one.binary or (one.linear and classes) for one in self._logarithms)
        return bool(self._ends) and any(pooled)

    def _of_logarithms(self) -> Link | None:
        negative, values = bool(self._values.max() <= TOLERANCE), self._values
        if negative and self._is_sigmoid(values < 0, -values.expm1()):
            return Link(self._output, True, None, torch.ones_like(values, dtype=torch.bool))
        if (negative or self._ends_in("Softmax")) and (classes := self._classes(values.exp())):
            return Link(self._output, True, classes)
        return None

    def _of_probabilities(self) -> Link | None:
        p, complements = self._values, any(one.complements for one in self._logarithms)
        binary = torch.stack([one.entries for one in self._logarithms]).any(0)
        is_binary = complements or self._is_sigmoid(binary, p * (1 - p))
        # Two sigmoids of zero also sum to one.
        classes = self._classes(p) if self._ends_in("Softmax") or not is_binary else None
        binary = classes.map(torch.zeros_like, binary) if classes else binary
        if is_binary and binary.any() and not (binary & ((p < 0) | (p > 1 + GUARDED))).any():
            return Link(self._output, False, classes, binary)
        return classes and Link(self._output, False, classes)

    def _classes(self, p: Tensor) -> Classes | None:
        return classes_of(p, GUARDED, search=True) if self._ends_in("Softmax") else classes_of(p)

    def _ends_in(self, kind: str) -> list[Tensor]:
        return [logits for node, logits in self._ends.items() if kind in node_name(node)]

    def _is_sigmoid(self, entries: Tensor, slopes: Tensor) -> bool:
        """Whether these entries have those slopes in the inputs of final sigmoids."""
        if not (logits := self._ends_in("Sigmoid")):
            return False
        found = or_zeros(pull([self._output], [entries.to(slopes)], logits), logits)
        wanted = float(slopes.where(entries, 0).sum())
        return abs(sum(float(each.sum()) for each in found) - wanted) < GUARDED * wanted


def _logarithms(output: Tensor, loss: Tensor, nodes: Iterable[Any]) -> Iterator[_Logarithm]:
    """Those among the loss's nodes that depend on this output."""
    edges = [
        (GradientEdge(*pair), node_name(node).startswith(_BINARY))
        for node in nodes
        if node_name(node).startswith(_LOGARITHMS)
        for pair in node.next_functions
        if pair[0] is not None
    ]
    arguments = pull([loss], [torch.ones_like(loss)], [edge for edge, _ in edges])
    for (edge, binary), like in zip(edges, arguments, strict=True):
        if like is None:
            continue
        (slopes,) = torch.autograd.grad(
            [edge], [output], [torch.ones_like(like)], create_graph=True, allow_unused=True
        )
        if slopes is not None:
            (bend,) = pull([slopes], [torch.ones_like(slopes)], [output])
            yield _Logarithm(slopes.detach(), bend is None or not bend.any(), binary)


def may_be_probabilities(output: Tensor) -> bool:
    return bool(output.min() >= 0 and output.max() <= 1)


def _ends(node: Any, links: Mapping[Any, Tensor]) -> Iterator[Any]:
    """The links that lead to this node with no other branch joining, unless side by side."""
    waiting = [node]
    while waiting:
        if (node := waiting.pop()) in links:
            yield node
        elif node is not None:
            children = [child for child, _ in node.next_functions if child is not None]
            if len(children) == 1 or node_name(node).startswith(_JOINS):
                waiting += children

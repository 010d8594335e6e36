"""One chunk's autograd graph, kept so that many products can share it."""

from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgd_dynamics.objective.autograd import Gradients, node_uses, or_zeros, pull, slopes_of
from sgd_dynamics.objective.chunking.heads import Heads
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.layout import Layout
from sgd_dynamics.objective.data.trees import map_tensors, tensors
from sgd_dynamics.objective.layers.gradient_rules import Tap
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey
from sgd_dynamics.objective.random_streams import seed_noise

NOT_ATTRIBUTABLE = (
    "Per-example quantities need a loss that is a mean or a sum over examples, and that sees the "
    "model only through outputs with a part for each example. Let forward= return all that the "
    "loss needs in that form, as logits are. The Hessian works without."
)


class Pullback(NamedTuple):
    """The gradient with a weight on each example, as a differentiable function of everything."""

    gradient: Gradients
    example_weights: Tensor
    at_heads: Gradients  # what flowed back through the heads' places; the gradient is linear in it


class Graph:
    """The user's loss on one chunk. "Example z" below means z's share of that loss.

    With `importance` (size,), products and batch norm's statistics weigh each example by it.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        survey: Survey,
        weights: list[Tensor],
        chunk: Batch,
        draw: int,
        importance: Tensor | None = None,
    ) -> None:
        self._weighted = importance is not None
        self._importance = weights[0].new_ones(chunk.size) if importance is None else importance
        self.weights, self.size, self._opaque = weights, chunk.size, survey.penalty_sees_data
        data = snapshot.place((chunk.copy() if survey.changes_input else chunk).data)
        if survey.noisy:
            seed_noise(snapshot.first_draw + draw, snapshot.device)
        with snapshot.running(weights, survey.rules) as (program, mode):
            mode.importance = importance
            with mode.grouped(chunk.groups):
                self.result = program.predict(data)
            # Views of their own, so that one output's gradient never includes another's. A loss
            # that differentiates one of them by another needs them as they are.
            if not survey.loss_differentiates:
                self.result = map_tensors(_own_view, self.result)
            self.loss = program.loss(*self.result)
        if not self.loss.requires_grad:
            raise ValueError(
                "The loss does not depend on the measured parameters. "
                "Look for detach() or no_grad in the model, and check parameters=."
            )
        self.recurs: bool = mode.recurs
        self.taps: list[Tap] = getattr(mode, "taps", [])
        self._logits: dict[Any, Tensor] = mode.logits
        everything = tensors(self.result)
        self._loss_nodes = node_uses([self.loss], stop={t.grad_fn for t in everything})
        used = [i for i, tensor in enumerate(everything) if tensor.grad_fn in self._loss_nodes]
        used = [] if survey.loss_differentiates else used
        self.outputs = [everything[i] for i in used]
        self.result_layouts = survey.layouts_in(everything, self.size)
        self.layouts = [self.result_layouts[i] for i in used]
        self.penalized = any(weight.grad_fn in self._loss_nodes for weight in weights)

    @cached_property
    def uses(self) -> Counter[Any]:
        return node_uses([self.loss])

    @cached_property
    def attributable(self) -> bool:
        """Whether the loss sees the data only through outputs whose examples can be told apart."""
        if self._opaque or not all(self.layouts) or not self.outputs:
            return False
        return not self.penalized or not (self.entangled or self._reads_activations())

    @cached_property
    def entangled(self) -> bool:
        """Whether the loss applies measured weights to the outputs. A penalty only adds to it."""
        if not self.penalized:
            return False
        in_slopes = node_uses(self.residuals, stop={output.grad_fn for output in self.outputs})
        return any(weight.grad_fn in in_slopes for weight in self.weights)

    def _reads_activations(self) -> bool:
        """Whether the loss reaches into the forward pass other than through the outputs."""
        model = node_uses(self.outputs, stop={weight.grad_fn for weight in self.weights})
        shared = {node for node in model if node in self._loss_nodes}
        return not shared <= {tensor.grad_fn for tensor in (*self.outputs, *self.weights)}

    def by_example(self) -> "Graph":
        """This graph, for a use that must tell its examples apart."""
        if not self.attributable:
            raise ValueError(NOT_ATTRIBUTABLE)
        return self

    @cached_property
    def residuals(self) -> list[Tensor]:
        """∂loss/∂outputs, differentiable."""
        return slopes_of(self.loss, self.outputs)

    def weigh(self, cotangents: list[Tensor], example_weights: Tensor) -> list[Tensor]:
        pairs = zip(self.layouts, cotangents, strict=True)
        return [(layout or Layout()).scale(tensor, example_weights) for layout, tensor in pairs]

    def seeds(self, example_weights: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Roots and cotangents whose backward pass gives Σ_z weight_z · (example z's gradient)."""
        mean = example_weights.mean()
        if not self.attributable:
            return [self.loss], [mean]
        if not self.penalized:
            return self.outputs, self.weigh(self.residuals, example_weights)
        # Each example bears an equal part of a penalty on the parameters.
        return [*self.outputs, self.loss], [
            *self.weigh(self.residuals, example_weights - mean),
            mean,
        ]

    @property
    def gradient(self) -> Gradients:
        """For callers that will take no product."""
        return pull([self.loss], [torch.ones_like(self.loss)], self.weights)

    def weighted_gradient(self, example_weights: Tensor) -> Gradients:
        return pull(*self.by_example().seeds(example_weights), self.weights)

    def pull_back(self, example_weights: Tensor) -> Pullback:
        example_weights = example_weights.detach().requires_grad_()
        count = len(self.weights)
        found = pull(*self.seeds(example_weights), [*self.weights, *self.heads.places], True)
        return Pullback(found[:count], example_weights, found[count:])

    @cached_property
    def pullback(self) -> Pullback:
        return self.pull_back(self._importance)

    def hessian_product(self, vector: list[Tensor], pullback: Pullback | None = None) -> Gradients:
        return pull((pullback or self.pullback).gradient, vector, self.weights)

    def slopes(self, vector: list[Tensor]) -> Tensor:
        """Each example's gradient · vector."""
        return self._per_example(self.pullback.gradient, vector)

    def curvatures(self, a: list[Tensor], others: list[list[Tensor]]) -> list[Tensor]:
        """Each example's aᵀ·Hessian·b, for every b in `others`."""
        product = pull(self.pullback.gradient, a, self.weights, differentiable=True)
        return [self._per_example(product, b) for b in others]

    def _per_example(self, weighted_sum: Gradients, vector: list[Tensor]) -> Tensor:
        weights = [self.by_example().pullback.example_weights]
        return or_zeros(pull(weighted_sum, vector, weights), weights)[0]

    @cached_property
    def heads(self) -> Heads:
        return Heads(self.outputs, self.loss, self._loss_nodes, self._logits)

    def _moved_heads(self, vector: list[Tensor]) -> list[Tensor]:
        return self.heads.moved(pull(self.pullback.gradient, vector, self.pullback.at_heads))

    def fisher_product(self, vector: list[Tensor]) -> Gradients:
        curved = self.heads.curvature(self._moved_heads(vector))
        curved = self.weigh(curved, self._importance) if self._weighted else curved
        return pull(self.heads.tensors, curved, self.weights)

    def fisher_curvatures(self, vector: list[Tensor]) -> Tensor:
        """Each example's vectorᵀ·Fisher·vector."""
        moved = self._moved_heads(vector)
        terms = zip(self.by_example().layouts, moved, self.heads.curvature(moved), strict=True)
        parts = ((layout or Layout()).split(a * b, self.size) for layout, a, b in terms)
        return torch.stack([part.flatten(1).sum(1) for part in parts]).sum(0)


def _own_view(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor

"""Probes of what the Hessian has beyond the Fisher matrix: R = Σ ∂loss/∂output · ∇²output.

Only the parameters that the outputs are curved in are probed, and each chunk has its own probe.
A layer with a rule is probed at its output y instead, with each example's own signs ε: for
J = ∂y/∂θ and M the curvature in y, (Jᵀε) ⊙ (JᵀMε) has the mean diag(JᵀMJ). Its noise averages out
over the examples, and no product with the first layer's weights is needed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgd_dynamics.curvature.fisher_diagonal import chunk_generator
from sgd_dynamics.curvature.linearity import curved_parameters
from sgd_dynamics.linalg import random_signs
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.autograd import Gradients, or_zeros, pull
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.data.layout import Layout
from sgd_dynamics.objective.definition import isolated
from sgd_dynamics.objective.layers.factored_gradients import Factor, inner
from sgd_dynamics.objective.layers.gradient_rules import Tap
from sgd_dynamics.objective.per_example.splitting import PerExample
from sgd_dynamics.torch_private import output_shape


@isolated
def remainder_draws(objective: Objective, seeds: range, entries: bool = False) -> Tensor | None:
    """A row for each seed: a draw of R's diagonal, or else of each chunk's part of its trace.

    It is None if the diagonal is known to be zero.
    """
    assert objective.twice_differentiable
    known = objective.shared("remainder's probes", WeakKeyDictionary[Graph, Any])
    per_example = objective.per_example
    chunks = per_example.chunks
    theta, count = chunks.snapshot.theta, len(chunks.shares)
    table = theta.new_zeros(len(seeds), len(theta) if entries else count)
    probed = theta.new_zeros(())
    for graph, rows, share in chunks.graphs():
        if graph not in known:
            known[graph] = _probes(per_example, graph)
        if (draw := known[graph]) is None:
            continue
        probed += 1
        for row, seed in zip(table, seeds, strict=True):
            parts, own = chunks.snapshot.unflatten(row) if entries else [], chunks.rows.index(rows)
            for position, terms in draw(chunk_generator(graph, rows, seed, 1), entries):
                if entries:
                    parts[position].add_(terms.view_as(parts[position]), alpha=share)
                else:
                    row[own] += share * terms.sum()
    return chunks.reduce(table).mul_(objective.factor) if chunks.reduce(probed) else None


def _probes(per_example: PerExample, graph: Graph) -> Any:
    """A function that draws, and does not keep the graph; None if there is nothing to draw."""
    if not (curved := curved_parameters(graph)):
        return None
    if graph.penalized or graph.heads.derived:
        return partial(_penalized, proxy(graph))
    return _Probes(per_example, graph, curved)


def _penalized(graph: Graph, generator: torch.Generator, _: bool) -> Iterator[tuple[int, Tensor]]:
    """Where R is more than the curvature of the outputs: the difference of the two products."""
    signs = [random_signs(tuple(weight.shape), weight, generator) for weight in graph.weights]
    whole = or_zeros(graph.hessian_product(signs), signs)
    fisher = or_zeros(graph.fisher_product(signs), signs)
    return enumerate(z * (a - b) for z, a, b in zip(signs, whole, fisher, strict=True))


@dataclass
class _Layer:
    """A layer's output, with the maps from ε to Jᵀε by parameter."""

    shape: tuple[int, ...]
    rules: dict[int, Callable[[Tensor], Factor]]
    gain: float = 0.0  # the mean square by which signs in the parameters would move an output


class _Probes:
    """Draws for one graph, with ∂loss/∂output held fixed."""

    def __init__(self, per_example: PerExample, graph: Graph, curved: list[int]) -> None:
        self.like = graph.loss
        # Through time, signs on each example's outputs are far noisier than signs on the weights.
        self.layers = {} if graph.recurs else _layers(per_example, graph, curved)
        covered = {position for layer in self.layers.values() for position in layer.rules}
        self.others = [position for position in curved if position not in covered]
        self.weights = [graph.weights[position] for position in self.others]
        self.places = [*self.layers, *self.weights]
        residuals = pull([graph.loss], [torch.ones_like(graph.loss)], graph.heads.tensors)
        self.gradient: Gradients = pull(
            graph.heads.tensors, residuals, self.places, differentiable=True
        )

    def __call__(self, generator: torch.Generator, entries: bool) -> Iterator[tuple[int, Tensor]]:
        """By parameter, terms that sum to its block's trace; with `entries`, its diagonal."""
        layers = list(self.layers.values())
        shapes = [layer.shape for layer in layers] + [tuple(w.shape) for w in self.weights]
        signs = [random_signs(shape, self.like, generator) for shape in shapes]
        # As large as signs in the parameters would make them, or one layer's noise drowns the rest.
        sizes = [layer.gain**0.5 or 1.0 for layer in layers] + [1.0] * len(self.others)
        probes = [z * size for z, size in zip(signs, sizes, strict=True)]
        images = or_zeros(pull(self.gradient, probes, self.places), signs)
        for layer, z, image, size in zip(layers, signs, images, sizes, strict=False):
            for position, rule in layer.rules.items():
                yield position, _products(rule, z, image, entries) / size
        rest = zip(self.others, signs[len(layers) :], images[len(layers) :], strict=True)
        yield from ((position, z * image) for position, z, image in rest)


def _layers(per_example: PerExample, graph: Graph, curved: list[int]) -> dict[GradientEdge, _Layer]:
    """The layers of these parameters that are probed at their outputs."""
    splitter = per_example.splitter(graph)
    generator = torch.Generator(graph.loss.device).manual_seed(0)
    layers: dict[GradientEdge, _Layer] = {}
    for position in (key for key in curved if len(splitter.taps.get(key, ())) == 1):
        (tap,), (layout,) = splitter.taps[position], splitter.layouts[position]
        edge = GradientEdge(tap.output.node, tap.output.output_nr)
        shape = output_shape(edge.node, edge.output_nr)
        # An image has more outputs than its layer has weights, and nothing is gained.
        if shape is None or len(shape) > 3 or shape[layout.axis] % graph.size:
            continue
        rule = _rule(tap, layout, graph.size)
        layer = layers.get(edge) or _Layer(shape, {})
        if (factor := rule(random_signs(layer.shape, graph.loss, generator))) is not None:
            layer.rules[position] = rule
            layer.gain += float(factor.squared_norms().sum()) / math.prod(shape)
            layers[edge] = layer
    return layers


def _rule(tap: Tap, layout: Layout, size: int) -> Callable[[Tensor], Any]:
    return torch.no_grad()(lambda cotangent: tap.rule(cotangent, layout, size))


def _products(rule: Callable[[Tensor], Factor], a: Tensor, b: Tensor, entries: bool) -> Tensor:
    """Σ_z (Jᵀa)_z ⊙ (Jᵀb)_z, or terms with the same sum."""
    if not entries and (products := inner(rule(a), rule(b))) is not None:
        return products
    size = b.square().mean().sqrt()  # As a difference of squares.
    plus, minus = rule(size * a + b), rule(size * a - b)
    if entries:
        difference = plus.squares() - minus.squares()
    else:
        difference = plus.squared_norms() - minus.squared_norms()
    return difference / (4 * size) if size else difference

"""Per-example gradients from layer inputs and output gradients, where that is provably right."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgd_dynamics import torch_private
from sgd_dynamics.linalg import fixed_noise
from sgd_dynamics.objective.autograd import Gradients, pull
from sgd_dynamics.objective.chunking.chunks import Chunks
from sgd_dynamics.objective.chunking.graph import Graph
from sgd_dynamics.objective.data.layout import Layout, candidates
from sgd_dynamics.objective.layers.factored_gradients import Factor, Rows, summed
from sgd_dynamics.objective.layers.gradient_rules import Tap

T = TypeVar("T")
# Operations that may move examples about in a way that depends on the data.
_LAYOUTS = "layouts of layers"
_REORDERINGS = ("Index", "Gather", "Scatter", "Masked", "Pack", "Sort", "Take")


def covering_taps(graph: Graph) -> dict[int, list[Tap]]:
    """By position, the parameters that enter the loss only in places that a layer rule knows."""
    positions = {id(weight): position for position, weight in enumerate(graph.weights)}
    found = defaultdict(list)
    for tap in graph.taps:
        if tap.output.node in graph.uses:
            found[positions[id(tap.parameter)]].append(tap)
    return {
        position: taps
        for position, taps in found.items()
        if len(taps) == graph.uses[graph.weights[position].grad_fn]
        and all(graph.uses[tap.via] <= 1 for tap in taps)
    }


def _edges(taps: dict[int, list[Tap]]) -> list[GradientEdge]:
    """Each once, though a layer's weight and bias share theirs."""
    return list({tap.output: None for uses in taps.values() for tap in uses})


def _factor(
    taps: list[Tap], layouts: list[Layout], gradients: dict[GradientEdge, Tensor], n: int
) -> Factor | None:
    """None if a rule does not apply."""
    factors: list[Factor] = []
    for tap, layout in zip(taps, layouts, strict=True):
        if (gradient := gradients.get(tap.output)) is not None:
            fits = gradient.shape[layout.axis] % n == 0
            if (factor := tap.rule(gradient, layout, n) if fits else None) is None:
                return None
            if factors and isinstance(factor, Rows):  # too large to hold for every use
                factor = summed([factors.pop(), factor])
            factors.append(factor)
    return summed(factors)


def _reached(edges: list[GradientEdge], found: Gradients) -> dict[GradientEdge, Tensor]:
    pairs = zip(edges, found, strict=False)
    return {edge: gradient for edge, gradient in pairs if gradient is not None}


def checked_layouts(graph: Graph) -> dict[int, list[Layout]]:
    """The layers whose output has a part for each example that affects no other's loss.

    If so, then weighting the examples scales those parts' gradients, and changes nothing else.
    """
    taps = covering_taps(graph)
    edges = _edges(taps)
    noise = fixed_noise(graph.outputs)
    # Powers of two scale without rounding.
    steps = torch.arange(graph.size, device=graph.loss.device)
    weights = (2.0 ** (steps % 7) * (-1) ** steps).to(noise[0])
    found = pull(graph.outputs, noise, [*edges, *(graph.weights[position] for position in taps)])
    plain = _reached(edges, found)
    weighted = _reached(edges, pull(graph.outputs, graph.weigh(noise, weights), edges))
    by_edge = {
        edge: layout
        for edge, gradient in plain.items()
        if gradient.numel() and (layout := _scaling_layout(gradient, weighted[edge], weights))
    }
    checked = {}
    for (position, uses), total in zip(taps.items(), found[len(edges) :], strict=True):
        if total is not None and all(tap.output in by_edge for tap in uses):
            layouts = [by_edge[tap.output] for tap in uses]
            factor = _factor(uses, layouts, plain, graph.size)
            if _adds_up(factor, total, plain[uses[0].output], graph.size):
                checked[position] = layouts
    return checked


def _scaling_layout(plain: Tensor, weighted: Tensor, weights: Tensor) -> Layout | None:
    """The layout in which `weighted` is `plain` with each example's part times its weight."""
    # A GPU's kernels may add in another order each time.
    rounding = torch.finfo(plain.dtype).eps ** 0.75 * weighted.abs().max()
    for layout in candidates(plain, len(weights)):
        if (layout.scale(plain, weights) - weighted).abs().max() < rounding:
            return layout
    return None


def _adds_up(factor: Factor | None, total: Tensor, at_output: Tensor, n: int) -> bool:
    """Whether the layers are the parameter's only ways into the loss."""
    if factor is None:
        return False
    error = (factor.combine(total.new_ones(n)) - total.flatten()).norm()
    # Some gradients vanish, as that of the keys' bias in attention, and leave only rounding.
    return bool(error <= 1e-4 * (total.norm() + at_output.norm()))


class PerExample:
    """Splits backward passes into examples."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks = chunks

    @cached_property
    def _probe_layouts(self) -> dict[int, list[Layout]] | None:
        """None if what holds for the probe need not hold for every chunk."""
        probe, survey = self.chunks.probe, self.chunks.survey
        reorders = any(torch_private.node_name(n).startswith(_REORDERINGS) for n in probe.uses)
        if probe.size < 2 or reorders or not torch_private.node_names_hold():
            return None
        if (known := survey.findings.get(_LAYOUTS) or self.chunks.findings.get(_LAYOUTS)) is None:
            known = checked_layouts(probe)
        # A zero weight may hide a layer, or how it ties examples together, for the moment only.
        lasting = len(known) == len(probe.weights) and not survey.interacting
        (survey if lasting else self.chunks).findings[_LAYOUTS] = known
        return known

    def splitter(self, graph: Graph) -> "Splitter":
        known, graph = self._probe_layouts, graph.by_example()
        return Splitter(graph, checked_layouts(graph) if known is None else known)


class Splitter:
    """Splits one graph's backward passes."""

    def __init__(self, graph: Graph, layouts: dict[int, list[Layout]]) -> None:
        self.graph, self.layouts = graph, layouts
        covered = covering_taps(graph).items()
        self.taps = {key: taps for key, taps in covered if len(taps) == len(layouts.get(key, ()))}
        used = (key for key, weight in enumerate(graph.weights) if weight.grad_fn in graph.uses)
        self.others = [key for key in used if key not in self.taps]

    def split(
        self, roots: list[Tensor], cotangents: list[Tensor], use: Callable[[Factor], T]
    ) -> tuple[dict[int, T], dict[int, Tensor]]:
        """`use` of the per-example factors where a rule applies, and the summed gradient elsewhere.

        Each factor is used as it is made, since all together can be far larger than the graph.
        """
        graph, edges = self.graph, _edges(self.taps)
        found = pull(roots, cotangents, [*edges, *(graph.weights[key] for key in self.others)])
        gradients = _reached(edges, found)
        factors, refused = {}, []
        with torch.no_grad():
            for key, taps in self.taps.items():
                if any(tap.output in gradients for tap in taps):
                    factor = _factor(taps, self.layouts[key], gradients, graph.size)
                    if factor is None:
                        refused.append(key)
                    else:
                        factors[key] = use(factor)
        if refused:
            self.taps = {key: taps for key, taps in self.taps.items() if key not in refused}
            self.others += refused
            return self.split(roots, cotangents, use)
        rest = zip(self.others, found[len(edges) :], strict=True)
        return factors, {key: gradient for key, gradient in rest if gradient is not None}

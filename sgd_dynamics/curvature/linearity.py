"""Finds the parameters in which a model's outputs are not piecewise linear.

A ReLU network is piecewise linear in each weight matrix alone, so the Hessian's diagonal block for
that matrix is the Fisher matrix's. An operation that is not listed here counts as curved.
"""

import re
from graphlib import TopologicalSorter
from typing import Any

from sgd_dynamics.objective.autograd import node_uses
from sgd_dynamics.objective.chunking.graph import Graph

# Piecewise linear in all their inputs together.
_LINEAR = re.compile(
    r"(Add|Sub|Neg|Sum|Mean|Cat|Stack|Clone|Alias|ToCopy|View|UnsafeView|Reshape|ReshapeAlias|T"
    r"|Transpose|Permute|Expand|Squeeze|Unsqueeze|Slice|Select|ConstantPadNd|Embedding"
    r"|PiecewiseLinear|Relu|LeakyRelu|Hardtanh|(Adaptive)?(Avg|Max)Pool[123]D(WithIndices)?)"
    r"Backward\d*"
)
# Linear in each input while the others are fixed.
_PRODUCT = re.compile(r"(Mul|Mm|Bmm|Addmm|Addcmul|Bilinear|Convolution)Backward\d*")


def curved_parameters(graph: Graph) -> list[int]:
    """Their positions. Sets of parameters are held as the bits of an integer."""
    positions = range(len(graph.weights))
    if graph.penalized or graph.heads.derived:
        return list(positions)
    upstream: dict[Any, int] = {w.grad_fn: 1 << i for i, w in enumerate(graph.weights)}
    nodes = node_uses(graph.heads.tensors, stop=upstream).keys() - upstream.keys()
    inputs = {node: [child for child, _ in node.next_functions if child in nodes] for node in nodes}
    curved = 0
    for node in TopologicalSorter(inputs).static_order():
        seen = repeated = 0
        for child, _ in node.next_functions:
            parameters = upstream.get(child, 0)
            repeated |= seen & parameters
            seen |= parameters
        upstream[node] = seen
        if not _LINEAR.fullmatch(node.name()):
            curved |= repeated if _PRODUCT.fullmatch(node.name()) else seen
    return [position for position in positions if curved >> position & 1]

"""The one third derivative that the flows need."""

from collections.abc import Iterator

from torch import Tensor

from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.objective.autograd import Gradients, pull
from sgd_dynamics.objective.chunking.graph import Graph


def curvature_gradients(objective: Objective, vectors: Tensor, cross: bool = False) -> Tensor:
    """∇(uᵀHu) for each of the m rows u of `vectors` (m, d), with u held fixed: (m, d).

    With `cross`, ∇(u_iᵀHu_j) for all j ≤ i, in the order of `torch.tril_indices`.
    """
    count = len(vectors) * (len(vectors) + 1) // 2 if cross else len(vectors)
    with untouched(objective.device):
        chunks = objective.unfused().chunks
        parts = [chunks.snapshot.unflatten(row) for row in vectors.contiguous()]

        def gradients(graph: Graph, _: slice) -> Iterator[Gradients]:
            for i, first in enumerate(parts):
                product = pull(graph.pullback.gradient, first, graph.weights, differentiable=True)
                for second in parts[0 if cross else i : i + 1]:
                    yield pull(product, second, graph.weights)

        return objective.factor * chunks.total(gradients, count)

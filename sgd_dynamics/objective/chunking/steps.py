"""Single training steps: the loss of a batch, and the curvature along its own gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective.chunking.chunks import Chunks
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.random_streams import seed_noise


def pass_loss(snapshot: Snapshot, weights: list[Tensor], data: Any, draw: int | None) -> Tensor:
    """loss_fn of one collated batch, under that draw of the noise if there is any."""
    if draw is not None:
        seed_noise(snapshot.first_draw + draw, snapshot.device)
    data = snapshot.place(data)
    with snapshot.running(weights) as (program, _):
        return program.loss(*program.predict(data))


def step_curvatures(
    chunks: Chunks, batches: Sequence[Batch], factor: float, shift: Tensor | None
) -> Tensor:
    """The rows gᵀH_B g and ‖g‖² for `factor` times each batch's loss, with g = g_B + shift."""
    snapshot, steps = chunks.snapshot, [chunks.step(batch) for batch in batches]
    table = snapshot.theta.new_zeros(2, len(steps))
    for index in range(chunks.rank, len(steps), chunks.ranks):
        draws = enumerate(steps[index], index * len(steps[0]))
        graphs = [(chunks.build(part, draw), factor * share) for draw, (part, share) in draws]
        gradient = torch.zeros_like(snapshot.theta) if shift is None else shift.clone()
        for graph, share in graphs:
            gradient.add_(snapshot.flatten(graph.pullback.gradient), alpha=share)
        for graph, share in graphs:
            product = graph.hessian_product(snapshot.unflatten(gradient))
            table[0, index] += share * (gradient @ snapshot.flatten(product))
        table[1, index] = gradient @ gradient
    return chunks.reduce(table)

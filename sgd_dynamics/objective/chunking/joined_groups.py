"""Joins batches into one pass, and checks that joining or cutting them changes no output."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey, distance, rounding
from sgd_dynamics.objective.model.trial import revealing_weights
from sgd_dynamics.objective.random_streams import seed_noise


def side_by_side(groups: Sequence[Batch], pieces: Callable[[Batch], int]) -> list[Batch]:
    """Join neighbours of one size and shape, into as many `pieces` as all of them together need."""
    joined = []
    for size, alike in groupby(groups, key=lambda group: group.size):
        for run in merge(list(alike)):
            parts = run.cut(min(run.size // size, pieces(run)), unit=size)
            joined += [replace(part, groups=part.size // size) for part in parts]
    return joined


def same_outputs(
    snapshot: Snapshot, survey: Survey, cuts: Iterable[tuple[Batch, list[Batch]]]
) -> bool:
    """Whether each batch gives the outputs that its pieces give, each alone."""
    snapshot = snapshot.replaced(dropout=False)
    # Which example goes where depends on the very weights that are measured.
    routed = survey.routes and not survey.interacting
    weights = snapshot.weights() if routed else revealing_weights(snapshot)

    def outputs(batch: Batch) -> list[Tensor]:
        data = snapshot.place(batch.copy().data)
        seed_noise(0, snapshot.device)
        with snapshot.running(weights, survey.rules) as (program, mode), mode.grouped(batch.groups):
            return [tensor.detach() for tensor in tensors(program.predict(data))]

    def agrees(batch: Batch, pieces: list[Batch]) -> bool:
        together = outputs(batch)
        layouts = survey.layouts_in(together, batch.size)
        alone = zip(*map(outputs, pieces), strict=True)
        for layout, whole, parts in zip(layouts, together, alone, strict=True):
            if layout is None:
                ours, theirs = whole.expand(len(parts), *whole.shape), torch.stack(parts)
            else:
                ours = layout.split(whole, batch.size)
                pairs = zip(parts, pieces, strict=True)
                theirs = torch.cat([layout.split(part, piece.size) for part, piece in pairs])
            comparable = ours.shape == theirs.shape and not ours.isnan().any()
            if not comparable or distance(theirs, ours) > rounding(snapshot):
                return False
        return any(layouts)

    try:
        with torch.set_grad_enabled(survey.differentiates):
            return all(agrees(batch, pieces) for batch, pieces in cuts)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False

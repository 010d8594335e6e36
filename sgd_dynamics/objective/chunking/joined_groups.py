"""Puts several of batch norm's groups into one pass, where that changes no output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.isolation import seed_streams
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey, distance, revealing_weights, rounding


def side_by_side(groups: Sequence[Batch], pieces: Callable[[Batch], int]) -> list[Batch]:
    """Join neighbours of one size and shape, into as many `pieces` as all of them together need."""
    joined = []
    for size, alike in groupby(groups, key=lambda group: group.size):
        for run in merge(list(alike)):
            parts = run.cut(min(run.size // size, pieces(run)), unit=size)
            joined += [replace(part, groups=part.size // size) for part in parts]
    return joined


def keep_apart(snapshot: Snapshot, survey: Survey, batches: Sequence[Batch]) -> bool:
    """Whether every group of these has the outputs that it has alone.

    All are tried, since what ties examples together may depend on the data, as padding does.
    """
    weights = revealing_weights(snapshot)

    def outputs(batch: Batch) -> list[Tensor]:
        data = snapshot.place(batch.copy().data)
        seed_streams(0, snapshot.device)
        with snapshot.installed(weights, survey.rules) as mode, mode.grouped(batch.groups):
            return tensors(snapshot.predict(data))

    def agrees(batch: Batch) -> bool:
        together, size = outputs(batch), batch.size // batch.groups
        layouts = survey.layouts_in(together, batch.size)
        alone = zip(*map(outputs, batch.split(size)), strict=True)
        for layout, whole, parts in zip(layouts, together, alone, strict=True):
            if layout is None:
                ours, theirs = whole.expand(len(parts), *whole.shape), torch.stack(parts)
            else:
                ours = layout.split(whole, batch.size)
                theirs = torch.cat([layout.split(part, size) for part in parts])
            comparable = ours.shape == theirs.shape and not ours.isnan().any()
            if not comparable or distance(theirs, ours) > rounding(snapshot):
                return False
        return any(layouts)

    try:
        with torch.no_grad():
            return all(agrees(batch) for batch in batches if batch.groups > 1)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False

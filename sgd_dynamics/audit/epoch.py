"""One pass over a loader at fixed weights, summed up as it goes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sgd_dynamics.audit.buffer import enough_buffer
from sgd_dynamics.audit.gradients import Gradients
from sgd_dynamics.audit.ranks import Ranks
from sgd_dynamics.audit.reading import Reader
from sgd_dynamics.audit.repeats import Census, Ids, find_repeats, fingerprints
from sgd_dynamics.audit.result import BUFFER_TARGET, OrderAudit, judged_window
from sgd_dynamics.audit.windows import Windows, effective_rank
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.progress import progress_bar

STREAM_BATCHES = 10_000
FEWEST_BATCHES = 4
_TIMELINE, _BLOCKS = 256, 32


def audit_epoch(
    reader: Reader,
    objective_of: Callable[[Any], Objective],
    asked: list[int],
    batches: int | None,
    ids: Ids | None,
    ranks: Ranks,
    seed: int,
) -> OrderAudit:
    """The audit of the reader's next epoch. `objective_of` is given the first batch."""
    length = STREAM_BATCHES if reader.length is None else reader.length
    wanted = batches or length
    limit = min(ranks.gather(min(wanted, reader.length or wanted)))
    _check_length(limit, asked)
    epoch = reader.batches()
    if (batch := _next(epoch, ranks)) is None:
        raise ValueError("The loader gave no batches. Check the data set and its sampler.")
    objective = objective_of(batch.data)
    gradients, census = Gradients(objective, batch, ranks, seed), Census()
    tallies = {
        width: Windows(width, gradients.dim, _TIMELINE if width == 1 else _BLOCKS)
        for width in {*_default_windows(limit), *asked}
    }
    origin, steps, last_size = np.zeros(0), 0, 0
    with progress_bar("Auditing", reader.length and limit, delay=2.0) as advance:
        while batch is not None and steps < limit:
            census.add(fingerprints(batch, ids))
            step = gradients.step(batch)
            # Squares about a point near g lose no digits when g dwarfs the noise.
            origin = origin if steps else step.mean
            row = Windows.row_of(step._replace(mean=step.mean - origin))
            for tally in tallies.values():
                tally.add(row)
            steps, last_size, batch = steps + 1, step.size, _next(epoch, ranks)
            advance()
    del epoch  # ends its workers
    _check_length(steps, asked)

    n, mean, within = tallies[1].moments()
    batch_size = (n - last_size) / (steps - 1)  # The last batch may be short.
    trace = Estimate(within)
    if gradients.pool:
        trace = gradients.pooled_trace(n, round(batch_size / ranks.size), steps)
    if not trace.value > (10 * torch.finfo(objective.dtype).eps) ** 2 * (origin @ origin):
        raise ValueError(
            "Every example has the same gradient at these weights, so no order differs from "
            "another. Check that the loss depends on the batch."
        )
    cell, gram = tallies[1].timeline()
    rank, doubling = effective_rank(gram), _default_windows(steps)

    def ratio(width: int) -> Estimate:
        found = tallies[width].ratio(n, mean, trace, rank)
        # Folding changes a uniform order's windows and its examples alike.
        folding = gradients.folding_error * (found.value - 1)
        return Estimate(found.value, math.hypot(found.stderr, folding))

    audit = OrderAudit(
        variance_ratio={width: ratio(width) for width in asked or doubling},
        curve={width: ratio(width) for width in doubling},
        batch_size=batch_size,
        batches=steps,
        examples=n,
        whole_epoch=batch is None,
        buffer=0,
        repeats=find_repeats(census, reader, ids, steps, ranks),
    )
    if audit.judged[1].value <= BUFFER_TARGET:
        return audit
    window = judged_window(doubling) * batch_size
    return replace(audit, buffer=enough_buffer(gram / trace.value, cell, window, BUFFER_TARGET))


def _next(epoch: Iterator[Batch], ranks: Ranks) -> Batch | None:
    """The next batch, while every rank has one."""
    batch = next(epoch, None)
    return batch if ranks.all(batch is not None) else None


def _default_windows(steps: int) -> list[int]:
    return [2**power for power in range((steps // 4).bit_length())]


def _check_length(steps: int, asked: list[int]) -> None:
    if steps < FEWEST_BATCHES:
        raise ValueError(
            f"The audit needs at least {FEWEST_BATCHES} batches, but the loader gives {steps}. "
            "Use a smaller batch size or more data."
        )
    if asked and 2 * max(asked) > steps:
        raise ValueError(
            f"A window of {max(asked)} batches must fit twice in the {steps:,} that are read. "
            f"Choose windows of at most {steps // 2}."
        )

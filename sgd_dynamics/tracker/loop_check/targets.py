"""Whether the batch that gave the loop's gradient holds, beside our inputs, our targets too.

A loop that changes its targets holds the changed ones, and loss_fn fits it perfectly on those.
"""

import math

import torch
from torch import Tensor

from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data.loader import GIVEN_BATCHES
from sgd_dynamics.objective.data.trees import equal, tensors, with_tensors
from sgd_dynamics.samplers import Incremental
from sgd_dynamics.tracker.loop_check.evidence import NOTICEABLE, Evidence
from sgd_dynamics.tracker.loop_check.gradients import Fit
from sgd_dynamics.tracker.loop_check.index import index_of

_FIXED = Incremental.name, GIVEN_BATCHES, "full-batch"  # The loop takes our very batches.


def compare(step: Evidence) -> None:
    """Put our tensors into the `matched` batch, and fill in the findings if that matters."""
    examples, theirs = step.loss.data.examples, tensors(step.matched)
    if examples.augmented or depend_on_the_batch(examples):
        return
    if index_of(examples).column is not None:
        ours, rows = _with_our_rows(theirs, examples)
    elif examples.mixed:
        return
    else:
        alike = [g for g in step.loss.groups if equal(tensors(g.data)[0], theirs[0])]
        whole = len(examples) >= examples.population and step.last is step.portions[0]
        step.findings.altered = whole and not alike and step.loss.setting().scheme in _FIXED
        if len(alike) != 1 or equal(ours := tensors(alike[0].data), theirs):
            return
        rows = alike[0].size
    if not rows:
        return
    matched = step.trials[-1]
    trial = step.replay.trial(with_tensors(step.matched, ours))
    fit = Fit.of(matched.loss, matched.gradient, trial)
    if fit.distance < 100 * NOTICEABLE and math.isclose(fit.factor, 1, rel_tol=1e-3):
        return
    given = [t for call in step.calls for t in tensors(call.inputs)] if step.calls else theirs[:-1]
    changed = [a for a, b in zip(theirs, ours, strict=True) if not equal(a, b)]
    # An input beside that which identifies the examples may be augmented.
    if any(t.is_floating_point() and equal(t, other) for t in changed for other in given):
        step.findings.altered = True
    else:
        step.findings.retargeted = rows


def depend_on_the_batch(examples: Examples) -> bool:
    """As targets do that `prepare` or the collator whitens."""
    if not (examples.mixed and examples.recollated):
        return False
    pairs = zip(*(tensors(batch.data) for batch in examples.recollated), strict=False)
    return any(a.shape == b.shape and not equal(a, b) for a, b in pairs)


def is_no_chance(changed: int, rows: int, examples: Examples) -> bool:
    """Of so many `rows`. An example that we lack may have the inputs of one of ours."""
    if len(examples) >= examples.population:
        return changed > 0
    # More such twins than this would have shown among our own examples.
    return changed > 2 + 4 * (3 + len(index_of(examples).twins)) * rows / len(examples)


def _with_our_rows(theirs: list[Tensor], examples: Examples) -> tuple[list[Tensor], int]:
    """A batch's tensors with ours in the rows that we know, and how many of those were others."""
    index, parts = index_of(examples), [t.detach().cpu() for t in theirs]
    key = parts[index.column or 0]
    if not (key.dim() and index.may_hold(key, len(key))):
        return theirs, 0
    known = {row: place for row, place in enumerate(index.places(key)) if place is not None}
    if index.share == 1 and len(known) < len(key):  # Mixup changes both.
        return theirs, 0
    if not (known := {row: place for row, place in known.items() if place not in index.twins}):
        return theirs, 0
    rows, places = (torch.tensor(list(one), device="cpu") for one in (known, known.values()))
    ours = tensors(examples.take(places).batches[0].data)
    if not equal(ours[index.column or 0], key[rows]):
        return theirs, 0
    differs = torch.zeros(len(rows), dtype=torch.bool, device="cpu")
    for column, (part, own) in enumerate(zip(parts, ours, strict=True)):
        if part.shape == (len(key), *own.shape[1:]):
            same = torch.isclose(part[rows], own.to(part), equal_nan=True)
            differs |= ~same.reshape(len(rows), -1).all(1)
            parts[column] = part.index_copy(0, rows, own.to(part))
    return parts, int(differs.sum())

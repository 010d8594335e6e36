"""Guesses at the loop's own batch. A guess counts only once its gradient is the loop's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.trees import map_leaves, tensors, with_tensors
from sgd_dynamics.tracker.data import TrainingData
from sgd_dynamics.tracker.loop_check.witness import Portion, as_bytes

MOST_GUESSES = 12
EXPECTED_ROWS = 16  # of ours in one of the loop's batches, for their absence to mean something


def from_variables(portion: Portion, ours: Batch, largest: int, by_rows: bool) -> list[Any]:
    """Batches shaped as `ours`, from the model's inputs and what the loop's variables held.

    They have as many rows as the model was given, if its input is `by_rows`, or up to `largest`.
    """
    calls = portion.calls
    held = [*(calls[0].variables if calls else ()), *portion.variables]
    given = [tensor for call in calls for tensor in tensors(call.inputs)]
    loose = [item for item in held if isinstance(item, Tensor)]
    slots = tensors(ours.data)
    rows = calls[0].rows if calls and by_rows else None

    def fits(tensor: Any, slot: Tensor) -> bool:
        if not isinstance(tensor, Tensor) or tensor.dim() != slot.dim() or tensor.requires_grad:
            return False
        sized = not ours.divisible or (len(tensor) == rows if rows else len(tensor) <= largest)
        return sized and tensor.is_floating_point() == slot.is_floating_point()

    def pool(slot: Tensor) -> list[Tensor]:
        """Those of the slot's own shape come first, and of equal tensors only one."""
        fitting = {as_bytes(t): t for t in (*given, *loose) if fits(t, slot) and not t.is_sparse}
        return sorted(fitting.values(), key=lambda tensor: tensor.shape[1:] != slot.shape[1:])

    whole = [parts for item in held if (parts := _unpacked(item, ours.data))]
    whole = [parts for parts in whole if all(map(fits, parts, slots))]
    guesses = itertools.chain(whole, _combinations(list(map(pool, slots)), ours.divisible))
    return [
        with_tensors(ours.data, list(parts)) for parts in itertools.islice(guesses, MOST_GUESSES)
    ]


def _unpacked(item: Any, template: Any) -> list[Any] | None:
    """What `item` holds in the places of the template's tensors, if it is built like that."""
    if isinstance(item, Tensor) != isinstance(template, Tensor):
        return None
    pairs: list[tuple[Any, Any]] = []
    try:
        map_leaves(lambda *pair: pairs.append(pair), template, item)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return [theirs for ours, theirs in pairs if isinstance(ours, Tensor)]


def _combinations(pools: list[list[Tensor]], same_rows: bool) -> Iterator[Sequence[Tensor]]:
    """One tensor from each pool, the likeliest first."""
    places = itertools.product(*(range(min(len(pool), 5)) for pool in pools))
    for place in sorted(itertools.islice(places, 4096), key=sum):
        parts = [pool[index] for pool, index in zip(pools, place, strict=True)]
        if not same_rows or len(set(map(len, parts))) == 1:
            yield parts


def among(data: TrainingData, portion: Portion, reach: int) -> Any:
    """Our copy of the batch, if the model's first input is rows of our examples as they stand.

    If only some are among the measured ones, `reach` times as many are read.
    """
    given = [t for t in tensors(portion.calls[0].inputs) if t.dim()] if portion.calls else []
    if not given or not given[0].numel():
        return None
    examples = data.examples
    places = _places_in(examples, given[0])
    if None in places and any(place is not None for place in places):
        examples = data.pool(reach * len(examples))
        places = _places_in(examples, given[0])
    return None if None in places else examples.take(torch.tensor(places)).batches[0].data


def holds_ours(data: TrainingData, items: Sequence[Any], rows: int) -> bool | None:
    """Whether any of these tensors has a row of our inputs. None if none need have one."""
    runs, n = merge(data.examples.batches), data.examples.population
    if len(runs) > 1 or not runs[0].divisible or rows * runs[0].size < EXPECTED_ROWS * n:
        return None
    column = tensors(runs[0].data)[0]
    kind = column.dtype, (rows, *column.shape[1:])
    alike = [t for t in tensors(list(items)) if (t.dtype, t.shape) == kind and not t.is_sparse]
    keys = set(row_keys(column)) if alike else set()
    return any(not keys.isdisjoint(row_keys(tensor)) for tensor in alike) if alike else None


def _places_in(examples: Examples, inputs: Tensor) -> list[int | None]:
    """For each row of `inputs`, the one example that holds exactly that row."""
    runs = merge(examples.batches)
    if len(runs) == 1 and runs[0].divisible:
        for column in tensors(runs[0].data):
            if column.dtype != inputs.dtype or column.shape[1:] != inputs.shape[1:]:
                continue
            index = {key: place for place, key in enumerate(row_keys(column))}
            places = [index.get(key) for key in row_keys(inputs)]
            # Where inputs repeat, they do not tell their targets.
            if len(index) == len(column) and any(place is not None for place in places):
                return places
    return [None] * len(inputs)


def row_keys(tensor: Tensor) -> Iterator[int]:
    data = as_bytes(tensor)
    width = max(1, len(data) // len(tensor))
    return (hash(data[start : start + width]) for start in range(0, len(data), width))

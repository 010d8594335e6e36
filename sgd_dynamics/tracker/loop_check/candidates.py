"""Guesses at the loop's own batch. A guess counts only once its gradient is the loop's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import map_leaves, tensors, with_tensors
from sgd_dynamics.tracker.data import TrainingData
from sgd_dynamics.tracker.loop_check.calls import Portion, as_bytes
from sgd_dynamics.tracker.loop_check.index import index_of

MOST_GUESSES = 12
VOUCHING_ROWS = 8  # So many targets do not agree by chance.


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
        alike = (t for t in (*given, *loose) if fits(t, slot) and t.layout == slot.layout)
        fitting = {as_bytes(tensor): tensor for tensor in alike}
        return sorted(fitting.values(), key=lambda tensor: tensor.shape[1:] != slot.shape[1:])

    whole = [parts for item in held if (parts := unpacked(item, ours.data))]
    whole = [parts for parts in whole if all(map(fits, parts, slots))]
    guesses = itertools.chain(whole, _combinations(list(map(pool, slots)), ours.divisible))
    return [
        with_tensors(ours.data, list(parts)) for parts in itertools.islice(guesses, MOST_GUESSES)
    ]


def unpacked(item: Any, template: Any) -> list[Any] | None:
    """What `item` holds in the places of the template's tensors, if it is built like that."""
    pairs: list[tuple[Any, Any]] = []
    try:
        map_leaves(lambda *pair: pairs.append(pair), template, item)
    except TypeError:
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
    """Our copy of the batch, if the model's first input is rows of our examples as they stand."""
    examples, places = _looked_up(data, portion, reach)
    known = [place for place in places if place is not None]
    whole = known and len(known) == len(places)
    return examples.take(torch.tensor(known)).batches[0].data if whole else None


def vouched(data: TrainingData, portion: Portion, reach: int, guesses: Sequence[Any]) -> Any:
    """A guess that agrees in all its tensors with our copies of those rows that we have."""
    examples, places = _looked_up(data, portion, reach)
    rows = [row for row, place in enumerate(places) if place is not None]
    if len(rows) < VOUCHING_ROWS:
        return None
    ours = tensors(examples.take(torch.tensor([places[row] for row in rows])).batches[0].data)

    def agrees(theirs: Tensor, own: Tensor) -> bool:
        return len(theirs) == len(places) and as_bytes(theirs[rows]) == as_bytes(own)

    return next((guess for guess in guesses if all(map(agrees, tensors(guess), ours))), None)


def _looked_up(
    data: TrainingData, portion: Portion, reach: int
) -> tuple[Examples, list[int | None]]:
    """Examples, and the one among them that holds each row of the model's input.

    If only some are among the measured ones, `reach` times as many are read.
    """
    given = tensors(portion.calls[0].inputs) if portion.calls else []

    def places_in(examples: Examples) -> list[int | None]:
        index = index_of(examples)
        alike = [t for t in given if t.dim() and index.may_hold(t, len(t))]
        # Where inputs repeat, they do not tell their targets.
        return max(
            (list(index.places(t)) for t in alike if not index.twins), key=_known, default=[]
        )

    examples = data.examples
    if 0 < _known(places := places_in(examples)) < len(places):
        examples = data.pool(reach * len(examples))
        places = places_in(examples)
    return examples, places


def _known(places: list[int | None]) -> int:
    return len(places) - places.count(None)

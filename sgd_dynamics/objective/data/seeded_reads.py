"""Runs the user's data code on a private copy, with random streams that start afresh."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from sgd_dynamics.objective.data.private import Copier
from sgd_dynamics.objective.data.read_only import SharedWrite
from sgd_dynamics.objective.isolation import seed_streams, untouched
from sgd_dynamics.objective.model.class_state import copy_class_state, standing_in
from sgd_dynamics.objective.own_streams import Stream, reseed
from sgd_dynamics.seeds import derive_seed

R = TypeVar("R")


def on_copy(
    original: Any,
    use: Callable[[Any, "Seeder"], R],
    device: torch.device | None = None,
    keep: Iterable[object] = (),
) -> R:
    """`use(a copy of original, seeder)`, after which no random stream has moved."""

    def attempt(copier: Copier) -> R:
        twin = copier(original)
        with standing_in(*copy_class_state(copier)), untouched(device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            with copier.read_only:
                return use(twin, Seeder(copier.streams, device))

    try:
        return attempt(Copier(keep))
    except SharedWrite:
        pass
    except ValueError as error:
        if "read-only" not in str(error):
            raise
    return attempt(Copier(keep, arrays=True))  # It writes to its arrays, so it needs its own.


class Seeder:
    """Seeds the global random streams and a copy's own, so that a read gives the same each time."""

    def __init__(self, streams: list[Stream], device: torch.device | None) -> None:
        self._streams, self._device = streams, device

    def __call__(self, seed: int, *place: int, own: bool = True) -> None:
        seed_streams(derive_seed(seed, *place), self._device)
        for index, stream in enumerate(self._streams if own else ()):
            reseed(stream, derive_seed(seed, *place, index))

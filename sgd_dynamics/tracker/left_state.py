"""The model, the loss and the data set as the latest step left them, apart from the weights.

A run's last step is known to be the last only on closing. By then an evaluation may have switched
a flag, the loss's reduction or the data's split, and the values would be those of another function.
"""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from sgd_dynamics import torch_private
from sgd_dynamics.tracker.flips import Flips
from sgd_dynamics.tracker.last_step import LastStep
from sgd_dynamics.tracker.loop_check.fingerprint import Fingerprints
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.places import ROUNDING, TABLES, Places, stand_in
from sgd_dynamics.tracker.renewals import Renewals

_DELETED = LookupError, AttributeError, ValueError  # Reading a deleted variable raises these.


class _Kept(NamedTuple):
    """What lay in each kind of place, the next hook's id, and the context variables."""

    contents: dict[Any, list[Any]]
    next_hook: int
    context: contextvars.Context


def _read(places: Places) -> _Kept | None:
    with suppress(*_DELETED):
        contents = {kind: list(map(kind.read, found)) for kind, found in places.found.items()}
        return _Kept(contents, RemovableHandle.next_id, contextvars.copy_context())
    return None


class LeftState:
    """Keeps shallow copies, so that a step costs microseconds."""

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._enabled = loss, enabled
        self._places: Places | None = None
        self._kept: _Kept | None = None
        self._others: list[LastStep | Renewals] = []
        self._data = Renewals([])

    def note(self, search: bool, flips: Flips | None) -> None:
        """Call it after each step. With `search`, it finds anew where the state lies."""
        if not self._enabled:
            return
        before, self._kept = self._kept, _read(self._places) if self._places else None
        if flips and self._places and before and self._kept:
            flips.see(self._places, before.contents, self._kept.contents)
        if search or self._places is None:
            self._places = Places(self._loss)
            self._watch(self._places)
            self._kept = _read(self._places)
        for others in (*self._others, self._data):
            others.note()

    def within(self, measure: Callable[[bool], None]) -> None:
        """Call it in that state, only once. It is given False if the model was rebuilt since."""
        places, kept = self._places, self._kept
        self._places = self._kept = None
        # Old buffers would not fit a model that has been moved or cast.
        if places is None or kept is None or places.was_moved:
            return measure(True)
        tables = list(zip(places.found[TABLES], kept.contents[TABLES], strict=True))
        with ExitStack() as stack:
            for table, _ in tables:
                stack.callback(TABLES.write, table, table.copy())
            for table, old in tables:
                places.unmerge(table, old, stack)
            if any(places.is_rebuilt(*pair) for pair in tables):
                return measure(False)
            for kind, found in places.found.items():
                for place, old in zip(found, kept.contents[kind], strict=True):
                    with suppress(*_DELETED):
                        stand_in(kind, place, old, stack)
            for hooks in (h for _, old in tables for h in torch_private.hook_tables(old)):
                earlier = {key: hook for key, hook in hooks.items() if key < kept.next_hook}
                stand_in(TABLES, hooks, earlier, stack)
            return kept.context.run(lambda: measure(self._is_intact(places)))

    def _watch(self, places: Places) -> None:
        """Networks' matrices are watched by value, since `.data` hides that they are written to."""
        tensors = [one for one in places.others if isinstance(one, Tensor)]
        matrices = [one for one in tensors if one.dim() > 1 and one.is_floating_point()]
        kinds = ([one for one in matrices if type(one) is kind] for kind in (Parameter, Tensor))
        rest = (one for one in places.others if not isinstance(one, Parameter))
        self._others = [*map(LastStep, filter(None, kinds)), Renewals(rest)]
        self._data = Renewals(places.data)

    def _is_intact(self, places: Places) -> bool:
        with suppress(Exception):  # The measurement says why the data cannot be read.
            if self._data.moved() and not self._loss.data.is_current():
                return False
        return not self._reads_what_has_moved(places)

    def _reads_what_has_moved(self, places: Places) -> bool:
        """Longer arrays cannot be put back. A teacher that moves at every step has not `moved`."""
        if not (moved := [array for others in self._others for array in others.moved()]):
            return False
        with ExitStack() as stack, suppress(Exception):
            fingerprints = Fingerprints(self._loss)
            before = fingerprints.take()
            for array in moved:
                places.disturb(array, stack)
            return not (fingerprints.take() - before).norm() <= ROUNDING * before.norm()
        return True

"""Finds a setting that the loop turns on and off again, such as a flag for a rare penalty.

It may begin at any step, so the state that each step leaves is compared with the step before's. A
schedule moves on instead, or stays for longer. Only what changes the loss's gradient counts.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sgd_dynamics.tracker.loop_check.fingerprint import HARMLESS, Fingerprints
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.places import LONGEST, SEQUENCES, SLOTS, TABLES, Kind, Places, stand_in

SHORT = 4  # steps, after which a setting is back
TIMES = 2  # that this must have mattered
_PLAIN = int, float, str, type(None), np.generic, nn.Module

Contents = Mapping[Kind, list[Any]]


class _Change(NamedTuple):
    """The setting `key` went from `old` to `new`. Writing `contents` to its place undoes that."""

    key: tuple[int, Any]
    old: Any
    new: Any
    kind: Kind
    place: Any
    contents: Any


class Flips:
    def __init__(self, loss: LoopLoss) -> None:
        self._loss, self._step, self._times = loss, 0, 0
        self._left: dict[tuple[int, Any], list[tuple[int, Any]]] = {}  # when, and which value
        self._harmless_at: dict[tuple[int, Any], int] = {}

    @property
    def found(self) -> bool:
        return self._times >= TIMES

    def see(self, places: Places, before: Contents, now: Contents) -> None:
        """With what lay in these places after two steps in a row."""
        self._step += 1
        changes = () if self.found else _changes(places, before, now)
        back = [change for change in changes if self._is_back(change)]
        # One that did not matter is tried again once the run is twice as long.
        if any(self._step > 2 * self._harmless_at.get(change.key, 0) for change in back):
            if self._matter(back):
                self._times += 1
            else:
                self._harmless_at |= {change.key: self._step for change in back}

    def _is_back(self, change: _Change) -> bool:
        recent = [one for one in self._left.get(change.key, ()) if one[0] >= self._step - SHORT]
        self._left[change.key] = [*recent, (self._step, change.old)]
        return any(not _differ(value, change.new) for _, value in recent)

    def _matter(self, changes: list[_Change]) -> bool:
        with suppress(Exception), ExitStack() as stack:  # The earlier value may fit no batch now.
            take = Fingerprints(self._loss).take
            now, again = take(), take()
            for one in changes:
                contents = one.place | one.contents if one.kind is TABLES else one.contents
                stand_in(one.kind, one.place, contents, stack)
            unseeded = (again - now).norm()
            return bool((take() - now).norm() > HARMLESS * now.norm() + 10 * unseeded)
        return False


def _changes(places: Places, before: Contents, now: Contents) -> Iterator[_Change]:
    for table, old, new in zip(places.found[TABLES], before[TABLES], now[TABLES], strict=True):
        if not all(map(is_, old.values(), new.values())):
            for name in (name for name in old if name in new and _differ(old[name], new[name])):
                undo = {name: old[name]}
                yield _Change((id(table), name), old[name], new[name], TABLES, table, undo)
    for kind in (SLOTS, SEQUENCES):
        contents = before.get(kind, ()), now.get(kind, ())
        for place, old, new in zip(places.found.get(kind, ()), *contents, strict=True):
            if _differ(old, new):
                key = (id(place.owner), place.name) if kind is SLOTS else (id(place), None)
                yield _Change(key, old, new, kind, place, old)


def _differ(old: Any, new: Any) -> bool:
    if old is new or not (_is_plain(old) and _is_plain(new)):
        return False
    return isinstance(old, _PLAIN) != isinstance(new, _PLAIN) or old != new


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= LONGEST and all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN)

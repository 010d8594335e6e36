"""The state that a copied object shares with its original: that of its class.

Classes are not copied. So their attributes, and the variables that their methods name, are frozen
beside the objects, and stand in for the user's own for the length of a pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from inspect import unwrap
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from sgd_dynamics.objective.model.caches import CACHED
from sgd_dynamics.objective.model.copying import Copier, code_names, is_library


class Slot(NamedTuple):
    """An attribute, as of a class, a Python module or a closure's cell, or a function's global."""

    owner: object
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, FunctionType):
            return self.owner.__globals__[self.name]
        if isinstance(self.owner, type):
            return vars(self.owner)[self.name]
        return getattr(self.owner, self.name)

    def set(self, value: Any) -> None:
        if self.get() is value:
            return
        if isinstance(self.owner, FunctionType):
            self.owner.__globals__[self.name] = value
        else:
            setattr(self.owner, self.name, value)


def copy_class_state(copier: Copier) -> tuple[list[Slot], list[Any]]:
    """For all that `copier` has met, and for what that leads to: the slots, and their copies."""
    copies: dict[tuple[int, str], tuple[Slot, Any]] = {}
    known = None
    while known != (known := (len(copier.kinds), len(copier.attributes))):
        for slot in [slot for kind in copier.kinds for slot in _slots(kind, copier.attributes)]:
            with suppress(ValueError):  # the cell is empty
                copies[id(slot.owner), slot.name] = slot, copier(slot.get())
    return [slot for slot, _ in copies.values()], [value for _, value in copies.values()]


def _slots(kind: type | ModuleType, attributes: set[str]) -> Iterator[Slot]:
    """Those that code may reach. `attributes`, the names it uses, grow with each method."""
    if isinstance(kind, ModuleType):
        if not is_library(kind.__name__):
            yield from (Slot(kind, name) for name in attributes & vars(kind).keys())
        return
    for base in kind.__mro__:
        if not (is_library(base.__module__) or issubclass(base, Enum)):
            yield from _own_slots(base, attributes)


def _own_slots(kind: type, attributes: set[str]) -> Iterator[Slot]:
    for name, item in vars(kind).items():
        special = name.startswith("__") and name != "__init__"
        method = getattr(item, "fget", item) if hasattr(item, "__get__") else None
        method = unwrap(method) if method is not None else None
        if isinstance(method, FunctionType) and (special or name in attributes):
            used, named = code_names(method.__code__)
            attributes |= used
            yield from (Slot(method, key) for key in named & method.__globals__.keys())
            yield from (Slot(cell, "cell_contents") for cell in method.__closure__ or ())
            if isinstance(getattr(item, "__func__", item), CACHED):
                yield Slot(kind, name)
        elif method is None and name in attributes and not special:
            yield Slot(kind, name)


@contextmanager
def standing_in(slots: Sequence[Slot], values: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for slot, value in zip(slots, values, strict=True):
            stack.callback(slot.set, slot.get())
            slot.set(value)
        yield

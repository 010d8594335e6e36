"""The model, the loss and the data set as the latest step left them, apart from the weights.

A run's last step is known to be the last only on closing. By then an evaluation may have switched
a flag, the loss's reduction or the data's split, and the values would be those of another function.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from sgd_dynamics.objective import plain_module
from sgd_dynamics.objective.model.class_state import Slot, copy_class_state, standing_in
from sgd_dynamics.objective.model.copying import Copier, code_names, is_library
from sgd_dynamics.tracker.loop_loss import LoopLoss

# A longer container holds data. So does a larger tensor, or it is too costly to copy at each step.
LONGEST, MOST_TENSORS = 64, 8


class LeftState:
    """Keeps shallow copies, so that a step costs microseconds."""

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._enabled = loss, enabled
        self._found: _Finder | None = None
        self._kept: tuple[list[dict[Any, Any]], list[Any], list[Tensor]] | None = None

    def note(self, search: bool) -> None:
        """Call it after each step. With `search`, it first finds anew where the state lies."""
        if not self._enabled:
            return
        if search or self._found is None:
            loss = self._loss
            self._found = _Finder(
                (plain_module(loss.model), *loss.given, *loss.sources), loss.weights
            )
        found, self._kept = self._found, None
        with suppress(LookupError, AttributeError, ValueError):  # A variable has been deleted.
            values = [slot.get() for slot in found.slots]
            tensors = [tensor.detach().clone() for tensor in found.tensors]
            self._kept = list(map(dict.copy, found.tables)), values, tensors

    @contextmanager
    def restored(self) -> Iterator[bool]:
        """For the length of the block, and only once. False if the model has been rebuilt since."""
        found, kept = self._found, self._kept
        self._found = self._kept = None
        # Old buffers would not fit a model that has been moved or cast.
        if found is None or kept is None or found.was_moved:
            yield True
            return
        tables = list(zip(found.tables, kept[0], strict=True))
        if any(id(now) in found.of_weights and now.keys() != old.keys() for now, old in tables):
            yield False
            return
        with ExitStack() as stack:
            with suppress(LookupError, AttributeError, ValueError):
                stack.enter_context(standing_in(found.slots, kept[1]))
            for table, old in tables:
                stack.callback(_fill, table, table.copy())
                _fill(table, old)
            for tensor, values in zip(found.tensors, kept[2], strict=True):
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = values
            yield True


def _fill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    if list(table) != list(contents):  # The order of a model's modules counts.
        table.clear()
    table.update(contents)


class _Finder(Copier):
    """Goes where a copy would, and lists the `tables`, `slots` and small `tensors` on its way."""

    def __init__(self, roots: Sequence[Any], weights: Sequence[Tensor]) -> None:
        super().__init__(lambda tensor: tensor, {id(weight): weight for weight in weights})
        self._weight, self._kind = weights[0], (weights[0].device, weights[0].dtype)
        self.tables: list[dict[Any, Any]] = []
        self.slots: list[Slot] = []
        self.tensors: list[Tensor] = []
        self.of_weights: set[int] = set()  # the ids of the tables that hold parameters
        self(roots)
        slots = copy_class_state(self)[0]
        self.slots += slots

    @property
    def was_moved(self) -> bool:
        return (self._weight.device, self._weight.dtype) != self._kind

    def _copy(self, item: Any) -> Any:
        small = type(item) is Tensor and not item.is_nested and item.numel() <= LONGEST
        if small and item.is_leaf and not item.is_inference() and len(self.tensors) < MOST_TENSORS:
            self.tensors.append(item)
        opaque = isinstance(item, np.ndarray | torch.jit.ScriptModule)
        opaque = opaque or (isinstance(item, tuple) and len(item) > LONGEST)
        return item if opaque else super()._copy(item)

    def _container(self, item: Any) -> Any:
        values = item.values() if isinstance(item, dict) else item
        if len(item) > LONGEST and not isinstance(next(iter(values)), nn.Module):
            return item
        if type(item) is dict:
            self.tables.append(item)
            if any(isinstance(value, nn.Parameter) for value in values):
                self.of_weights.add(id(item))
        return super()._container(item)

    def _object(self, item: Any, state: dict[str, Any]) -> Any:
        if type(own := getattr(item, "__dict__", None)) is dict:
            self.tables.append(own)
        if "track_running_stats" in state:  # Its buffers change at each step.
            return item
        return super()._object(item, state)

    def _function(self, function: FunctionType) -> FunctionType:
        scope = function.__globals__
        if not is_library(scope.get("__name__") or ""):
            named = code_names(function.__code__)[1] & scope.keys()
            self.slots += [Slot(function, name) for name in named]
            self.slots += [Slot(cell, "cell_contents") for cell in function.__closure__ or ()]
        return super()._function(function)

    def _is_users(self, kind: type) -> bool:
        return issubclass(kind, Dataset) or super()._is_users(kind)

"""The model, the loss and the data set as the latest step left them, apart from the weights.

A run's last step is known to be the last only on closing. By then an evaluation may have switched
a flag, the loss's reduction or the data's split, and the values would be those of another function.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torch.utils.hooks import RemovableHandle

from sgd_dynamics.objective import plain_module
from sgd_dynamics.objective.model.class_state import Slot, copy_class_state, standing_in
from sgd_dynamics.objective.model.copying import Copier, code_names, is_library
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.sketches import sketch

# A longer container holds data. So does a larger tensor, or it is too costly to copy at each step.
LONGEST, MOST_TENSORS = 64, 8
ROUNDING = 1e-4
_DELETED = LookupError, AttributeError, ValueError  # Reading a deleted variable raises these.


class _Kept(NamedTuple):
    """What lay in a `_Finder`'s places, which weights were trained, and the next hook's id."""

    tables: list[dict[Any, Any]]
    values: list[Any]
    lists: list[list[Any]]
    tensors: list[Tensor]
    trained: list[bool]
    next_hook: int


class LeftState:
    """Keeps shallow copies, so that a step costs microseconds."""

    def __init__(self, loss: LoopLoss, enabled: bool) -> None:
        self._loss, self._enabled = loss, enabled
        self._found: _Finder | None = None
        self._kept: _Kept | None = None

    def note(self, search: bool) -> None:
        """Call it after each step. With `search`, it first finds anew where the state lies."""
        if not self._enabled:
            return
        if search or self._found is None:
            self._found = _Finder(self._loss)
        found, self._kept = self._found, None
        with suppress(*_DELETED):
            self._kept = _Kept(
                list(map(dict.copy, found.tables)),
                [slot.get() for slot in found.slots],
                list(map(list.copy, found.lists)),
                [tensor.detach().clone() for tensor in found.tensors],
                [weight.requires_grad for weight in found.weights],
                RemovableHandle.next_id,
            )

    @contextmanager
    def restored(self) -> Iterator[bool]:
        """For the length of the block, and only once. False if the model has been rebuilt since."""
        found, kept = self._found, self._kept
        self._found = self._kept = None
        # Old buffers would not fit a model that has been moved or cast.
        if found is None or kept is None or found.was_moved:
            yield True
            return
        tables = list(zip(found.tables, kept.tables, strict=True))
        with ExitStack() as stack:
            for table, _ in tables:
                stack.callback(_fill, table, table.copy())
            for table, old in tables:
                found.unmerge(table, old, stack)
            if any(found.is_rebuilt(*pair) for pair in tables):
                yield False
                return
            with suppress(*_DELETED):
                stack.enter_context(standing_in(found.slots, kept.values))
            for table, old in tables:
                _fill(table, old)
                _hide_hooks(old, kept.next_hook, stack)
            for items, former in zip(found.lists, kept.lists, strict=True):
                stack.callback(items.__setitem__, slice(None), items.copy())
                items[:] = former
            for tensor, values in zip(found.tensors, kept.tensors, strict=True):
                _swap(tensor, values, stack)
            for weight, trained in zip(found.weights, kept.trained, strict=True):
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(trained)
            yield True


def _hide_hooks(state: dict[Any, Any], first: int, stack: ExitStack) -> None:
    """A module keeps its hooks by their ids, which count up."""
    for name, hooks in state.items():
        if type(hooks) is OrderedDict and str(name).startswith(("_forward", "_backward")):
            stack.callback(_fill, hooks, hooks.copy())
            _fill(hooks, {key: hook for key, hook in hooks.items() if key < first})


def _swap(tensor: Tensor, values: Tensor, stack: ExitStack) -> None:
    stack.callback(setattr, tensor, "data", tensor.data)
    tensor.data = values


def _fill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    if list(table) != list(contents):  # The order of a model's modules counts.
        table.clear()
    table.update(contents)


class _Finder(Copier):
    """Goes where a copy would, and lists the places on its way that may hold state."""

    def __init__(self, loss: LoopLoss) -> None:
        self.weights = [weight for weight in loss.weights if not nn.parameter.is_lazy(weight)]
        super().__init__(lambda tensor: tensor, {id(weight): weight for weight in loss.weights})
        self.tables: list[dict[Any, Any]] = []
        self.slots: list[Slot] = []
        self.lists: list[list[Any]] = []
        self.tensors: list[Tensor] = []
        self._kinds = self._kinds_of_weights()
        # By the id of a module's table: the module, its frozen weights and their sketch.
        self._frozen: dict[int, tuple[nn.Module, Mapping[str, Tensor], Tensor]] = {}
        self((plain_module(loss.model), *loss.given, *loss.sources))
        slots = copy_class_state(self)[0]
        self.slots += slots

    @property
    def was_moved(self) -> bool:
        return self._kinds_of_weights() != self._kinds

    def unmerge(self, now: dict[Any, Any], old: dict[Any, Any], stack: ExitStack) -> None:
        """An adapter that `eval()` has merged is taken out again by `train()`, here on copies."""
        if id(now) in self._frozen and old["training"] and self.is_rebuilt(now, old):
            module, weights, _ = self._frozen[id(now)]
            for weight in weights.values():
                _swap(weight, weight.detach().clone(), stack)
            module.train()

    def is_rebuilt(self, now: dict[Any, Any], old: dict[Any, Any]) -> bool:
        """Pruning renames weights. Merging an adapter sets a flag and changes a frozen weight."""
        if any(isinstance(value, nn.Parameter) for value in old.values()):
            return now.keys() != old.keys()
        flags = (key for key in old if key != "training")
        if id(now) not in self._frozen or all(now.get(key) is old[key] for key in flags):
            return False
        _, weights, before = self._frozen[id(now)]
        return bool((sketch(weights) - before).norm() > ROUNDING * before.norm())

    def _kinds_of_weights(self) -> list[tuple[torch.device, torch.dtype]]:
        return [(weight.device, weight.dtype) for weight in self.weights[:1]]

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
        elif type(item) is list and item and all(isinstance(one, int | nn.Module) for one in item):
            self.lists.append(item)  # Switches or layers. Lists of other things are mostly logs.
        return super()._container(item)

    def _object(self, item: Any, state: dict[str, Any]) -> Any:
        if type(own := getattr(item, "__dict__", None)) is dict:
            self.tables.append(own)
        if isinstance(item, nn.Module) and not type(item).__module__.startswith("torch."):
            self._note_frozen(item)
        if "track_running_stats" in state:  # Its buffers change at each step.
            return item
        return super()._object(item, state)

    def _note_frozen(self, module: nn.Module) -> None:
        """An adapter holds the weight that it adapts, or the layer that does."""
        near = (module, *module.children())
        weights = (weight for one in near for weight in one.parameters(recurse=False))
        frozen = [w for w in weights if not (w.requires_grad or nn.parameter.is_lazy(w))]
        if named := {str(place): weight for place, weight in enumerate(frozen)}:
            self._frozen[id(vars(module))] = module, named, sketch(named)

    def _function(self, function: FunctionType) -> FunctionType:
        scope = function.__globals__
        if not is_library(scope.get("__name__") or ""):
            named = code_names(function.__code__)[1] & scope.keys()
            self.slots += [Slot(function, name) for name in named]
            self.slots += [Slot(cell, "cell_contents") for cell in function.__closure__ or ()]
        return super()._function(function)

    def _is_users(self, kind: type) -> bool:
        return issubclass(kind, Dataset) or super()._is_users(kind)

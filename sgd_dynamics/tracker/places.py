"""The places in which a model, its loss and its data set keep state, apart from the weights."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from sgd_dynamics.objective import plain_module
from sgd_dynamics.objective.model.class_state import Slot, copy_class_state
from sgd_dynamics.objective.model.copying import Copier, code_names, is_library
from sgd_dynamics.tracker.loop_loss import LoopLoss
from sgd_dynamics.tracker.renewals import Array
from sgd_dynamics.tracker.sketches import sketch

# A longer container holds data. So does a larger tensor, or it is too costly to copy at each step.
LONGEST, MOST_TENSORS = 64, 8
ROUNDING = 1e-4
_SWITCH = int, float, str, nn.Module


class Kind(NamedTuple):
    """How to copy what lies in a place, and to put a copy there. `hold` copies it exactly."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]
    hold: Callable[[Any], Any] | None = None


def stand_in(kind: Kind, place: Any, contents: Any, stack: ExitStack) -> None:
    """Until the stack closes."""
    stack.callback(kind.write, place, (kind.hold or kind.read)(place))
    kind.write(place, contents)


def _fill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    """The order of a model's modules counts."""
    pairs = zip(table, contents, strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    for key in list(table)[shared:]:
        del table[key]
    table.update(contents)


def _short_copy(items: Any) -> Any:
    """A list that has outgrown the limit is a log."""
    return items.copy() if len(items) <= LONGEST else None


def _overwrite(items: Any, contents: Any) -> None:
    if contents is not None:
        items[:] = contents


def _set_data(tensor: Tensor, values: Tensor) -> None:
    tensor.data = values


TABLES = Kind(methodcaller("copy"), _fill)
SEQUENCES = Kind(_short_copy, _overwrite, methodcaller("copy"))
SLOTS = Kind(Slot.get, Slot.set)
_TENSORS = Kind(lambda tensor: tensor.detach().clone(), _set_data, attrgetter("data"))
_TRAINED = Kind(attrgetter("requires_grad"), Tensor.requires_grad_)


def _holds_numbers(item: Any) -> bool:
    if type(item) is np.ndarray:
        return item.ndim > 0 and item.flags.writeable and item.dtype.kind in "biuf"
    if type(item) not in (Tensor, nn.Parameter) or not item.is_leaf:
        return False
    odd = item.is_nested or item.is_meta or item.is_quantized or item.is_complex()
    return item.layout == torch.strided and not odd and item.dim() > 0


@contextmanager
def buffers_set(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """For the length of the block, the buffers of these names have these values."""
    with ExitStack() as stack:
        for name, buffer in plain_module(model).named_buffers():
            fits = name in values and values[name].shape == buffer.shape  # A cache may have grown.
            if fits and buffer.layout == torch.strided and not buffer.requires_grad:
                stand_in(_TENSORS, buffer, values[name].to(buffer), stack)
        yield


class Places(Copier):
    """Goes where a copy would, and lists the places on its way that may hold state."""

    def __init__(self, loss: LoopLoss) -> None:
        self.weights = [weight for weight in loss.weights if not nn.parameter.is_lazy(weight)]
        super().__init__(lambda tensor: tensor, {id(weight): weight for weight in loss.weights})
        self.found: dict[Kind, list[Any]] = defaultdict(list, {TABLES: [], _TRAINED: self.weights})
        self._kinds = self._kinds_of_weights()
        # By the id of a module's table: the module, its frozen weights and their sketch.
        self._frozen: dict[int, tuple[nn.Module, Mapping[str, Tensor], Tensor]] = {}
        self._long: list[Array] = []
        self((plain_module(loss.model), *loss.given.program[1:]))
        copy_class_state(self)
        # The longer arrays that no step trains, such as a target network's. The data's are apart.
        self.others, self._long = self._long, []
        self(loss.sources)
        slots = copy_class_state(self)[0]
        self.data = self._long
        self.found[SLOTS] += slots
        if self.attributes & {"environ", "getenv"}:
            self.found[TABLES].append(os.environ)

    @property
    def was_moved(self) -> bool:
        return self._kinds_of_weights() != self._kinds

    def unmerge(self, now: dict[Any, Any], old: dict[Any, Any], stack: ExitStack) -> None:
        """An adapter that `eval()` has merged is taken out again by `train()`, here on copies."""
        if id(now) in self._frozen and old["training"] and self.is_rebuilt(now, old):
            module, weights, _ = self._frozen[id(now)]
            for weight in weights.values():
                stand_in(_TENSORS, weight, _TENSORS.read(weight), stack)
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

    def disturb(self, array: Array, stack: ExitStack) -> None:
        """Until the stack closes, it has other values. Whole numbers may be indices or labels."""
        if isinstance(array, np.ndarray):
            values = 1.5 * array + 0.1 if array.dtype.kind == "f" else np.roll(array, 1)
            stand_in(SEQUENCES, array, values, stack)
        else:
            other = 1.5 * array.detach() + 0.1 if array.is_floating_point() else array.roll(1)
            stand_in(_TENSORS, array, other, stack)

    def _kinds_of_weights(self) -> list[tuple[torch.device, torch.dtype]]:
        return [(weight.device, weight.dtype) for weight in self.weights[:1]]

    def _copy(self, item: Any) -> Any:
        small = type(item) is Tensor and not item.is_nested and item.numel() <= LONGEST
        tensors = self.found[_TENSORS]
        if small and item.is_leaf and not item.is_inference() and len(tensors) < MOST_TENSORS:
            tensors.append(item)
        elif type(item) is np.ndarray and item.ndim and item.size <= LONGEST:
            self.found[SEQUENCES] += [item] * item.flags.writeable
        elif _holds_numbers(item):
            self._long.append(item)
        elif isinstance(item, threading.local):
            self.found[TABLES].append(vars(item))
        opaque = isinstance(item, np.ndarray | torch.jit.ScriptModule)
        opaque = opaque or (isinstance(item, tuple) and len(item) > LONGEST)
        return item if opaque else super()._copy(item)

    def _container(self, item: Any) -> Any:
        values = item.values() if isinstance(item, dict) else item
        if len(item) > LONGEST and not isinstance(next(iter(values)), nn.Module):
            return item
        if type(item) is dict:
            self.found[TABLES].append(item)
        elif type(item) is list and item and all(isinstance(one, _SWITCH) for one in item):
            self.found[SEQUENCES].append(item)
        return super()._container(item)

    def _object(self, item: Any, state: dict[str, Any]) -> Any:
        if type(own := getattr(item, "__dict__", None)) is dict:
            self.found[TABLES].append(own)
        self.found[SLOTS] += [Slot(item, name) for name in state.keys() - (own or ())]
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
            self.found[SLOTS] += [Slot(function, name) for name in named]
            cells = function.__closure__ or ()
            self.found[SLOTS] += [Slot(cell, "cell_contents") for cell in cells]
        return super()._function(function)

    def _is_users(self, kind: type) -> bool:
        return issubclass(kind, Dataset) or super()._is_users(kind)

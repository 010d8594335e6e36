"""A private copy of a sharded model, which is sharded in the same way and never whole.

Only the modules are copied. They are then sharded anew, and each rank fills in its own shards. So
the user's weights, gradients, buffers, precision and FSDP state are only ever read.
"""

import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from sgd_dynamics import torch_private
from sgd_dynamics.linalg.shards import local
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.calling import Program, make_plain
from sgd_dynamics.objective.model.class_state import copy_class_state, standing_in
from sgd_dynamics.objective.model.copying import Copier, clone
from sgd_dynamics.objective.model.device_guard import device_guard
from sgd_dynamics.objective.random_streams import with_own_streams
from sgd_dynamics.objective.sharded.layout import common_mesh, is_unit, stored_weights


class _OwnLayers(Rewrites):
    """PyTorch's own layers need the least memory, and one derivative is enough."""

    RULES: ClassVar[dict[Any, str]] = {}


class _WithoutDropout(Rewrites):
    RULES: ClassVar[dict[Any, str]] = {
        function: rule for function, rule in Rewrites.RULES.items() if "attention" in rule
    }


class Twin:
    """Computes in `dtype`. Vectors hold this rank's shards of the weights named `measured`."""

    def __init__(
        self, source: Program, measured: Sequence[str], modes: Sequence[bool], dtype: torch.dtype
    ) -> None:
        self.dtype, stored = dtype, dict(stored_weights(source.model))
        self.device = stored[measured[0]].device
        copier = Copier(clone, self._empty_weights(source.model, stored, measured))
        self._program: Program = copier(source)
        self._class_state, self._streams = copy_class_state(copier), copier.streams
        model = self._program.model
        for module in copier.modules:
            make_plain(module)
        for module, training in zip(model.modules(), modes, strict=True):
            module.training = training
        self._buffers = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._units = _shard_like(model, source.model, stored)
        weights = dict(model.named_parameters(remove_duplicate=False))
        with torch.no_grad():
            for name, weight in weights.items():
                local(weight).copy_(local(stored[name]))
        self._weights = [weights[name] for name in measured]
        # FSDP's objects refer to each other, and would wait for the garbage collector.
        weakref.finalize(self, _free, self._units, list(weights.values())).atexit = False

    def _empty_weights(
        self, model: nn.Module, stored: dict[str, Tensor], measured: Sequence[str]
    ) -> dict[int, Tensor]:
        """By the ids of the user's own."""
        empty: dict[int, Tensor] = {}
        wanted = {stored[name] for name in measured}
        for name, present in model.named_parameters(remove_duplicate=False):
            weight = stored[name]
            dtype = self.dtype if weight.is_floating_point() else weight.dtype
            blank = torch.empty(weight.shape, dtype=dtype, device="meta")
            empty[id(present)] = empty.setdefault(id(weight), nn.Parameter(blank, weight in wanted))
        return empty

    @torch.no_grad()
    def load(self, theta: Tensor) -> None:
        """Take these weights, and drop the gradient."""
        for unit in self._units:
            unit.reshard()
        shards = list(map(local, self._weights))
        for shard, values in zip(shards, theta.split([s.numel() for s in shards]), strict=True):
            shard.copy_(values.view(shard.shape))
        for weight in self._weights:
            weight.grad = None

    def take_gradient(self) -> Tensor:
        """The sum over the backward passes since `load`, each a mean over the ranks."""
        parts = [
            torch.zeros_like(local(weight)) if weight.grad is None else local(weight.grad)
            for weight in self._weights
        ]
        for weight in self._weights:
            weight.grad = None
        return torch.cat([part.reshape(-1) for part in parts])

    @contextmanager
    def running(self, dropout: bool) -> Iterator[tuple[Program, Rewrites]]:
        """One pass, which starts from the first buffers."""
        for module, name, buffer in self._buffers:
            dtype = self.dtype if buffer.is_floating_point() else None
            setattr(module, name, buffer.to(dtype=dtype, copy=True))
        rules = (_OwnLayers if dropout else _WithoutDropout)({}, self.dtype, dropout)
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(standing_in(*self._class_state))
            stack.enter_context(with_own_streams(self._streams, reused=True))
            stack.enter_context(device_guard(next(self._program.model.parameters()).device))
            yield self._program, stack.enter_context(rules)


def backward(root: Tensor, seed: Tensor) -> None:
    """Started from a tensor, it would suspend the rules, which checkpointed code needs again."""
    torch.autograd.backward([get_gradient_edge(root)], [seed])


def _shard_like(model: nn.Module, source: nn.Module, stored: dict[str, Tensor]) -> list[Any]:
    """Shard `model` in the units of `source`, give it memory, and return its units."""
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    groups: dict[Any, list[nn.Module]] = {}
    methods = []
    for module, original in zip(model.modules(), source.modules(), strict=True):
        if is_unit(original):
            groups.setdefault(fully_shard.state(original), []).append(module)  # type: ignore[attr-defined]
            methods += [(module, name) for name in torch_private.forget_sharding(module)]
    placements = {
        weight: getattr(stored[name], "placements", [None])[-1]
        for name, weight in model.named_parameters()
    }
    options = {
        "mesh": common_mesh(source),
        "shard_placement_fn": placements.get,
        "ignored_params": {weight for weight, place in placements.items() if place is None},
    }
    for group in reversed(groups.values()):
        # Only the root's weights stay gathered between the forward and the backward pass.
        fully_shard(group, reshard_after_forward=group[0] is not model, **options)
    for module, name in methods:
        register_fsdp_forward_method(module, name)
    model.to_empty(device=next(iter(stored.values())).device)
    return [module for group in groups.values() for module in group]


def _free(units: list[Any], weights: list[nn.Parameter]) -> None:
    for unit in units:
        unit.reshard()
    for weight in weights:
        weight.grad = None
        local(weight).untyped_storage().resize_(0)

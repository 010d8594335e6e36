"""The copy of a model and its loss that a run keeps, and refreshes before each use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.objective.autograd import node_uses
from sgd_dynamics.objective.model.calling import Program, make_plain
from sgd_dynamics.objective.model.class_state import Slot, copy_class_state
from sgd_dynamics.objective.model.copying import Copier

# Passes share a larger tensor that is no buffer, unless one of them was seen to change it.
SMALL_BYTES = 2**20


@dataclass(frozen=True)
class Frozen:
    """A program at one moment. `own` and `shared` lead from the user's tensors to ours."""

    program: Program
    places: list[Tensor]  # Each pass puts its measured weights there.
    own: dict[Tensor, Tensor]  # the model's weights and buffers
    shared: dict[Tensor, Tensor]  # what a pass need not copy
    stale: list[Tensor]  # what the user's own passes computed from the weights
    aliases: list[Tensor]  # what shares memory with a weight, outside autograd
    slots: list[Slot]
    class_state: list[Any]


class KeptCopy:
    """Frozen weights and other large tensors are copied once, and again only if they change.

    A refresh never writes to what an earlier one returned, so an objective stays as it was made.
    `is_written` says that a pass was seen to change such a tensor, as it may a teacher's weights.
    """

    def __init__(self) -> None:
        self.is_written = False
        self._shared: dict[Tensor, Tensor] = {}

    def refresh(self, source: Program, measured: Sequence[Tensor]) -> Frozen:
        places = [torch.empty(0) for _ in measured]
        own = dict(zip(measured, places, strict=True))
        weights, buffers = set(source.model.parameters()), set(source.model.buffers())
        memory = set(map(_address, measured)) - {0}
        shared: dict[Tensor, Tensor] = {}
        stale, aliases = [], []

        def freeze(tensor: Tensor) -> Tensor:
            weight = isinstance(tensor, nn.Parameter)
            if tensor.requires_grad and not weight:
                frozen = tensor.detach().clone().requires_grad_()
                if _depends_on(tensor, measured):
                    stale.append(frozen)
            elif weight or (tensor not in buffers and _is_large(tensor)):
                frozen = shared[tensor] = self._copy_of(tensor)
            else:
                frozen = tensor.detach().clone()
            if not tensor.requires_grad and _address(tensor) in memory:
                aliases.append(frozen)
            if tensor in weights or tensor in buffers:
                own[tensor] = frozen
            return frozen

        copier = Copier(freeze, {id(live): place for live, place in own.items()})
        program, class_state = copier(source), copy_class_state(copier)
        for module in copier.modules:
            make_plain(module)
        self._shared = shared
        return Frozen(program, places, own, shared, stale, aliases, *class_state)

    def undo_writes(self) -> bool:
        """Call it after the first pass since a refresh. True if that pass changed what is kept."""
        pairs = () if self.is_written else self._shared.items()
        written = [pair for pair in pairs if _is_dense(pair[0]) and not _is_same(*pair)]
        for live, kept in written:
            kept.data = live.detach().clone()
        self.is_written |= bool(written)
        return bool(written)

    def _copy_of(self, live: Tensor) -> Tensor:
        kept = self._shared.get(live)
        if kept is not None and _is_dense(live) and _is_same(live, kept):
            return kept
        return live.detach().clone()


def _depends_on(tensor: Tensor, weights: Sequence[Tensor]) -> bool:
    leaves = (getattr(node, "variable", None) for node in node_uses([tensor]))
    return tensor.grad_fn is not None and not set(weights).isdisjoint(leaves)


def _address(tensor: Tensor) -> int:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta


def _is_large(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes > SMALL_BYTES


def _is_same(live: Tensor, kept: Tensor) -> bool:
    """The values are compared, since a write through `.data` leaves no other trace."""
    return (live.dtype, live.device) == (kept.dtype, kept.device) and torch.equal(live, kept)

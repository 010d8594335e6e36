"""A private copy of a model and its loss, as they were at one moment.

Every pass runs on a throwaway copy of that copy, so no pass sees what another one changed.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics import torch_private
from sgd_dynamics.objective.autograd import Gradients, or_zeros
from sgd_dynamics.objective.data.trees import map_leaves
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.calling import Forward, LossFn, Program, eagerly
from sgd_dynamics.objective.model.class_state import standing_in
from sgd_dynamics.objective.model.copying import Copier
from sgd_dynamics.objective.model.device_guard import device_guard
from sgd_dynamics.objective.model.kept_copy import KeptCopy
from sgd_dynamics.objective.model.parameters import (
    Selection,
    module_modes,
    plain_module,
    refuse_unmeasurable,
    select_parameters,
    trainable_weights,
)
from sgd_dynamics.objective.random_streams import with_own_streams


class Snapshot:
    """`theta` holds the measured weights, and `parameters` the user's own tensors of them.

    It refreshes the copy that a run has `kept`, or else makes one.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        forward: Forward | None,
        selection: Selection = None,
        modes: tuple[bool, ...] | None = None,
        dropout: bool = False,
        outside: Iterable[Tensor] = (),
        kept: KeptCopy | None = None,
    ) -> None:
        refuse_unmeasurable(model)
        model = plain_module(model)
        self.modes, self.dropout = module_modes(model) if modes is None else modes, dropout
        self.trainable = trainable_weights(model, loss_fn, outside)
        self.parameters = select_parameters(self.trainable, selection)
        measured = list(self.parameters.values())
        dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.promote = self.dtype if dtypes != {self.dtype} else None
        self.device, self.shapes = measured[0].device, [p.shape for p in measured]
        self.theta = torch.cat([self.cast(p.detach()).reshape(-1) for p in measured])
        kept = kept or KeptCopy()
        self.frozen = kept.refresh(Program(model, loss_fn, forward), measured)
        self._writes, self.first_draw = kept.is_written, 0
        self._unsettled: KeptCopy | None = kept

    def settle(self) -> bool:
        """Call it after a first pass. True if that changed what passes share, as a teacher's."""
        kept, self._unsettled = self._unsettled, None
        written = kept is not None and kept.undo_writes()
        self._writes |= written
        return written

    def replaced(self, **changes: Any) -> "Snapshot":
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def double(self) -> "Snapshot":
        if self.dtype == torch.float64:
            return self
        return self.replaced(theta=self.theta.double(), dtype=torch.float64, promote=torch.float64)

    # Vectors and batches

    def cast(self, item: Any) -> Any:
        return placed(item, self.device, self.dtype)

    def place(self, data: Any) -> Any:
        return map_leaves(self.cast, data)

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector in the shapes of the measured parameters."""
        parts = vector.split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def flatten(self, parts: Gradients) -> Tensor:
        filled = or_zeros(parts, self.unflatten(self.theta))
        return torch.cat([part.detach().to_dense().reshape(-1) for part in filled])

    def weights(self, theta: Tensor | None = None) -> list[Tensor]:
        """The measured parameters' values, as tensors to differentiate by."""
        return self.unflatten(self.theta.detach().requires_grad_() if theta is None else theta)

    # Passes

    @contextmanager
    def running(
        self,
        weights: list[Tensor],
        rules: type[Rewrites] | None = Rewrites,
        keep: Callable[[Tensor], Tensor] = Tensor.detach,
    ) -> Iterator[tuple[Program, Any]]:
        """A throwaway program with these weights, and the `rules` that it runs under, if any."""
        copier = self._copier(weights)
        program: Program = copier(self.frozen.program)
        for module, training in zip(program.model.modules(), self.modes, strict=True):
            if module.training != training:
                module.training = training
        # Code that was not copied may still hold the user's own tensors.
        stand_ins = {id(live): copier(frozen) for live, frozen in self.frozen.own.items()}
        with (
            eagerly(keep),
            device_guard(self.device),
            torch_private.uncached_parametrizations(),
            standing_in(self.frozen.slots, copier(self.frozen.class_state)),
            with_own_streams(copier.streams),
            rules(stand_ins, self.promote, self.dropout) if rules else nullcontext() as mode,
        ):
            yield program, mode

    def loss(self, output: Any, target: Any) -> Tensor:
        """The loss of outputs that no pass is behind."""
        copier = self._copier(self.unflatten(self.theta))
        program = self.frozen.program._replace(loss_fn=copier(self.frozen.program.loss_fn))
        rules = Rewrites({}, self.promote, False) if self.promote else nullcontext()
        with (
            standing_in(self.frozen.slots, copier(self.frozen.class_state)),
            device_guard(self.device),
            rules,
        ):
            return program.loss(output, target)

    def _copier(self, weights: list[Tensor]) -> Copier:
        own = set(map(id, self.frozen.own.values()))
        shared = set() if self._writes else set(map(id, self.frozen.shared.values()))

        def thaw(frozen: Tensor) -> Tensor:
            tensor = self.cast(frozen) if id(frozen) in own else frozen
            return tensor if id(frozen) in shared else tensor.clone()

        return Copier(thaw, dict(zip(map(id, self.frozen.places), weights, strict=True)))


def placed(item: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A leaf of a batch, on the model's device and at the precision of the measurement."""
    if isinstance(item, Tensor):
        return item.to(device, dtype if item.is_floating_point() else None)
    return copy.copy(item).to(device) if hasattr(item, "to") else item

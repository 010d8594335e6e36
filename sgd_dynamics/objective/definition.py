"""What an objective is made of, and the objectives that follow from it."""

import functools
import pickle
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from sgd_dynamics.linalg.shards import WHOLE, Shards
from sgd_dynamics.objective.chunking.chunks import Chunks
from sgd_dynamics.objective.chunking.regrouping import DrawnChunks
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.isolation import untouched
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.copying import dumps
from sgd_dynamics.objective.model.parameters import Selection, select_parameters
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey, survey

P = ParamSpec("P")
R = TypeVar("R")
D = TypeVar("D", bound="Definition")


def isolated(method: Callable[Concatenate[D, P], R]) -> Callable[Concatenate[D, P], R]:
    @functools.wraps(method)
    def wrapper(self: D, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with untouched(self.device):
            return method(self, *args, **kwargs)

    return wrapper


class Definition:
    """`factor` times the loss of a frozen model on frozen `examples`."""

    sharded = False
    examples: Examples
    factor: float
    _snapshot: Snapshot
    _survey: Survey
    _memory: int
    _distributed: bool
    _per_batch: bool
    _cut: Callable[[], Chunks] | None = None  # for examples drawn from another objective

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), dumps(vars(self._with())))

    @property
    def theta(self) -> Tensor:
        return self._snapshot.theta.clone()

    @property
    def n(self) -> int:
        return len(self.examples)

    @property
    def dim(self) -> int:
        return len(self._snapshot.theta)

    @property
    def shards(self) -> Shards:
        """Which part of each vector this rank holds: all of it, unless the model is sharded."""
        return WHOLE

    @property
    def dtype(self) -> torch.dtype:
        return self._snapshot.dtype

    @property
    def device(self) -> torch.device:
        return self._snapshot.device

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The model's own measured parameters."""
        return self._snapshot.parameters

    @property
    def slices(self) -> dict[str, slice]:
        """Where each parameter lies in a flat vector."""
        slices, start = {}, 0
        for name, parameter in self.parameters.items():
            slices[name] = slice(start, start + parameter.numel())
            start += parameter.numel()
        return slices

    def select(self, selection: Selection) -> list[str]:
        """The names of the measured parameters that `parameters=selection` would choose."""
        chosen = select_parameters(self._snapshot.trainable, selection)
        return [name for name in self.parameters if name in chosen]

    @property
    def kinks(self) -> tuple[str, ...]:
        """The names of the operations that are not smooth."""
        return tuple(sorted(self._survey.kinks))

    @cached_property
    @isolated
    def interacting(self) -> bool:
        """Whether an example's output depends on its batch, as under training-mode batch norm."""
        return self.chunks.interacting

    @property
    def modes(self) -> tuple[bool, ...]:
        """Whether each module is measured in training mode."""
        return self._snapshot.modes

    @property
    def noisy(self) -> bool:
        """Whether it rests on one draw of the model's or the loss's noise."""
        return self._survey.noisy

    @property
    def shares_noise(self) -> bool:
        """Whether one draw of that noise serves a whole batch."""
        return self._survey.shares_noise

    @property
    def first_draw(self) -> int:
        """The number of the draw of noise that its first pass takes."""
        return self._snapshot.first_draw

    @cached_property
    @isolated
    def reduction(self) -> str:
        return "sum" if self.chunks.adds_up and not self._per_batch else "mean"

    # Relatives

    def _with(self, **changes: Any) -> Self:
        """A copy that holds none of the graphs."""
        other = object.__new__(type(self))
        kept = (k for k in vars(self) if not isinstance(getattr(type(self), k, 0), cached_property))
        vars(other).update({name: vars(self)[name] for name in kept})
        if changes.keys() - {"factor"}:
            other._cut = None
        vars(other).update(changes)
        return other

    def at(self, theta: Tensor) -> Self:
        """The same objective at other weights."""
        if theta.dim() != 1:
            raise ValueError(f"theta must have shape ({self.dim},), not {tuple(theta.shape)}.")
        with untouched(self.device):
            return self._with(_snapshot=self._snapshot.replaced(theta=self._rows(theta)[0].clone()))

    def double(self) -> Self:
        return self._with(_snapshot=self._snapshot.double())

    def precise(self) -> Self:
        """In float64, or as it is on a device that has none."""
        return self if self.device.type == "mps" else self.double()

    @isolated
    def evaluating(self) -> Self:
        """With every module in evaluation mode."""
        snapshot = self._snapshot.replaced(modes=(False,) * len(self._snapshot.modes))
        return self._with(_snapshot=snapshot, _survey=survey(snapshot, self.examples))

    def subset(self, indices: Tensor) -> Self:
        """The objective of these examples alone."""
        return self.on(self.examples.take(torch.as_tensor(indices).cpu()))

    def on(self, examples: Examples) -> Self:
        """The objective of other examples of the same kind."""
        return self._with(examples=examples)

    def unfused(self) -> Self:
        """In plain operations, as ∇³L needs: the fused norms have only two derivatives in θ."""
        plain = replace(self._survey, rules=Rewrites)
        return self.shared("unfused", lambda: self._with(_survey=plain))

    def redrawn(self, draw: int) -> Self:
        """With other noise: its passes take the draws from this number on."""
        return self._with(_snapshot=self._snapshot.replaced(first_draw=draw))

    def rescaled(self, factor: float) -> Self:
        return self._with(factor=self.factor * factor)

    def part(self, examples: Examples, draw: int = 0) -> Self:
        """On other whole batches, which stand for all. `draw` numbers the first draw of noise."""
        arguments = self.chunks.arguments(examples, draw)
        cut = functools.partial(Chunks, *arguments, parent=self.chunks)
        factor = self.factor * (self.n / len(examples) if self.reduction == "sum" else 1)
        return self._with(examples=examples, _cut=cut, factor=factor)

    def weighted(
        self, examples: Examples, importance: Tensor, group: int | None = None, draw: int = 0
    ) -> Self:
        """On examples that were drawn singly, if it is `regroupable`; batch norm sees `group`.

        Its gradient, its matrices' products and their top eigenpairs weigh each example's term by
        `importance` (m,). Values by example are unweighted, and so is all else.
        """
        importance = importance.to(self.dtype).to(self.device)
        cut = functools.partial(DrawnChunks, self.chunks, examples, importance, group, draw)
        return self._with(examples=examples, _cut=cut)

    # Shared work. Its users run under `untouched`, and multiply by `factor`.

    @cached_property
    def chunks(self) -> Chunks:
        if self._cut:
            return self._cut()
        return Chunks(
            self._snapshot,
            self._survey,
            self.examples,
            self._memory,
            self._distributed,
            self._per_batch,
        )

    def shared(self, key: Hashable, compute: Callable[[], R]) -> R:
        """`compute()`, once for each key on this objective."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    @cached_property
    def _shared(self) -> dict[Hashable, Any]:
        return {}

    def _rows(self, columns: Tensor, length: int | None = None) -> Tensor:
        length = length or self.dim
        if columns.dim() not in (1, 2) or len(columns) != length:
            raise ValueError(
                f"Expected shape ({length},) or ({length}, m), but got {tuple(columns.shape)}. "
                f"The objective has {self.dim} parameters and {self.n} examples."
            )
        return columns.detach().to(self._snapshot.theta).reshape(length, -1).T.contiguous()

    def _columns(self, rows: Tensor, like: Tensor) -> Tensor:
        rows = rows if self.factor == 1 else rows * self.factor
        return rows[0] if like.dim() == 1 else rows.T


def _unpickled(kind: type[D], state: bytes) -> D:
    objective = object.__new__(kind)
    vars(objective).update(pickle.loads(state))
    return objective

"""The training loss as a function of the parameters."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.objective.autograd import pull
from sgd_dynamics.objective.chunking.chunks import default_memory
from sgd_dynamics.objective.chunking.ranks import require_same_on_all_ranks
from sgd_dynamics.objective.chunking.steps import pass_loss, step_curvatures
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.trees import map_tensors
from sgd_dynamics.objective.definition import isolated
from sgd_dynamics.objective.forward_only import ForwardLoss
from sgd_dynamics.objective.isolation import untouched
from sgd_dynamics.objective.model.calling import Forward, LossFn
from sgd_dynamics.objective.model.kept_copy import KeptCopy
from sgd_dynamics.objective.model.parameters import Selection
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import survey
from sgd_dynamics.objective.products import Products
from sgd_dynamics.torch_private import outside_transforms


class Objective(Products):
    """`loss_fn` over all of `data`, on a private copy of the model as it is now.

    A mean or a sum over examples is taken over all of them, and any other loss is averaged over
    batches. It is the mean of the examples' losses ℓ_z, whose gradients are g_z and Hessians H_z.
    Vectors are flat over the measured parameters, (d,) or (d, m). Training on does not change an
    objective, and no method changes the model or a random stream.

    Args:
        loss_fn: (output, target) -> loss, or None if the model returns its loss or a dict of them.
        data: a Dataset, a DataLoader, a tuple of tensors (x, y) or a list of batches.
        forward: (model, batch) -> (output, target), if a batch is not a pair for model(x) and y.
        parameters: tensors, names, module names or patterns such as "*.weight". Default: all.
        batch_size: for batch norm and such losses. Default: the loader's, else all the data.
        dropout: keep it on, with one fixed draw of its masks. Other noise always is.
        memory: bytes for graphs and per-example gradients. Less is only slower. Default: 4 GiB,
            or a quarter of a GPU's memory.
        modes: each module's `training` flag, in place of the present ones.
        distributed: share the work among the ranks, which must all make the same calls.
        per_batch: average over the batches whatever the loss, as training does.
        outside: trained tensors that are not in the model, to be measured after its own.
        like: an earlier objective of this model, whose checks are kept if they still apply.
        kept: a tracker's copy of the model, which is refreshed in place of making a new one.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        data: Any,
        *,
        forward: Forward | None = None,
        parameters: Selection = None,
        batch_size: int | None = None,
        dropout: bool = False,
        memory: float | None = None,
        modes: tuple[bool, ...] | None = None,
        distributed: bool = False,
        per_batch: bool = False,
        outside: Iterable[Tensor] = (),
        like: "Objective | None" = None,
        kept: KeptCopy | None = None,
    ) -> None:
        if memory is not None and not (isinstance(memory, int | float) and memory > 0):
            raise ValueError(f"memory must be a positive number of bytes, not {memory!r}.")
        self._distributed, self._per_batch, self.factor = distributed, per_batch, 1.0
        with untouched():
            snapshot = Snapshot(model, loss_fn, forward, parameters, modes, dropout, outside, kept)
        self._memory = int(memory or default_memory(snapshot.device, distributed))
        with untouched(snapshot.device):
            self.examples = Examples.read(data, batch_size=batch_size)
            self._survey = survey(snapshot, self.examples, like._survey if like else None)
            self._snapshot = snapshot.replaced(modes=self._survey.modes)
            if distributed:
                require_same_on_all_ranks(self.examples, self._snapshot)

    # Single batches

    @isolated
    def batch_curvatures(
        self, batch_size: int, shift: Tensor | None = None, limit: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """gᵀH_B g and ‖g‖², with g = g_B + shift, for the first `limit` consecutive batches B."""
        assert self.twice_differentiable
        groups = self.examples.groups(batch_size)
        groups = [group for group in groups if group.size == batch_size][:limit] or groups[:limit]
        curvature, norm = step_curvatures(self.chunks, groups, self.factor, shift)
        return curvature, norm

    def batch_loss(self, theta: Tensor, indices: Tensor) -> Tensor:
        """The loss that a step on these examples descends, scaled as the objective is.

        A pure function, so that torch.func can differentiate it and map over both arguments.
        """
        with outside_transforms(), untouched(self.device):  # the set-up is no part of the function
            snapshot, chunks, whole = self._snapshot, self.chunks, self._whole
            _ = chunks.adds_up
        with untouched(self.device):
            weights, parts = snapshot.weights(theta), enumerate(chunks.step(whole.take(indices)))
            terms = [
                self.factor * share * self._loss_of(weights, part.data, draw)
                for draw, (part, share) in parts
            ]
            return sum(terms[1:], terms[0])

    def forward_only(self) -> ForwardLoss:
        return ForwardLoss(self._snapshot, self.factor, self._survey.differentiates)

    @isolated
    def batch_gradient(self, data: Any, draw: int = 0) -> Tensor:
        """The gradient (d,) of loss_fn on one collated batch, under that draw of the noise."""
        weights = self._snapshot.weights()
        loss = self._loss_of(weights, map_tensors(Tensor.clone, data), draw)
        return self._snapshot.flatten(pull([loss], [torch.ones_like(loss)], weights))

    @property
    def feels_collation(self) -> bool:
        """Whether an example counts otherwise in another batch, as unmasked padding makes it."""

        def differs(pair: tuple[Batch, Batch]) -> bool:
            with suppress(RuntimeError, IndexError, AssertionError, ValueError):
                cut, alone = (self.batch_gradient(batch.data) for batch in pair)
                return bool((cut - alone).norm() > 1e-3 * cut.norm())
            return False

        pair = self.examples.recollated
        return pair is not None and self._survey.findings.once("collation", partial(differs, pair))

    def _loss_of(self, weights: list[Tensor], data: Any, draw: int) -> Tensor:
        return pass_loss(self._snapshot, weights, data, draw if self.noisy else None)

    @cached_property
    @isolated
    def _whole(self) -> Batch:
        whole, *others = self.examples.take(torch.arange(self.n)).batches
        if others:
            raise ValueError(
                "Batches cannot be redrawn from examples of different shapes. Pad them."
            )
        return Batch(self._snapshot.place(whole.data), whole.size, True)

    @isolated
    def outputs(self) -> list[tuple[Any, Any]]:
        """(output, target) for each chunk."""
        graphs = (self.chunks.graph(i, keep=False) for i in range(len(self.chunks.parts)))
        return [map_tensors(Tensor.detach, graph.result) for graph in graphs]

    def batch_scale(self, batch: Batch) -> float:
        """What turns loss_fn on one of the examples' batches into a value of the objective."""
        chunks = self.chunks
        return chunks.n / chunks.steps / batch.size if chunks.steps else chunks.step(batch)[0][1]

"""Forward and backward passes of a sharded model, which all ranks make together."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sgd_dynamics.linalg import random_signs
from sgd_dynamics.linalg.shards import Shards, local
from sgd_dynamics.objective.autograd import NoDerivative
from sgd_dynamics.objective.collectives import all_reduce, roll_call
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import map_leaves
from sgd_dynamics.objective.isolation import untouched
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.calling import Program
from sgd_dynamics.objective.model.parameters import Selection, module_modes, select_parameters
from sgd_dynamics.objective.model.snapshot import placed
from sgd_dynamics.objective.per_example.loss_hessian_sqrt import curvature_root
from sgd_dynamics.objective.random_streams import seed_noise, stream_states
from sgd_dynamics.objective.sharded.head import bends, detached_heads
from sgd_dynamics.objective.sharded.layout import common_mesh, shards_on, stored_weights
from sgd_dynamics.objective.sharded.rounds import Round, Rounds
from sgd_dynamics.objective.sharded.twin import Twin, backward
from sgd_dynamics.seeds import derive_seed, torch_generator

ADDITIVE = 1e-5  # how close a batch's loss must be to the mean or the sum of its halves'


class Traits(NamedTuple):
    """What one round shows of the model and the loss."""

    noisy: bool
    kinked: bool
    has_fisher: bool
    is_sum: bool  # the loss grows with the batch
    additive: bool  # it is a mean or a sum of terms, whatever the batch


class Passes:
    """`theta` holds this rank's shards of the measured `parameters`, as they are now.

    The model is copied at the first pass, so that must come before training goes on. If the
    loss `is_sum`, that of a short batch is scaled up to a whole one's.
    """

    def __init__(
        self,
        program: Program,
        examples: Rounds,
        selection: Selection,
        modes: tuple[bool, ...] | None,
        dropout: bool,
        is_sum: bool,
    ) -> None:
        self._is_sum = is_sum
        self._program, self._examples, self._dropout = program, examples, dropout
        self.modes = module_modes(program.model) if modes is None else modes
        self.trainable = [pair for pair in stored_weights(program.model) if pair[1].requires_grad]
        self.parameters = select_parameters(self.trainable, selection)
        measured = list(self.parameters.values())
        self.dtype = torch.promote_types(measured[0].dtype, torch.float32)
        self.device, self.theta = measured[0].device, self.flatten(measured)
        self.shards = shards_on(common_mesh(program.model), sum(p.numel() for p in measured))
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._twin: Twin | None = None

    def flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([local(tensor).reshape(-1).to(self.dtype) for tensor in tensors])

    @property
    def interacting(self) -> bool:
        modules = zip(self._program.model.modules(), self.modes, strict=True)
        return any(isinstance(module, _BatchNorm) and training for module, training in modules)

    def losses(self, theta: Tensor, groups: Sequence[Batch], draw: int = 0) -> Tensor:
        """Each group's loss. A batch that is no round is this rank's part of one."""
        twin, losses = self._at(theta), theta.new_zeros(len(groups))
        for index, group in enumerate(groups):
            for batch, weight, noise in self._turns(group, draw, index):
                with self._pass(twin, batch, noise) as (program, data, _), torch.no_grad():
                    losses[index] += weight * program.loss(*program.predict(data))
        all_reduce(losses)
        return losses / self._ranks

    def gradient(self, theta: Tensor, groups: Sequence[Batch], draw: int = 0) -> Tensor:
        """Of the mean loss, in `theta`'s precision."""
        twin, size = self._at(theta), sum(group.size for group in groups)
        for index, group in enumerate(groups):
            for batch, weight, noise in self._turns(group, draw, index):
                with self._pass(twin, batch, noise) as (program, data, _):
                    loss = program.loss(*program.predict(data))
                    backward(loss, torch.full_like(loss, weight * group.size / size))
        return twin.take_gradient()

    def fisher_probe(self, theta: Tensor, group: Batch, draw: int) -> float:
        """‖Jᵀs‖² on one round, for a random s whose covariance is the loss's curvature."""
        ((batch, weight, noise),), total = self._turns(group, draw, 0), 0.0
        # A loss whose curvature has no known root is a difference of two such terms.
        for term, sign in enumerate((1, -1)):
            twin = self._at(theta)
            with self._pass(twin, batch, noise) as (program, data, _):
                output, target = program.predict(data)
                generator = torch_generator(draw, self._rank, device=self.device)
                signs = [random_signs(output.shape, output, generator)]
                heads = detached_heads(program, output, target)
                seeds = [seed for _, (seed,) in curvature_root(heads)(signs)]
                backward(output, math.sqrt(weight) * [*seeds, 0 * output.detach()][term].detach())
            total += sign * self._ranks * self.shards.norm(twin.take_gradient()) ** 2
            if not self._on_any_rank(len(seeds) > 1)[0]:
                break
        return total

    @cached_property
    def traits(self) -> Traits:
        batch, twin = self._examples.loop_batches[0], self._at(self.theta)
        with self._pass(twin, batch, 0) as (program, data, rules):
            streams = stream_states(self.device)
            output, target = program.predict(data)
            loss = program.loss(output, target)
            noisy, has_fisher = streams != stream_states(self.device), False
            with suppress(NoDerivative):
                has_fisher = bends(program, output, target)
            backward(loss, torch.ones_like(loss))
        is_sum = additive = False
        if batch.divisible and batch.size > 1 + 2 * self.interacting:
            pieces = [batch, *batch.cut(2)]
            whole, *halves = (self._calm_loss(twin, piece) for piece in pieces)
            mean = sum(h * p.size for h, p in zip(halves, pieces[1:], strict=True)) / batch.size
            is_sum = abs(whole - sum(halves)) < abs(whole - mean)
            additive = math.isclose(whole, sum(halves) if is_sum else mean, rel_tol=ADDITIVE)
        return Traits(*self._on_any_rank(noisy, bool(rules.kinks), has_fisher, is_sum, additive))

    def _calm_loss(self, twin: Twin, batch: Batch) -> float:
        with self._pass(twin, batch, 0, dropout=False) as (program, data, _), torch.no_grad():
            return float(program.loss(*program.predict(data)))

    def _at(self, theta: Tensor) -> Twin:
        with untouched(self.device):
            if self._twin is None or self._twin.dtype != theta.dtype:
                self._twin = None  # Its memory is free before the next one's is taken.
                self._twin = Twin(self._program, list(self.parameters), self.modes, theta.dtype)
            self._twin.load(theta)
        return self._twin

    def _turns(self, group: Batch, draw: int, index: int) -> list[tuple[Batch, float, int]]:
        """This rank's batches, with their weights in a mean over ranks and their draws of noise."""
        if not isinstance(group.data, Round):
            return [(group, 1.0, derive_seed(draw, index, self._rank))]
        batches, turns = group.data.batches, []
        for place in range(self._rank, self._ranks * -(-len(batches) // self._ranks), self._ranks):
            batch = batches[place % len(batches)]  # A rank without one must still take part.
            size = self._examples.loop_batch_size if self._is_sum else batch.size
            weight = self._ranks * size / group.size * (place < len(batches))
            turns.append((batch, weight, derive_seed(draw, index, place)))
        return turns

    @contextmanager
    def _pass(
        self, twin: Twin, batch: Batch, noise: int, dropout: bool = True
    ) -> Iterator[tuple[Program, Any, Rewrites]]:
        with untouched(self.device):
            data = map_leaves(lambda x: placed(x, self.device, twin.dtype), batch.copy().data)
            roll_call()
            seed_noise(noise, self.device)
            with twin.running(dropout and self._dropout) as (program, rules):
                yield program, data, rules

    def _on_any_rank(self, *facts: bool) -> list[bool]:
        all_reduce(votes := torch.tensor(facts, dtype=torch.int32, device=self.device))
        return (votes > 0).tolist()


@dataclass(frozen=True)
class ShardedForwardLoss:
    """`ForwardLoss` for a sharded model. Every rank must make the same calls."""

    snapshot: Passes
    factor: float = 1.0
    draw: int = 0

    @property
    def shards(self) -> Shards:
        return self.snapshot.shards

    def change_since(self, before: dict[nn.Parameter, Tensor]) -> Tensor:
        weights: Any = self.snapshot.parameters.values()
        return self.snapshot.theta - self.snapshot.flatten(before.get(p, p) for p in weights)

    def along(
        self, direction: Tensor, lengths: Iterable[float], batches: Sequence[Batch]
    ) -> Tensor:
        places = (self.snapshot.theta.add(direction, alpha=t) for t in lengths)
        losses = [self.snapshot.losses(theta, batches, self.draw) for theta in places]
        return self.factor * torch.stack(losses)

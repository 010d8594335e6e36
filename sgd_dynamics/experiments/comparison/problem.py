"""What all twins share: the starting weights, the loss, the examples and the update rule."""

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.checkpoints.weights import fingerprint
from sgd_dynamics.experiments.comparison.learner import Learner
from sgd_dynamics.objective import Examples, Objective, plain_module, untouched
from sgd_dynamics.objective.autograd import node_uses
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.trees import map_tensors, tensors
from sgd_dynamics.objective.isolation import seed_streams
from sgd_dynamics.objective.model.calling import Forward, LossFn, Program

MakeOptimizer = Callable[..., Optimizer]
MakeScheduler = Callable[[Optimizer], LRScheduler | None]


class Problem:
    """A copy of `model` and its loss, with the data frozen. The arguments are those of `compare`.

    `objective` is the mean loss over one fixed cut of all examples into batches: what full-batch
    twins descend and what all twins measure. `notes` say where the twins differ from the training
    that the user may have in mind.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        data: Any,
        *,
        lr: float,
        batch_size: int,
        forward: Forward | None = None,
        optimizer: MakeOptimizer = torch.optim.SGD,
        scheduler: MakeScheduler | None = None,
    ) -> None:
        if not 0 < lr < math.inf:
            raise ValueError(f"lr must be a positive number, not {lr}.")
        self.lr, self.batch_size = lr, whole_number("batch_size", batch_size, minimum=1)
        self._optimizer, self.scheduler, self.notes = optimizer, scheduler, list[str]()
        examples = Examples.read(data, batch_size=batch_size)
        self.n = len(examples)
        self.steps_per_epoch = math.ceil(self.n / batch_size)
        self.whole = _one_batch(examples)

        self.learner = Learner(Program(plain_module(model), loss_fn, forward))
        # Shuffled, since batch norm and other losses of a whole batch take consecutive examples.
        self.objective = self._objective(Examples.read(examples, shuffle=True))
        on_device = map_tensors(lambda tensor: tensor.to(self.objective.device), self.whole.data)
        self.whole = Batch(on_device, self.n, True)
        self._switch_off_dropout()
        self._check_weights(model)
        self._keeps_state = self._passes_change_it()

    def for_twin(self) -> Self:
        """The same problem, with a learner of its own."""
        other = copy.copy(self)
        other.learner = self._fresh()
        return other

    def batch(self, indices: Tensor) -> Any:
        """A copy of the examples at `indices`."""
        return self.whole.take(indices).data

    def objective_now(self, indices: Tensor) -> Objective:
        """`objective` for the learner's next step, which would take the batch at `indices`.

        A model with state gets one pass a step, and its noise is new, as under SGD.
        """
        if self._keeps_state:
            self.learner.loss(self.batch(indices))
            now = self._objective(self.objective.examples, like=self.objective)
        else:
            now = self.objective.at(self.learner.theta())
        return now.redrawn(int(torch.randint(2**62, ()))) if now.noisy else now

    def targets(self) -> Any:
        """Every example's target, in the stored order, or None unless they are one tensor."""
        program, batches = self._fresh().program, torch.arange(self.n).split(self.batch_size)
        with untouched(self.objective.device):
            targets = [program.predict(self.batch(indices))[1] for indices in batches]
        return torch.cat(targets).detach() if isinstance(targets[0], Tensor) else None

    def optimizer(self) -> Optimizer:
        return self._optimizer(list(self.learner.weights), lr=self.lr)

    @cached_property
    def checksum(self) -> int:
        """Identifies the starting weights, the buffers and the examples."""
        modules = self.learner.modules
        return fingerprint([*modules.parameters(), *modules.buffers(), *tensors(self.whole.data)])

    def _fresh(self) -> Learner:
        return Learner(self.learner.program, self.learner.has_dropout)

    @property
    def _trial_batch(self) -> Any:
        return self.batch(torch.arange(min(self.batch_size, self.n)))

    def _objective(self, examples: Examples, like: Objective | None = None) -> Objective:
        model, loss_fn, forward = self.learner.program
        options: dict[str, Any] = {"outside": self.learner.weights, "like": like}
        return Objective(model, loss_fn, examples, forward=forward, per_batch=True, **options)

    def _switch_off_dropout(self) -> None:
        """As the objective did, which moves no module to another branch of its code."""
        modules = list(self.learner.model.modules())
        switched = self.objective.modes != tuple(module.training for module in modules)
        for module, mode in zip(modules, self.objective.modes, strict=True):
            module.training = mode
        trial = self._fresh()
        with untouched(self.objective.device), trial.passes() as mode:
            trial.program.loss(*trial.program.predict(self._trial_batch))
        self.learner.has_dropout = mode.has_dropout
        if switched or mode.has_dropout:
            self.notes.append("Dropout is off in all twins, so that only their sampling differs.")
        if self.objective.noisy:
            self.notes.append(
                "The model or loss draws noise of its own. Every twin, GD too, trains with new "
                "noise at each step, and all are measured with one fixed draw."
            )

    def _check_weights(self, users_model: nn.Module) -> None:
        trial = self._fresh()
        with untouched(self.objective.device):
            nodes = node_uses([trial.loss(self._trial_batch)])
        leaves = {node.variable for node in nodes if hasattr(node, "variable")}
        if not leaves.isdisjoint(users_model.parameters()):
            raise ValueError(
                "The loss reaches your model through a global name inside a class, so a twin's "
                "loss would read your weights and not its own. Keep the model as an attribute, or "
                "write the loss as a function."
            )
        if any(isinstance(leaf, nn.Parameter) for leaf in leaves - set(trial.weights)):
            self.notes.append(
                "The loss uses weights that belong neither to the model nor to loss_fn, and they "
                "stay fixed. To train them, make loss_fn a module that holds them."
            )

    def _passes_change_it(self) -> bool:
        """Whether a pass moves state that later ones use, such as a counter or spectral norm's."""
        trial, losses = self._fresh(), []
        with untouched(self.objective.device):
            for _ in range(2):
                seed_streams(0, self.objective.device)
                losses.append(trial.loss(self._trial_batch))
        pairs = zip(_state(trial), _state(self.learner), strict=True)
        moved = not all(torch.equal(after, before) for after, before in pairs)
        return moved or not losses[0].allclose(losses[1], rtol=1e-7, atol=0, equal_nan=True)


def _state(learner: Learner) -> list[Tensor]:
    """Its buffers, but for running statistics, which training does not read."""
    modules = (m for m in learner.modules.modules() if not hasattr(m, "running_mean"))
    return [buffer.to_dense() for module in modules for buffer in module.buffers(recurse=False)]


def _one_batch(examples: Examples) -> Batch:
    whole, *others = merge(examples.batches)
    if others or not whole.divisible:
        raise ValueError(
            "Twins draw their own batches, so all examples must have one shape and run along the "
            "first dimension. Pad them to one length, and rearrange them in forward=."
        )
    return whole

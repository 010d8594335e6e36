"""One twin's own copy of the model and its loss, which computes what an `Objective` measures."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.calling import Program
from sgd_dynamics.objective.model.copying import private_copy


class _DropoutOff(Rewrites):
    """Only what removes dropout, so that batch norm still keeps its running statistics."""

    RULES: ClassVar[dict[Any, str]] = {
        function: name for function, name in Rewrites.RULES.items() if name.startswith("attention")
    }


class Learner:
    """A private copy of `program`. With `has_dropout`, its passes run with that switched off.

    `weights` are the trainable ones of the model, then those of a `loss_fn` that is a module.
    """

    def __init__(self, program: Program, has_dropout: bool = True) -> None:
        self.program, self.has_dropout = private_copy(program), has_dropout
        self.model = self.program.model
        modules = [part for part in self.program if isinstance(part, nn.Module)]
        self.modules = nn.ModuleList(modules)
        self.weights: list[Tensor] = [p for p in self.modules.parameters() if p.requires_grad]

    def passes(self) -> AbstractContextManager[Any]:
        """The context in which to call the program."""
        return _DropoutOff({}, None, False) if self.has_dropout else nullcontext()

    def loss(self, batch: Any) -> Tensor:
        with self.passes():
            return self.program.loss(*self.program.predict(batch))

    def theta(self) -> Tensor:
        return torch.cat([weight.detach().reshape(-1) for weight in self.weights])

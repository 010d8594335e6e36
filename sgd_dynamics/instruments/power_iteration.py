"""PyHessian's own power iteration, kept away from the user's model."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.estimation.parts import representative
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.objective.isolation import seed_streams


def pyhessian_eigenvalues(
    objective: Objective, k: int = 1, *, batch_size: int = 256, seed: int = 0, **options: Any
) -> list[float]:
    """What `pyhessian.hessian(model, loss_fn, dataloader=…).eigenvalues(top_n=k, **options)` finds.

    As there, the model is in evaluation mode, and the values are the largest in magnitude, in the
    order found. `seed` sets its random starts.
    """
    whole_number("k", k, minimum=1)
    whole_number("batch_size", batch_size, minimum=1)
    with untouched(objective.device), warnings.catch_warnings():
        try:
            from pyhessian import hessian
        except ImportError as error:
            raise ImportError('This needs: pip install "sgd_dynamics[pyhessian]"') from error
        # It clears the gradients that would leak.
        warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph=True")
        model = _StandIn(objective.evaluating(), batch_size)
        solver = hessian(model, lambda loss, _: loss, dataloader=model.batches())
        solver.device = objective.device
        seed_streams(seed, objective.device)
        return list(solver.eigenvalues(top_n=k, **options)[0])


class _StandIn(nn.Module):
    """Maps a batch's number to its loss. PyHessian may change its mode and its gradients."""

    def __init__(self, objective: Objective, batch_size: int) -> None:
        super().__init__()
        self.theta = nn.Parameter(objective.theta)
        sizes = [group.size for group in objective.examples.groups(batch_size)]
        self.parts = [
            representative(objective, indices) for indices in torch.arange(objective.n).split(sizes)
        ]

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        """Each holds its number once for each example, since PyHessian weights it by its length."""
        numbers = (torch.full((part.n,), number) for number, part in enumerate(self.parts))
        return [(inputs, inputs) for inputs in numbers]

    def forward(self, numbers: Tensor) -> Tensor:
        part = self.parts[int(numbers[0])]
        return part.batch_loss(self.theta, torch.arange(part.n))

"""`audit_order`: its arguments and their checks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.audit.epoch import FEWEST_BATCHES, audit_epoch
from sgd_dynamics.audit.ranks import Ranks
from sgd_dynamics.audit.reading import Reader, with_reader
from sgd_dynamics.audit.repeats import Ids
from sgd_dynamics.audit.result import OrderAudit
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.model.snapshot import Forward, Selection


def audit_order(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    loader: Iterable[Any],
    windows: Iterable[int] | int | None = None,
    *,
    batches: int | None = None,
    forward: Forward | None = None,
    parameters: Selection = None,
    ids: Ids | None = None,
    distributed: bool = True,
    seed: int = 0,
) -> OrderAudit:
    """How much noisier the gradients of `loader`'s order are than a uniform shuffle's.

    For windows of w consecutive batches with m examples, out of the n that are read,

        R(w) = mean ‖ḡ_window − g‖² / (tr C · (n − m)/(m(n − 1)))

    at the model's present weights, with dropout off. The model, the loader and the random streams
    are left as they were; only an iterator, which cannot be copied, is used up.

    Args:
        loader: a DataLoader, or any other iterable of batches.
        windows: numbers of batches. Default: 1, 2, 4, … up to a quarter of what is read.
        batches: the most to read. Default: an epoch, or 10,000 of a stream.
        forward: as for `Objective`.
        parameters: as for `Objective`.
        ids: batch -> one identifier for each example, to find repeats in an augmented stream.
        distributed: in a process group, audit the steps that the ranks' batches make together.
            All ranks must then make this call.
    """
    if isinstance(windows, int):
        windows = [windows]
    asked = [] if windows is None else [whole_number("A window", w, minimum=1) for w in windows]
    if batches is not None:
        whole_number("batches", batches, minimum=FEWEST_BATCHES)
    whole_number("seed", seed, minimum=0)
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    device = next(model.parameters(), torch.empty(0)).device
    ranks = Ranks(distributed, device)

    def objective_of(batch: Any) -> Objective:
        return Objective(model, loss_fn, [batch], forward=forward, parameters=parameters)

    def audit(reader: Reader) -> OrderAudit:
        return audit_epoch(reader, objective_of, asked, batches, ids, ranks, seed)

    with ranks.together():
        return with_reader(loader, audit, device)

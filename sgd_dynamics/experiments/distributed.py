"""Training under torchrun: every process draws the same batches and computes a share of each.

Unlike DistributedDataParallel over a padded order, this takes the steps that one process would,
also when the ranks do not divide the last batch of an epoch.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist

# Its default arguments keep any group that exists when it loads, which the first optimizer brings
# about. That group's threads would outlive destroy_process_group, and can abort Python's exit.
import torch.distributed.nn
from torch import Tensor

from sgd_dynamics.experiments.loop import Loop


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def usable_device(name: str) -> torch.device:
    """The device `name`, once a tensor has been made on it and read back.

    "auto" is the accelerator, or the CPU where there is none.
    """
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"Cannot use --device {name} ({cause}). Try --device cpu.") from error
    return probe.device


@contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """Join the other processes if torchrun started this one, each on its own accelerator."""
    if not dist.is_torchelastic_launched():
        yield
        return
    device = usable_device(device_name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def first_rank_first() -> Iterator[None]:
    """Let rank 0 run the block before the others, so that only it downloads."""
    if rank() != 0:
        dist.barrier()
    yield
    if rank() == 0 and dist.is_initialized():
        dist.barrier()


def from_first_rank(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]


def on_first_rank(work: Callable[[], Any]) -> Any:
    """The result of `work`, which only rank 0 does. If it is refused, every rank raises."""
    result, refusal = None, None
    if rank() == 0:
        try:
            result = work()
        except (ValueError, OSError) as error:
            from_first_rank((None, str(error)))
            raise
    result, refusal = from_first_rank((result, refusal))
    if refusal is not None:
        raise ValueError(refusal)
    return result


def backpropagate_in_parts(loop: Loop, indices: Tensor, *, chunk: int) -> Tensor:
    """`backpropagate` for a loss that is a mean over examples, shared between the ranks and
    computed at most `chunk` examples at a time."""
    share = indices[rank() :: world_size()]
    loss = torch.zeros((), device=indices.device)
    for start in range(0, len(share), chunk):
        part = share[start : start + chunk]
        term = loop.batch_loss(part) * (len(part) / len(indices))
        term.backward()
        loss += term.detach()
    parameters = [p for group in loop.optimizer.param_groups for p in group["params"]]
    if world_size() > 1:
        loss = _sum_over_ranks(parameters, loss)
    _as_one_pass([p for p in parameters if p.grad is not None], loss)
    return loss


def _as_one_pass(parameters: list[Tensor], loss: Tensor) -> None:
    """Deliver the gradients again, by one backward pass from the whole batch's loss.

    A tracker reads the step's loss and its clipping from that pass, and the parts would mislead it.
    """
    zero = sum(((p - p.detach()) * cast(Tensor, p.grad)).sum() for p in parameters)
    for parameter in parameters:
        parameter.grad = None
    (loss + zero).backward()


def _sum_over_ranks(parameters: list[Tensor], loss: Tensor) -> Tensor:
    """Sum the loss and all gradients in one message. A parameter that no rank used keeps None."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    uses = loss.new_tensor([p.grad is not None for p in parameters])
    pieces = [loss, uses, *gradients]
    message = torch.cat([piece.flatten() for piece in pieces])
    dist.all_reduce(message)
    loss, uses, *sums = message.split([piece.numel() for piece in pieces])
    for parameter, gradient, total, used in zip(parameters, gradients, sums, uses, strict=True):
        parameter.grad = gradient.copy_(total.view(gradient.shape)) if used else None
    return loss[0]

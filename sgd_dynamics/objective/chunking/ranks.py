"""Shares one objective's work among ranks."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from sgd_dynamics.objective.collectives import all_reduce, broadcast
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.model.snapshot import Snapshot


@dataclass(frozen=True)
class Ranks:
    """This process among the `count` that measure together."""

    rank: int = 0
    count: int = 1

    @classmethod
    def of(cls, distributed: bool) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if distributed else cls()

    def reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, in place."""
        if self.count > 1:
            all_reduce(tensor)
        return tensor


def require_same_on_all_ranks(examples: Examples, snapshot: Snapshot) -> None:
    """Compare checksums of the weights and the examples, and give all ranks the first's buffers."""
    data = [tensor for batch in examples.batches for tensor in tensors(batch.data)]
    sums = [sum(float(t.nansum()) for t in group) for group in ([snapshot.theta], data)]
    extremes = snapshot.theta.new_tensor([sums, [-value for value in sums]])
    all_reduce(extremes, dist.ReduceOp.MAX)
    weights_agree, examples_agree = torch.isclose(extremes[0], -extremes[1]).tolist()
    if not weights_agree:
        raise ValueError(
            "The ranks hold different weights. Wrap the model in DDP before measuring."
        )
    if not examples_agree:
        raise ValueError(
            "The ranks read different examples. Give every rank the whole data set, "
            "and let a sampler share it out."
        )
    for buffer in snapshot.frozen.program.model.buffers():
        broadcast(buffer)

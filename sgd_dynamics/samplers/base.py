"""What all schemes share: orders from a description, shards for ranks, and resuming."""

import re
from collections.abc import Iterator, Mapping, Sized
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.samplers.dealers import deals_out
from sgd_dynamics.samplers.passes import Pass, Passes, Place
from sgd_dynamics.seeds import numpy_generator


class EpochSampler(DistributedSampler[int]):
    """Visits n examples an epoch, in an order that depends only on the seed and the epoch.

    A scheme is two facts: `redraw_every`, the epochs between new random orders (None: never), and
    `flip_flop`, whether odd epochs run backwards. A scheme that these cannot describe overrides
    `order` instead. Either way it gets ranks, resuming, `ensemble` and a Brownian limit.

    `rank` and `world_size` default to those of the process group at the time of use. The base class
    tells Lightning that the order is already cut for each rank, so that it does not reshuffle it.
    Under Accelerate, which deals out the batches itself, every rank gives the whole order.
    """

    name: ClassVar[str]
    redraw_every: ClassVar[int | None] = 1
    flip_flop: ClassVar[bool] = False
    replacement: ClassVar[bool] = False
    # False where the order is built to differ from a uniform one, which the theory assumes.
    uniform: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()

    def __init__(
        self,
        dataset_or_length: Sized | int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        length = (
            len(dataset_or_length) if isinstance(dataset_or_length, Sized) else dataset_or_length
        )
        self.n = whole_number("The data set's length", length, minimum=1)
        self.seed = whole_number("seed", seed, minimum=0)
        self._ranks = None if rank is None and world_size is None else _ranks(rank, world_size)
        self._dealt = False
        self.passes = Passes()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n}, seed={self.seed})"

    # Orders

    def order(self, epoch: int) -> Tensor:
        """That epoch's indices over all ranks, int64; rank r takes every `world_size`-th from r.

        Where the ranks do not divide n, the first few indices are repeated at the end. A reversed
        epoch is the reverse of that padded order, so that it undoes the same batches.
        """
        draw, backwards = self.source(whole_number("epoch", epoch, minimum=0))
        order = self._padded(self._orders(self.seed, draw, 1, self.n)[0])
        return order.flip(0) if backwards else order

    def shard(self, epoch: int) -> Tensor:
        """This rank's part of `order(epoch)`, of length `len(self)`."""
        return self._padded(self._checked_order(epoch))[self.rank :: self.world_size]

    @classmethod
    def source(cls, epoch: int) -> tuple[int, bool]:
        """Which of the independent random orders an epoch uses, and whether it runs backwards."""
        draw = 0 if cls.redraw_every is None else epoch // cls.redraw_every
        return draw, cls.flip_flop and epoch % 2 == 1

    @classmethod
    def is_described(cls) -> bool:
        """Whether `source` tells the whole story, as it does unless `order` is overridden."""
        return cls.order is EpochSampler.order

    @classmethod
    def ensemble(
        cls, n: int, epochs: int, replicas: int, generator: torch.Generator | None = None
    ) -> Iterator[Tensor]:
        """Independent runs of the scheme: one (replicas, n) tensor of indices for each epoch."""
        device = "cpu" if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        if cls.is_described():
            return cls._described_ensemble(n, epochs, replicas, seed)
        runs = [cls(n, seed=seed + replica, rank=0, world_size=1) for replica in range(replicas)]
        return (torch.stack([run.shard(epoch) for run in runs]) for epoch in range(epochs))

    @classmethod
    def _described_ensemble(cls, n: int, epochs: int, replicas: int, seed: int) -> Iterator[Tensor]:
        drawn = None
        for epoch in range(epochs):
            draw, backwards = cls.source(epoch)
            if draw != drawn:
                drawn, orders = draw, cls._orders(seed, draw, replicas, n)
            yield orders.flip(1) if backwards else orders.clone()

    @classmethod
    def _orders(cls, seed: int, draw: int, replicas: int, n: int) -> Tensor:
        return torch.from_numpy(cls._draw(numpy_generator(seed, draw), replicas, n))

    @staticmethod
    def _draw(rng: np.random.Generator, replicas: int, n: int) -> np.ndarray:
        orders = np.tile(np.arange(n), (replicas, 1))
        return rng.permuted(orders, axis=1, out=orders)

    def _checked_order(self, epoch: int) -> Tensor:
        order = torch.as_tensor(self.order(epoch))
        if order.shape not in ((self.n,), (len(self) * self.world_size,)):
            raise ValueError(
                f"{type(self).__name__}.order must return {self.n} indices in one dimension, "
                f"not shape {tuple(order.shape)}"
            )
        return order

    def _padded(self, order: Tensor) -> Tensor:
        missing = len(self) * self.world_size - len(order)
        return torch.cat([order, order[torch.arange(missing) % self.n]]) if missing else order

    # Ranks

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._share()[0]

    @property
    def world_size(self) -> int:
        return self._share()[1]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """`world_size`, under the name that `DistributedSampler` gives it."""
        return self.world_size

    def __len__(self) -> int:
        return -(-self.n // self.world_size)

    def _share(self) -> tuple[int, int]:
        rank, world_size = self._ranks or _ranks()
        self._dealt = self._dealt or (world_size > 1 and deals_out())
        return (0, 1) if self._dealt else (rank, world_size)

    # Passes

    def __iter__(self) -> Pass:
        return Pass.over(self.passes, self.shard)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`. A position just loaded inside that epoch is kept."""
        self.passes.set_epoch(whole_number("epoch", epoch, minimum=0))

    def state_dict(self) -> dict[str, Any]:
        """The epoch and position of the next index to be handed out, and what defines the order.

        A loader's workers fetch ahead of training, and this position with them: with workers, save
        the state of torchdata's `StatefulDataLoader` instead.
        """
        place = self.passes.next_to_train(len(self))
        dealt = {"dealt": True} if self._dealt else {}
        return {"epoch": place.epoch, "position": place.position, **self._identity(), **dealt}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`, which a sampler built like this one saved."""
        self._dealt |= state.get("dealt", False)
        if self._dealt and not state["position"]:  # It may be from before Accelerate took over.
            state = {**state, "world_size": 1}
        for key, value in self._identity().items():
            if state.get(key, value) != value:
                raise ValueError(
                    f"The state was saved with {key}={state[key]!r}, but this sampler has "
                    f"{key}={value!r}. Build it as before, or start an epoch with set_epoch."
                )
        epoch = whole_number("epoch", state["epoch"], minimum=0)
        position = whole_number("position", state["position"], minimum=0)
        if position > len(self):
            raise ValueError(f"position {position} lies beyond the epoch's {len(self)} indices")
        self.passes.go_to(Place(epoch, position))

    def _identity(self) -> dict[str, Any]:
        return {"scheme": self.name, "n": self.n, "seed": self.seed, "world_size": self.world_size}


def _ranks(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Rank and world size, with the process group's in place of any that is missing."""
    grouped = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if grouped else 1
    world_size = whole_number("world_size", world_size, minimum=1)
    if rank is None:
        if world_size > 1 and not grouped:
            raise ValueError(f"world_size={world_size} needs rank= too: there is no process group")
        rank = dist.get_rank() if world_size > 1 else 0
    if whole_number("rank", rank, minimum=0) >= world_size:
        raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
    return int(rank), world_size

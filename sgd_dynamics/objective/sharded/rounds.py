"""Examples in rounds, of one batch for each rank: every rank takes part in every pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.examples import Examples


@dataclass(frozen=True)
class Round:
    """The `data` of a batch that is made of the loop's `batches`."""

    batches: Sequence[Batch]


@dataclass(frozen=True)
class Rounds(Examples):
    """Its batches are rounds, and its `batch_size` is that of `ranks` of the loop's batches."""

    ranks: int = 1

    @classmethod
    def dealt(cls, examples: Examples, ranks: int) -> "Rounds":
        size = ranks * (examples.batch_size or len(examples))
        rounds = _dealt(examples.groups(), ranks)
        kept = "population", "given", "design_effect", "augmented", "shares_draws"
        return cls(rounds, batch_size=size, ranks=ranks, **{k: getattr(examples, k) for k in kept})

    @property
    def loop_batches(self) -> list[Batch]:
        return [batch for each in self.batches for batch in each.data.batches]

    @property
    def loop_batch_size(self) -> int:
        return (self.batch_size or 1) // self.ranks

    @property
    def mixable(self) -> bool:
        """Whether single examples can be drawn into new batches."""
        shapes = {tuple(batch.example_shapes()) for batch in self.loop_batches}
        return len(shapes) == 1 and all(batch.divisible for batch in self.loop_batches)

    def groups(self, size: int | None = None) -> list[Batch]:
        """Rounds, or as many of the loop's batches together as hold `size` examples."""
        return _dealt(self.loop_batches, -(-size // self.loop_batch_size) if size else self.ranks)

    def shuffled(self, size: int, generator: torch.Generator) -> "Rounds":
        """In new batches of `size` if it is `mixable`, or else in a new order."""
        batches = self.loop_batches
        if self.mixable:
            (whole,) = merge(batches)
            batches = whole.take(torch.randperm(whole.size, generator=generator)).split(size)
        else:
            batches = [batches[i] for i in torch.randperm(len(batches), generator=generator)]
        return replace(self, batches=_dealt(batches, self.ranks))


def _dealt(batches: Sequence[Batch], count: int) -> list[Batch]:
    hands = (batches[start : start + count] for start in range(0, len(batches), count))
    return [Batch(Round(hand), sum(batch.size for batch in hand), False) for hand in hands]

"""From batches to steps: each one's gradient, and what a uniform shuffle's would vary by."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import pad

from sgd_dynamics.audit.ranks import Ranks
from sgd_dynamics.audit.windows import Step
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.seeds import numpy_generator, torch_generator

# Longer gradients are folded to this length. It is prime, so that no layer's rows line up.
SKETCH = 4093
_POOL_EXAMPLES, _POOL_BYTES, _POOL_BATCHES = 4096, 2**28, 8
_REFERENCE_BATCHES = 512
_ROUNDING = 1e-3


class Gradients:
    """Gradients of batches at the objective's weights, for each example, on the CPU in float64.

    A long gradient gets random signs and is folded, which keeps every inner product on average.
    The scatter of a batch's examples is estimated from the gradient of a random half of them.
    Where a half does not stand for its examples, as under batch norm, a `pool` of examples is kept
    instead, from which uniformly shuffled batches are made at the end.
    """

    def __init__(self, objective: Objective, first: Batch, ranks: Ranks, seed: int) -> None:
        self._objective, self._ranks = objective, ranks
        self._rng = numpy_generator(seed, 1, ranks.rank)
        self._is_sum = False
        self.dim = min(objective.dim, SKETCH)
        self._signs = None
        if objective.dim > SKETCH:
            coins = torch.randint(2, (objective.dim,), generator=torch_generator(seed, 0))
            self._signs = (2 * coins - 1).to(objective.device, objective.dtype)
        reduction = self._reduction(first)
        self._is_sum = reduction == "sum"
        self.pool = None if all(ranks.gather(reduction)) else Pool(self._rng, seed)

    def _reduction(self, batch: Batch) -> str | None:
        """Whether a batch's gradient is a "mean" or the "sum" of its halves', or else None."""
        objective = self._objective
        if objective.interacting or objective.noisy:
            return None
        if objective.separable or batch.size == 1:
            return objective.reduction
        # A model that returns its own loss shows this only in its gradients.
        whole, left, right = map(self.of, (batch, *batch.cut(2)))
        apart = left - right
        weight = (whole - right) @ apart / (apart @ apart or 1)
        for name, mix in (("sum", left + right), ("mean", right + weight * apart)):
            if np.linalg.norm(whole - mix) <= _ROUNDING * np.linalg.norm(apart):
                return name
        return None

    @property
    def folding_error(self) -> float:
        """The largest relative standard error that folding gives a squared norm."""
        return 0.0 if self._signs is None else math.sqrt(2 / SKETCH)

    def step(self, batch: Batch) -> Step:
        """The step that this batch and the other ranks' make together."""
        own = self.of(batch)
        total = self._ranks.sum(batch.size * np.append(own, 1))
        mean = total[:-1] / total[-1]
        if not np.isfinite(mean).all():
            raise ValueError("A batch's gradient is not finite. Check the weights and the data.")
        scatter = batch.size * np.square(own - mean).sum()
        if self.pool:
            self.pool.add(batch)
        elif half := batch.size // 2:
            part = self.of(batch.take(torch.from_numpy(self._rng.permutation(batch.size)[:half])))
            # A half that holds only ignored targets has no loss, and says nothing.
            distance = np.square(np.nan_to_num(part - own)).sum()
            scatter += (batch.size - 1) * distance / (1 / half - 1 / batch.size)
        return Step(round(total[-1]), mean, float(self._ranks.sum(np.array([scatter]))[0]))

    def of(self, batch: Batch) -> np.ndarray:
        gradient = self._objective.batch_gradient(batch.data, draw=int(self._rng.integers(2**31)))
        if self._signs is not None:
            gradient = pad(gradient * self._signs, (0, -len(gradient) % SKETCH))
            gradient = gradient.view(-1, SKETCH).sum(0)
        return gradient.cpu().double().numpy() / (batch.size if self._is_sum else 1)

    def pooled_trace(self, n: int, batch_size: int, steps: int) -> Estimate:
        """The tr C that would give the variance of uniformly shuffled batches from the pool."""
        assert self.pool is not None
        held, spreads = 0, []
        for batches in self.pool.shuffles(self._ranks, batch_size):
            found = np.array([self.of(batch) for batch in batches[:_REFERENCE_BATCHES]])
            held = len(found)
            spreads += list(np.square(found - found.mean(0)).sum(1) * held / (held - 1))
            if len(spreads) + held > min(steps, _REFERENCE_BATCHES):
                break
        # The pool is itself a sample, whose error more shuffles of it do not shrink.
        share = 1 / len(spreads) + max(0, 1 - held * batch_size / n) / held
        scale = batch_size * (n - 1) / n
        return Estimate(
            scale * float(np.mean(spreads)), scale * math.sqrt(np.var(spreads, ddof=1) * share)
        )


class Pool:
    """A uniform sample of bounded size: the examples whose random keys lie below a falling bar."""

    def __init__(self, rng: np.random.Generator, seed: int) -> None:
        self._rng, self._seed, self._bar = rng, seed, 1.0
        self._batches: list[Batch] = []
        self._keys = np.empty(0)

    def add(self, batch: Batch) -> None:
        if self._batches and batch.example_shapes() != self._batches[0].example_shapes():
            raise ValueError(
                "The examples of a batch affect each other (batch norm, noise or a joint loss), so "
                "the audit must mix batches of its own, but their shapes differ. Pad all batches "
                "to one shape, or audit the model in evaluation mode."
            )
        keys = self._rng.random(batch.size)
        if len(kept := np.flatnonzero(keys < self._bar)):
            self._batches.append(batch.take(torch.from_numpy(kept)))
            self._keys = np.append(self._keys, keys[kept])
        affordable = _POOL_BYTES * batch.size // batch.nbytes
        if len(self._keys) > max(2 * _POOL_BATCHES * batch.size, min(_POOL_EXAMPLES, affordable)):
            self._lower(0.75 * self._bar)

    def _lower(self, bar: float) -> None:
        kept = np.flatnonzero(self._keys < bar)
        self._batches = [merge(self._batches)[0].take(torch.from_numpy(kept))]
        self._keys, self._bar = self._keys[kept], bar

    def shuffles(self, ranks: Ranks, batch_size: int) -> Iterator[list[Batch]]:
        """All ranks' examples in whole batches, shuffled anew without end."""
        self._lower(min(ranks.gather(self._bar)))
        (everything,) = merge(ranks.gather(self._batches[0]))
        rng = numpy_generator(self._seed, 2)
        whole = everything.size // batch_size * batch_size
        while True:
            order = torch.from_numpy(rng.permutation(everything.size)[:whole])
            yield everything.take(order).split(batch_size)

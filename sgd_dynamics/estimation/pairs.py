"""Pairs of independent samples, and how many examples are drawn for a value."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

from sgd_dynamics.estimation.pool import Pool
from sgd_dynamics.estimation.sample import Sample, varies
from sgd_dynamics.objective import Objective
from sgd_dynamics.seeds import torch_generator
from sgd_dynamics.statistics import Reading

# Sizes at an accuracy of 5%. They change with the inverse of its square.
USUAL_ACCURACY = 0.05
FIRST_SIZE, FEWEST = 192, 64  # of each of the first two samples, and where examples are sequences
MOST_DRAWN = 2048  # for one value, on each side of the pairs
MOST_REPEATS = 8  # of a small training set under noise, likewise
LARGEST_POOL = 16_384
POOL = "pool"  # In the state: the size of the pool that the last measurement needed.
AIM = 0.95  # of the accuracy, when more examples are drawn
POOL_SHARE = 0.4  # of the allowed variance
POOL_OVER_SAMPLE = 8
MOST_TURNS = 4
# Below this many weights and bytes of graph over all examples, Python takes most of the time.
SMALL_WORK = 2**25

Measure = Callable[[Sample, Sample], list[Reading]]


def worth_drawing(objective: Objective, population: int, accuracy: float) -> bool:
    """Not if the objective is exact, and samples would save little work on it."""
    if objective.n < population or varies(objective):
        return True
    few = objective.n <= 4 * FIRST_SIZE * (USUAL_ACCURACY / accuracy) ** 2
    if few or objective.sharded:
        return not few
    return objective.n * objective.dim + objective.chunks.graph_bytes > SMALL_WORK


class Pairs:
    """The draws follow from `seed` and the values alone. `state` carries the pool's size on."""

    def __init__(self, pool: Pool, accuracy: float, seed: int, state: dict[str, Any]) -> None:
        self.pool, self._accuracy, self._seed, self._state = pool, accuracy, seed, state
        self._effort = (USUAL_ACCURACY / accuracy) ** 2
        self._drawn: dict[tuple[int, int, int], tuple[Sample, Sample]] = {}
        self._pool_needed = 0.0
        self.examples = 0  # in all the samples so far
        # A trace varies over the examples at least as much as the scores do.
        for _ in range(2):
            self._grow(max(state.get(POOL, 0), self._pool_size(pool.unevenness())))

    @cached_property
    def first_size(self) -> int:
        return self.size(max(FIRST_SIZE / math.sqrt(self.pool.positions), FEWEST))

    def size(self, usual: float = FIRST_SIZE) -> int:
        most = MOST_REPEATS // 4 * self.pool.population
        return min(math.ceil(max(usual * self._effort, FEWEST / 2)), most)

    def pair(self, size: int | None = None, turn: int = 0) -> tuple[Sample, Sample]:
        """Only the first pair and the latest keep their graphs."""
        key = size or self.first_size, turn, self.pool.size
        for other, pair in self._drawn.items():
            if other not in (key, (self.first_size, 0, self.pool.size)):
                for sample in pair:
                    sample.release()
        if key not in self._drawn:
            generator = torch_generator(self._seed, *key)
            first, second = (self.pool.draw(key[0], generator) for _ in range(2))
            # Vectors are sought on the first, and only a sample with that term shows its own.
            if self.pool.has_rare_term and second.gradient().norm() > first.gradient().norm():
                first, second = second, first
            self._drawn[key] = first, second
            self.examples += first.objective.n + second.objective.n
        return self._drawn[key]

    def refined(
        self, measure: Measure, on_all: Callable[[Objective], list[Reading]] | None = None
    ) -> list[Reading]:
        """Draw further pairs until the first reading meets the accuracy, or a limit is reached.

        A later pair may give fewer readings. Where it would be as large as the training set,
        `on_all` is given that instead.
        """
        pool, pair = self.pool, self.pair()
        readings, drawn = measure(*pair), pair[0].objective.n
        for turn in range(1, MOST_TURNS + 1):
            most = min(MOST_DRAWN, MOST_REPEATS * pool.population) * self._effort
            factor, room = pool.factor, most - drawn
            target = self._target(first := readings[0], drawn)
            kept = drawn if pool.factor == factor else 0  # A smaller pool's draws have its error.
            if target is None or (kept and first.drawn <= target) or room < self.first_size / 2:
                break
            # The inverses of independent readings' variances add up.
            wanted = drawn * first.times_for(1 / (1 / target - 1 / first.drawn) if kept else target)
            size = min(max(wanted, self.first_size / 2), 16 * drawn, room)
            if on_all and 2.5 * size >= pool.population and (whole := pool.whole()):
                self.examples += whole.n
                latest = on_all(whole)
                return [*latest, *readings[len(latest) :]]
            pair = self.pair(math.ceil(size), turn)
            latest, added = measure(*pair), pair[0].objective.n
            if kept < added and 4 * added * latest[0].drawn < kept * readings[0].drawn:
                kept = 0  # Those samples were too small for their errors to average out.
            # By the variance that was expected, as a low value tends to come with a low one.
            share = 1 / (1 + first.drawn_on(added / kept) / first.drawn) if kept else 1.0
            drawn = kept + added
            joined = (a.joined(b, share) for a, b in zip(readings, latest, strict=False))
            readings = [*joined, *readings[len(latest) :]]
        return readings

    def _target(self, reading: Reading, drawn: int) -> float | None:
        """The variance that draws may leave; None if all is well. The pool grows, if it must."""
        value, variance, pooled, steep = reading
        allowed, factor = (self._accuracy * value) ** 2, self.pool.factor
        if allowed > 0 and factor:
            self._pool_needed = max(self._pool_needed, self._pool_size(pooled / factor / value**2))
            self._state[POOL] = self._pool_needed
        if not variance + pooled > allowed > 0:
            return None
        needed = self._pool_needed * (pooled > allowed * (1 + POOL_SHARE) / 2)
        if steep > allowed:  # Both samples share the excess of a small pool's own eigenvalue.
            size = min(drawn * reading.times_for(allowed), MOST_DRAWN * self._effort)
            needed = max(needed, POOL_OVER_SAMPLE * size)
        self._grow(needed)
        pooled *= self.pool.factor / factor if factor else 1
        # Where the pool cannot reach the accuracy, far more draws would add little.
        return max(AIM**2 * allowed - pooled, pooled / 2, allowed / 4)

    def _pool_size(self, variance: float) -> float:
        """For a value whose terms have this variance over their mean's square."""
        if not variance > 0:
            return 0.0
        return 1 / (POOL_SHARE * self._accuracy**2 / variance + 1 / self.pool.population)

    def _grow(self, size: float) -> None:
        # One outlier can hold much of a trace, and only scoring all the data is sure to find it.
        whole = self.pool.size < size and self.pool.population < 2 * size
        self.pool.grow(
            min(self.pool.population if whole else size, LARGEST_POOL * max(self._effort, 1))
        )

"""The traces of a sharded model, from the gradients and products of whole rounds.

The gradient of B examples lies tr C/B from the mean, in square. The Fisher trace and the Hessian's
are means of random probes, with one probe on each round.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from sgd_dynamics.estimation.estimator import Subject
from sgd_dynamics.estimation.pairs import USUAL_ACCURACY
from sgd_dynamics.linalg import Estimate, random_signs
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.sharded.objective import ShardedObjective
from sgd_dynamics.seeds import derive_seed, torch_generator
from sgd_dynamics.statistics import scatter, skewed

FEWEST, MOST = 16, 256  # rounds for one trace. The most is at an accuracy of 5%.


class RoundTraces:
    """With an `accuracy`, `objective_on(limit)` gives as many examples as the rounds need."""

    def __init__(
        self,
        objective: ShardedObjective,
        objective_on: Callable[[int], Objective],
        population: int,
        accuracy: float | None,
        seed: int,
    ) -> None:
        self._objective, self._population, self._seed = objective, population, seed
        self._accuracy = accuracy or USUAL_ACCURACY
        self._most = max(FEWEST, math.ceil(MOST * (USUAL_ACCURACY / self._accuracy) ** 2))
        examples, batches = objective.examples, self._most * objective.examples.ranks
        size = examples.loop_batch_size
        if objective.passes.traits.additive and examples.mixable:  # Small batches are cheaper.
            size = max(1, min(size, len(examples) // batches))
        if accuracy and len(examples) < size * batches:
            examples = objective_on(size * batches).examples  # type: ignore[assignment]
        self._examples = examples.shuffled(size, torch_generator(seed, 0))
        self._unseen = 1 if objective.noisy else max(0.0, 1 - len(examples) / population)

    def trace(self, subject: Subject) -> Estimate:
        if subject.name in ("covariance", "empirical_fisher"):
            return self._moments[subject.name]
        if subject.name == "fisher":
            return skewed(self._probed(lambda part, _: part.fisher_probe()))

        def hutchinson(part: ShardedObjective, draw: int) -> float:
            generator = torch_generator(self._seed, 1, draw, part.shards.index, device=part.device)
            signs = random_signs((part.dim,), part.passes.theta, generator)
            return part.shards.dot(signs, subject.matrix(part) @ signs)

        found = self._probed(hutchinson)
        return Estimate(found.value, math.nan) if self._objective.flaw else found

    def _part(self, group: Batch, draw: int) -> ShardedObjective:
        examples = replace(self._examples, batches=[group])
        return self._objective.part(examples, derive_seed(self._seed, 2, draw))

    def _probed(self, probe: Callable[[ShardedObjective, int], float]) -> Estimate:
        """Where the rounds run out, each is probed again."""
        rounds = self._examples.batches
        sizes, values = [], []
        for draw in range(self._most):
            group = rounds[draw % len(rounds)]
            sizes.append(group.size)
            values.append(probe(self._part(group, draw), draw))
            if self._is_enough(found := _mean(sizes, values), len(values)):
                break
        if len(values) <= len(rounds) or not self._unseen:
            return found
        means = [
            _mean(sizes[i :: len(rounds)], values[i :: len(rounds)]) for i in range(len(rounds))
        ]
        between = _mean(sizes[: len(rounds)], [mean.value for mean in means]).stderr
        return Estimate(found.value, math.sqrt(found.stderr**2 + self._unseen * between**2))

    @cached_property
    def _moments(self) -> dict[str, Estimate]:
        """Each round's distance from the mean of the earlier ones is a term of its own."""
        first, *others = self._examples.batches[: self._most + 1]
        if not others:
            return dict.fromkeys(("covariance", "empirical_fisher"), Estimate(math.nan, math.nan))
        shards, seen, mean = self._objective.shards, first.size, self._part(first, 0).gradient()
        terms, slopes = [], []
        for draw, group in enumerate(others, 1):
            deviation = self._part(group, draw).gradient()
            slopes.append(shards.dot(deviation, mean))
            share = group.size / (seen + group.size)
            terms.append(seen * share * shards.norm(deviation.sub_(mean)) ** 2)
            mean.add_(deviation, alpha=share)
            seen += group.size
            if self._is_enough(spread := _mean([1] * len(terms), terms), len(terms)):
                break
        # Rounds are drawn without replacement, but the model's noise is new for each.
        finite = 0 if self._objective.noisy else 1 / self._population
        square = shards.norm(mean) ** 2 - spread.value * (1 / seen - finite)
        unseen = math.sqrt(max(0.0, 1 - seen * finite))
        effects = [term + 2 * unseen * slope for term, slope in zip(terms, slopes, strict=True)]
        trace, error = spread.value * (1 - finite), _mean([1] * len(terms), effects).stderr
        return {
            "covariance": skewed(Estimate(trace, spread.stderr)),
            "empirical_fisher": skewed(Estimate(trace + square, error)),
        }

    def _is_enough(self, found: Estimate, count: int) -> bool:
        return count >= FEWEST and not found.stderr > self._accuracy * abs(found.value)


def _mean(sizes: list[int], values: list[float]) -> Estimate:
    weights = torch.tensor(sizes, dtype=torch.float64, device="cpu")
    mean = float(weights @ weights.new_tensor(values) / weights.sum())
    return Estimate(mean, math.sqrt(scatter(mean, sizes, values) / sum(sizes)))

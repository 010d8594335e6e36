"""A uniform pool of examples, scored by one forward pass, and weighted draws from it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sgd_dynamics.estimation.sample import Sample, batch_numbers, by_steps, uniform_design, varies
from sgd_dynamics.estimation.scores import Scores, score
from sgd_dynamics.linalg import Estimate, random_signs
from sgd_dynamics.objective import Objective, untouched
from sgd_dynamics.objective.chunking.outputs import Outputs, scan
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.evenness import by_kind
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.seeds import torch_generator
from sgd_dynamics.statistics import Design, Terms, batch_variance_factor, on_host, skewed

# The shares of the chances that follow the curvature and the noise. The rest is spread evenly.
SHARES = (0.6, 0.3)
# Under batch statistics an example's score changes with its batch, and so says less.
INTERACTING_SHARES = (0.5, 0.2)
DRAWN_BATCHES = 6  # in a sample whose error is taken from whole batches
# The same where a kind of batch may be rare, as a branch under noise that a batch shares.
SHARED_DRAWS, SHARED_EXAMPLES = 24, 4096
STRATA = 12  # However large they are, if each has its own draw of an augmentation.
# The same where a rare draw has so many times the usual curvature.
STEEP_DRAWS, STEEP = 144, 3.0
UNEVEN_DIVISORS = 0.05  # their relative variance, as under a rare class of great weight
LOSS_PARTS, LOSS_DRAWS = 32, 192


class Pool:
    """It starts as `objective`'s examples, and grows to those of `objective_on(limit)`."""

    def __init__(
        self, objective: Objective, objective_on: Callable[[int], Objective], population: int
    ) -> None:
        self._objective, self._objective_on, self.population = objective, objective_on, population
        self._design, self.examples = uniform_design(objective, population), objective.examples
        # More of a stream that drifts would be no better a sample.
        self._exhausted = objective.n >= population or math.isnan(self._design.effect)
        self._varies = varies(objective)
        self._scores = torch.zeros(0, len(Scores._fields), dtype=torch.float64, device="cpu")
        self._scaled: Scores | None = None
        self._has_rare_draw = False
        self.loss = self._loss()

    @property
    def size(self) -> int:
        return len(self.examples)

    @property
    def factor(self) -> float:
        return batch_variance_factor(self.population, self.size)

    @property
    def positions(self) -> float:
        """How many predictions an example asks for."""
        if len(self._scores):
            return float(Scores(*self._scores[0]).positions)
        if not self._objective.separable:
            return 1.0
        probe = self._objective.chunks.probe  # Padded text cannot be regrouped, and has no scores.
        shapes = [head.shape for head in probe.outputs if head.dim() == 3]
        return float(max((min(shape[1:]) for shape in shapes if shape[0] == probe.size), default=1))

    @property
    def has_rare_term(self) -> bool:
        """Whether some batches have a term that the others lack."""
        objective = self._objective
        return objective.separable and math.isinf(objective.divisor_spread)

    def grow(self, size: float) -> None:
        """To a multiple of its first size, as far as the data allows."""
        if size > self.size and not self._exhausted:
            size = math.ceil(size / self._objective.n) * self._objective.n
            examples = self._objective_on(size).examples
            # Later examples may have other shapes.
            if not self._objective.regroupable or len(merge(examples.batches)) == 1:
                self.examples = examples
            self._exhausted = self.size >= self.population or self.size < 0.9 * size

    def whole(self) -> Objective | None:
        """The objective of all the data, if the pool can hold that and it has no noise."""
        # A small set is drawn several times instead.
        if self._objective.noisy or (self._varies and self._objective.n >= self.population):
            return None
        self.grow(self.population)
        return self._objective.part(self.examples) if self.size >= self.population else None

    def unevenness(self) -> float:
        """The variance of the scores over the square of their mean, for the more uneven kind."""
        if not self._objective.regroupable:
            return 0.0
        scores = self._all_scores()
        shares = (_shares(each) * len(each) for each in (scores.curvature, scores.noise))
        return max(float(each.var()) for each in shares)

    def draw(self, size: int, generator: torch.Generator) -> Sample:
        """About `size` examples: by their scores, or else in whole batches of equal chance."""
        if not self._objective.regroupable:
            return self._draw_batches(size, generator)
        objective, scores = self._objective, self._all_scores()
        batch_size = objective.examples.batch_size or objective.n
        size = max(size, batch_size) if objective.interacting else size
        by_curvature, by_noise = INTERACTING_SHARES if objective.interacting else SHARES
        wishes = by_curvature * _shares(scores.curvature) + by_noise * _shares(scores.noise)
        wishes += (1 - by_curvature - by_noise) / self.size
        # Under noise an example may be drawn again, each time with other noise.
        size = size if objective.noisy else min(size, self.size)
        chances = size * wishes if objective.noisy else _capped(wishes, size)
        noise = torch.rand(self.size + 1, generator=generator, dtype=torch.float64, device="cpu")
        order = (scores.kind + noise[1:]).argsort()
        places = torch.arange(size, device="cpu")
        steps = places + noise[0]
        chosen = order[torch.searchsorted(chances[order].cumsum(0), steps).clamp(max=self.size - 1)]
        weights, group = size / (self.size * chances[chosen]), None
        if objective.interacting:
            # Groups whose weighted statistics are about as noisy as those of a real batch.
            groups = max(1, round(float(weights.sum() ** 2 / weights.square().sum()) / batch_size))
            places = _shuffled(size, generator)
            group = math.ceil(size / groups)
        # An example that is always drawn still varies, if its noise or its batch is drawn anew.
        settled = chances[chosen[places]] * (not (objective.interacting or objective.noisy))
        design = Design(self.factor, weights[places], settled, places)
        examples, draw = self.examples.take(chosen[places]), _first_draw(generator)
        return Sample(objective.weighted(examples, weights[places], group, draw), design, draw)

    def batches(
        self, size: int, first: int, count: int, generator: torch.Generator, spread: bool = False
    ) -> Examples:
        """Up to `count` whole batches of this size, after the `first` ones in a random order.

        Where the grouping matters and the loop draws it at random, so does this. Otherwise, with
        `spread`, each kind of batch gets its share.
        """
        examples = self.examples
        run, *others = merge(examples.batches)
        each = self.size // size
        if self._varies and examples.mixed and run.divisible and each and not others:
            orders = [_shuffled(self.size, generator) for _ in range(1 + (first + count) // each)]
            rows = torch.cat([order[: each * size] for order in orders])
            return examples.take(rows[first * size : (first + count) * size])
        groups = examples.groups(size)
        whole = [group for group in groups if group.size == size or examples.given] or groups
        order = _shuffled(len(whole), generator)[first : first + count]
        if spread and count < len(whole):
            steps = torch.arange(count, device="cpu") * len(whole) + order[0]
            order = self._by_kind(whole)[steps // count][_shuffled(count, generator)]
        return replace(examples, batches=[whole[index] for index in order.tolist()])

    def _draw_batches(self, size: int, generator: torch.Generator) -> Sample:
        objective, effect = self._objective, self._design.effect
        batch_size = self.examples.batch_size or self.size
        mixed = effect == 1 and not (self.examples.given or objective.interacting)
        mixed = mixed and objective.separable and not self._has_kinds
        count = max(math.ceil(size / batch_size), 1 if mixed else DRAWN_BATCHES)
        many = min(SHARED_DRAWS, SHARED_EXAMPLES // batch_size) * self._has_kinds
        count = max(count, STRATA * self.examples.shares_draws)
        self.grow(4 * max(count * batch_size, SHARED_EXAMPLES * self._has_kinds))
        count = max(count, many, self._shared_draws)
        examples = self.batches(batch_size, 0, count, generator, spread=effect > 1)
        if objective.noisy:
            examples = replace(examples, batches=list(islice(cycle(examples.groups()), count)))
        ones = torch.ones(len(examples), dtype=torch.float64, device="cpu")
        chances = ones * (0 if self._varies else len(examples) / self.size)
        cells = None if mixed else batch_numbers(examples)
        design = Design(
            self.factor, ones, chances, ones.cumsum(0), effect, cells, by_steps(objective)
        )
        draw = _first_draw(generator)
        return Sample(objective.part(examples, draw), design, draw)

    @cached_property
    def _shared_draws(self) -> int:
        """How many draws of noise a sample needs, if one draw serves a whole batch."""
        if not self._objective.shares_noise:
            return 0
        if self._has_rare_draw:
            return STEEP_DRAWS
        objective, generator = self._objective, torch_generator(0, device=self._objective.device)
        batch = replace(objective.examples, batches=objective.examples.groups()[:1])
        signs = random_signs((objective.dim,), objective.theta, generator)

        def steepness(draw: int) -> Tensor:
            product = objective.part(batch, objective.first_draw + draw).hessian_product
            return product(normalize(product(signs), dim=0)).norm()

        sizes = torch.stack(list(map(steepness, range(2 * SHARED_DRAWS))))
        return STEEP_DRAWS if sizes.max() > STEEP * sizes.median() else SHARED_DRAWS

    def _by_kind(self, batches: list[Batch]) -> Tensor:
        return self._objective.shared(("kinds", len(batches)), lambda: by_kind(batches))

    @property
    def _has_kinds(self) -> bool:
        """Whether batches differ as wholes, so that a few may all be of one kind, and agree."""
        objective = self._objective
        weighted = objective.separable and objective.divisor_spread > UNEVEN_DIVISORS
        return weighted or self._design.effect > 1

    def _loss(self) -> Estimate:
        """On the first examples, which are the same at every step."""
        objective = self._objective
        if objective.regroupable:
            by_batch = self._design.cells is not None
            size = objective.chunks.batch_size if by_batch else max(objective.n // LOSS_PARTS, 2)
            table = self._scan(lambda out: torch.cat([out.losses(size), score(out)], dim=1), 2)
            losses = Terms(objective.factor * table[:, 0], table[:, 1].cumsum(0).long())
            self._scores = table[:, 2:]
        elif self._objective.shares_noise:
            groups = objective.examples.groups()
            draws = groups * math.ceil(LOSS_DRAWS / len(groups))
            many = objective.part(replace(objective.examples, batches=draws), 0)
            design = replace(self._design, cells=batch_numbers(many.examples))
            losses = Sample(many, design).losses()
            # Each row holds the same batches, so a draw and not a batch stands out in a column.
            table = losses.values.abs().view(len(draws) // len(groups), -1)
            usual = table.median(0).values.clamp(min=table.median())
            self._has_rare_draw = bool((table > STEEP * usual).any())
            return skewed(design.read(losses).estimate)
        else:
            losses = Sample(objective, self._design).losses()
        return skewed(self._design.read(losses).estimate)

    def _all_scores(self) -> Scores:
        if len(self._scores) < self.size:
            self._scores = torch.cat([self._scores, self._scan(score)])
        if self._scaled is None or len(self._scaled.noise) < self.size:
            self._scaled = Scores(*self._scores.T).for_inputs(merge(self.examples.batches)[0])
        return self._scaled

    def _scan(self, visit: Callable[[Outputs], Tensor], more_columns: int = 0) -> Tensor:
        """For the examples that have no scores yet."""
        width, chunks = len(Scores._fields) + more_columns, self._objective.chunks
        with untouched(self._objective.device):
            return on_host(scan(chunks, self.examples, len(self._scores), visit, width))


def _shuffled(count: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(count, generator=generator, device="cpu")


def _first_draw(generator: torch.Generator) -> int:
    """Each sample has noise and probes of its own."""
    return int(torch.randint(2**30, (), generator=generator, device="cpu"))


def _shares(scores: Tensor) -> Tensor:
    return scores / scores.sum() if scores.sum() > 0 else torch.full_like(scores, 1 / len(scores))


def _capped(wishes: Tensor, total: int) -> Tensor:
    """Chances in proportion to `wishes` but at most 1, whose sum is `total`."""
    largest = wishes.topk(total).values
    rest = wishes.sum() - largest.cumsum(0) + largest
    # The scale, if the largest 0, 1, 2, … are certain. It is right once the next one is below 1.
    scales = (total - torch.arange(total, device="cpu")) / rest
    return (wishes * scales[(scales * largest <= 1 + 1e-9).int().argmax()]).clamp(max=1)

"""A growing sample of the loop's batches, as the data was when they were read."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import combinations, islice
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from sgd_dynamics.objective.collectives import all_reduce, gather
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.evenness import design_effect, power_sums, reads_vary_together
from sgd_dynamics.objective.data.examples import NO_EXAMPLES, Examples, source_of, usual_size
from sgd_dynamics.objective.data.loader import WEIGHTED, Reading
from sgd_dynamics.objective.data.seeded_reads import Seeder, on_copy
from sgd_dynamics.objective.data.sources import Indexed, fitting
from sgd_dynamics.objective.data.stamps import stamp
from sgd_dynamics.objective.data.streams import MOST_BYTES, SPARE_EXAMPLES, Streamed
from sgd_dynamics.objective.data.trees import equal, map_tensors, tensors
from sgd_dynamics.samplers import Incremental
from sgd_dynamics.seeds import derive_seed

TRIAL_BATCHES, REREADS, SMALL_READS = 4, 3, 64
SHARING_ROWS, SHARING_READS = 64, 16
COMPARED_EXAMPLES = 128  # of data that code has to read, unless its stamp has changed


class Pool:
    """Batches like the loop's: a larger sample begins with a smaller one.

    A loop that shuffles is as well described by any uniform draw. Of another, whole batches are
    taken, spread evenly over the epoch. Single examples give a far better sample of sorted data,
    and are taken if `independent` says that the loss does not care which share a batch.
    `regrouped` then tells that the loop's own batches hold like examples.

    With `together`, ranks that each have data of their own put their samples together.
    """

    def __init__(
        self,
        reading: Reading,
        *,
        seed: int,
        prepare: Callable[[Any], Any] | None,
        independent: Callable[[Examples], bool],
        device: torch.device,
        together: bool,
    ) -> None:
        self.reading, self._seed, self._prepare, self._device = reading, seed, prepare, device
        self._independent = independent
        self.source = source_of(
            reading, seed, reading.uniform or reading.scheme == WEIGHTED, device
        )
        self.regrouped = False
        self.batch_size = reading.batch_size
        self._gathers, self._shares = together and reading.ranks == 1, 1
        self._groups: dict[int, Batch] = {}
        self._first_read: dict[int, Batch] = {}  # A stream's first batches, before `prepare`
        self._samples: dict[int | None, Examples] = {}
        self._epochs: list[list[Batch]] = []  # after the first, under other draws
        self._several: dict[int, Examples] = {}
        self._stamp = self._stamp_of(reading)

    def sample(self, limit: int | None) -> Examples:
        """Whole batches of up to `limit` examples, or all. It is never less than the first one."""
        if limit not in self._samples:
            if not self._groups and limit is not None:
                self._consider_single_examples(limit)
            examples = self._gathered(limit) if self._gathers else self._own(limit)
            self._samples[limit] = replace(
                examples,
                mixed=self.source.mixed,
                augmented=self.augments,
                recollated=self._recollated,
            )
        return self._samples[limit]

    def draws(self, count: int, shared: bool) -> Examples:
        """About so many batches. Past the data's end, whole epochs are read under other draws.

        If one draw is `shared` by a whole batch, only the batches are independent.
        """
        examples = self.sample(count * (self.batch_size or 1))
        groups = self._whole(examples.groups())
        ended = not self.source.choose(None)[len(examples.groups()) :]
        epochs = math.ceil(count / len(groups)) if ended else 1
        while len(self._epochs) < epochs - 1:
            turn = len(self._epochs) + 1
            seed = derive_seed(self._seed, turn)
            source = source_of(self.reading, seed, self.source.mixed, self._device)
            raw = source.read(numbers := source.choose(None))
            later = [turn * len(numbers) + number for number in numbers]
            self._epochs.append(self._whole(self._prepared(raw, later)))
        groups += [group for epoch in self._epochs[: epochs - 1] for group in epoch]
        if len(groups) not in self._several:
            population = max(examples.population, sum(group.size for group in groups))
            self._several[len(groups)] = replace(
                Examples.of(groups, population, self.batch_size),
                design_effect=max(2.0, groups[0].size) if shared else examples.design_effect,
                mixed=self.source.mixed,
                augmented=True,
                shares_draws=shared,
            )
        return self._several[len(groups)]

    def _whole(self, groups: list[Batch]) -> list[Batch]:
        """Random batches stand for the data as well without the short one."""
        return [g for g in groups if g.size == groups[0].size or not self.source.mixed]

    @cached_property
    def shares_draws(self) -> bool:
        """Whether the augmentation draws something once for a whole batch, as mixup does."""
        source, reading = self.source, self.reading
        singly = reading.items == "examples" and reading.collate in (None, default_collate)
        if not self.augments or (singly and not self._prepare):
            return False
        if self._draws == "batches":
            return True
        assert isinstance(source, Indexed)
        for rows in (SHARING_ROWS, source.sizes[0]):
            with suppress(Exception):  # It may take only batches of the loop's size.
                raw = source.firsts(rows, SHARING_READS)
                return reads_vary_together(self._prepared(raw, range(SHARING_READS)))
        return False

    def is_one_epoch_of_many(self, sample: Examples) -> bool:
        """Whether a short stream gives other examples in each pass, and not just another order.

        Of a longer one, a `sample` is so small a part that its errors hold either way.
        """
        source = self.source
        if self._gathers or not isinstance(source, Streamed) or source.unread:
            return False
        size = source.population * sample.nbytes / len(sample)
        if source.population > max(SPARE_EXAMPLES, len(sample)) or size > MOST_BYTES / 4:
            return False
        with suppress(Exception):  # It may allow only one pass.
            first, second = source.two_epochs()
            batches = self._prepared(first + second, range(len(first + second)))
            a, b = (power_sums(one) for one in (batches[: len(first)], batches[len(first) :]))
            return not torch.allclose(a, b, rtol=1e-6, atol=0)
        return False

    @property
    def augments(self) -> bool:
        """Whether reading or preparing a batch again, with other random numbers, changes it."""
        return self._draws is not None

    @cached_property
    def _draws(self) -> Literal["examples", "batches"] | None:
        """What the augmentation draws for. Only with one draw for a batch do two readings agree."""
        source = self.source
        if self._gathers or not isinstance(source, Indexed) or not source.sizes:
            return None
        raws, other = [source.read([0])], source
        for _ in range(REREADS):
            other = other.reseeded()
            raws.append(other.read([0]))
        draws = (self._prepared(raw, [turn])[0].data for turn, raw in enumerate(raws * 3))
        first = list(islice(draws, len(raws)))
        agree = [equal(*pair) for pair in combinations(first, 2)]
        if not any(agree):
            return "examples"
        same = all(agree) and all(equal(first[0], draw) for draw in draws)
        return None if same and not self._draws_rarely(source) else "batches"

    def _draws_rarely(self, source: Indexed) -> bool:
        """A change of one batch in ten takes many readings to show, so these are of two examples.

        Both series start on a fresh copy, so that a state which the code keeps is the same in each.
        """
        with suppress(Exception):  # It may take only batches of the loop's size.
            series = [
                self._prepared(one.firsts(2, SMALL_READS), range(first, first + SMALL_READS))
                for one, first in ((source, 0), (source.reseeded(), SMALL_READS))
            ]
            return not all(equal(a.data, b.data) for a, b in zip(*series, strict=True))
        return False

    @cached_property
    def _recollated(self) -> tuple[Batch, Batch] | None:
        """A collator may pad to the longest example, or standardize over the batch."""
        source = self.source
        if self._gathers or not isinstance(source, Indexed) or self.reading.items == "batches":
            return None
        if len(source.sizes) < 2 or source.sizes[0] < 2 or self.augments:
            return None
        with suppress(Exception):  # It may take only batches of the loop's size.
            whole, *apart = self._prepared(source.halves(), range(3))
            pairs = zip(whole.split(apart[0].size), apart, strict=True) if whole.divisible else ()
            return next((pair for pair in pairs if not equal(pair[0].data, pair[1].data)), None)
        return None

    def holds(self, reading: Reading) -> bool:
        """Whether the data, of which this is a new reading, still gives the batches in the pool."""
        sizes = [(one.batch_size, one.length) for one in (reading, self.reading)]
        if sizes[0] != sizes[1] or (source := self.source.renewed(reading)) is None:
            return False
        numbers, data = list(self._groups), reading.dataset
        stored = isinstance(data, Batch) or type(data) is TensorDataset or reading.collate is None
        latest = self._stamp_of(reading)
        if (reading.streams or self._prepare or not stored) and latest == self._stamp:
            enough = fitting([group.size for group in self._groups.values()], COMPARED_EXAMPLES)
            numbers = numbers[: max(enough, TRIAL_BATCHES)]
        if reading.streams:  # The stream is as it was, but `prepare` may not be.
            raw = [self._first_read[number] for number in numbers if number in self._first_read]
        else:
            raw = source.read(numbers)
        now = zip(numbers, self._prepared(raw, numbers[: len(raw)]), strict=False)
        same = all(equal(batch.data, self._groups[number].data) for number, batch in now)
        self._stamp = latest if same else self._stamp
        return same

    def _stamp_of(self, reading: Reading) -> int:
        return 0 if reading.streams else stamp(reading.dataset, reading.collate, self._prepare)

    def difference_from(self, dataset: Any) -> Literal["inputs", "targets"] | None:
        """What another data set of our length gives otherwise, with the same random draws."""
        if dataset is self.reading.dataset:
            return None
        if (theirs := self.source.renewed(replace(self.reading, dataset=dataset))) is None:
            return None
        numbers = self.source.choose(COMPARED_EXAMPLES)
        for a, b in zip(self.source.read(numbers), theirs.read(numbers), strict=True):
            if not equal(ours := tensors(a.data), other := tensors(b.data)):
                alike = [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in other]
                return "targets" if alike and equal(ours[0], other[0]) else "inputs"
        return None

    def _consider_single_examples(self, limit: int) -> None:
        reading, source = self.reading, self.source
        cut_by_us = reading.items in ("examples", "lists", "example stream")
        if source.mixed or not cut_by_us or reading.batch_sampler is not None:
            return
        if not reading.streams and limit >= source.population:
            return
        trial = source.trial(TRIAL_BATCHES)
        trial = self._prepared(trial, range(len(trial)))
        # A sampler that puts like lengths together saves padding, and mixing would add it again.
        padded = len({tuple(batch.example_shapes()) for batch in trial}) > 1
        if not trial or (padded and not reading.streams and reading.scheme != Incremental.name):
            return
        examples = Examples.of(trial, source.population, self.batch_size)
        if self._independent(replace(examples, recollated=self._recollated)):
            self.source = source_of(reading, self._seed, True, self._device)
            self.regrouped = design_effect(trial) > 1

    def _own(self, limit: int | None) -> Examples:
        source, groups = self.source, self._groups
        numbers = source.choose(limit)
        if new := [number for number in numbers if number not in groups]:
            raw = source.read(new)
            if self.reading.streams and self._prepare and not groups:
                self._first_read = dict(zip(new[:TRIAL_BATCHES], raw, strict=False))
            groups.update(zip(new, self._prepared(raw, new), strict=True))
        if not numbers:
            raise ValueError(NO_EXAMPLES)
        numbers = list(groups)[: len(numbers)]
        for sample in self._samples.values():
            if not self._gathers and len(sample) == sum(groups[i].size for i in numbers):
                return sample
        sizes = getattr(source, "sizes", None) or [group.size for group in groups.values()]
        self.batch_size = self.batch_size or usual_size(sizes)
        examples = self._examples([groups[number] for number in numbers], source.population)
        if len(joined := examples.groups()) == len(numbers):  # Keep views, not a second copy.
            groups.update(zip(numbers, joined, strict=True))
        return examples

    def _examples(self, groups: list[Batch], population: int) -> Examples:
        examples = Examples.of(groups, population, self.batch_size)
        if self.source.drifting:
            return replace(examples, design_effect=math.inf)
        if self._draws == "batches":  # These may all have had the usual draw, and not show it.
            return replace(examples, design_effect=float(groups[0].size))
        # Augmentation may draw once for a whole batch, as mixup in a collator does.
        independent = not self.augments if self.source.mixed else len(examples) >= population
        if independent:
            return examples
        return replace(examples, design_effect=design_effect(groups))

    def _prepared(self, batches: list[Batch], numbers: Sequence[int]) -> list[Batch]:
        def run(prepare: Callable[[Any], Any], seeder: Seeder) -> list[Batch]:
            results = []
            for number, batch in zip(numbers, batches, strict=True):
                seeder(self._seed, 3, number)
                result = Batch.of(prepare(batch.copy().data), batch.size).copy()
                same = result.example_shapes() == batch.example_shapes()
                results.append(
                    replace(result, divisible=False) if same > batch.divisible else result
                )
            return results

        return batches if self._prepare is None else on_copy(self._prepare, run, self._device)

    def _gathered(self, limit: int | None) -> Examples:
        own = self._own(limit and max(1, limit // self._shares))
        if not self._samples:
            total = sum(float(t.nansum()) for batch in own.batches for t in tensors(batch.data))
            if len(set(self._from_all_ranks((own.population, total)))) == 1:
                self._gathers = False
                return own
            self._shares = dist.get_world_size()
            self._groups.clear()
            own = self._own(limit and max(1, limit // self._shares))
        groups = [replace(g, data=map_tensors(Tensor.cpu, g.data)) for g in own.groups()]
        parts = self._from_all_ranks(replace(own, batches=groups))
        turns = range(max(len(part.batches) for part in parts))
        groups = [part.batches[i] for i in turns for part in parts if i < len(part.batches)]
        self.batch_size = parts[0].batch_size
        examples = Examples.of(groups, sum(part.population for part in parts), self.batch_size)
        return replace(examples, design_effect=max(part.design_effect for part in parts))

    def _from_all_ranks(self, value: Any) -> list[Any]:
        all_reduce(torch.zeros(1, device=self._device))  # It raises if another rank has failed.
        return gather(value)

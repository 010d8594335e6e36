"""The examples that a tracker measures on, and the sizes of the training around them."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.objective import Examples
from sgd_dynamics.objective.data.batch import Batch, as_batches, counted
from sgd_dynamics.objective.data.evenness import design_effect, drifts
from sgd_dynamics.objective.data.examples import ENDLESS
from sgd_dynamics.objective.data.loader import (
    WEIGHTED,
    Reading,
    length_of,
    read_batches,
    read_loader,
)
from sgd_dynamics.objective.data.outliers import (
    MOST_WITH_OUTLIERS,
    Surprise,
    has_outliers,
    is_small,
    stored_columns,
)
from sgd_dynamics.objective.data.pool import Pool
from sgd_dynamics.stability import Setting

AUTO_EXAMPLES = 2048
FEW = AUTO_EXAMPLES // 2  # An augmented set of fewer examples is read several times.
# So many draws of an augmentation that serves a whole batch are measured, if they hold no more
# than so many examples.
DRAWS, MOST_IN_DRAWS = 48, 2**17
# More examples than the measured ones are read only as far as they fit in this much memory.
MOST_BYTES = 2 * 2**30
STREAM = "stream of unknown length"


class TrainingData:
    """Freezes the measured subset, and works out n, b, k and the scheme from the loader.

    `independent` tells from a few batches whether an example's loss is the same in any batch.
    `accumulate` is None where the user gave none. `together` is whether all ranks measure.
    `steep` tells, from a sample and a way to read all, whether only all the examples will do.
    `resized` is the size of the loop's batches, where that is not the one we were given.
    `rows` is how many of the tensors' first rows it trains on, where that is not all.
    With `time_first`, a ready batch's examples run along its second dimension.
    """

    def __init__(
        self,
        source: Any,
        *,
        examples: int | str | None,
        batch_size: int | None,
        accumulate: int | None,
        ranks: int,
        sampler: Any,
        seed: int,
        prepare: Callable[[Any], Any] | None,
        device: torch.device,
        independent: Callable[[Examples], bool],
        together: bool,
        resized: int | None = None,
        rows: int | None = None,
        time_first: bool = False,
        steep: Callable[[Examples, Callable[[], Examples]], bool] | None = None,
    ) -> None:
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, minimum=1)
        self._auto, limit = examples == "auto", None
        if examples is not None:
            count: Any = AUTO_EXAMPLES if self._auto else examples
            limit = whole_number(
                'The number of examples ("auto", or None for all)', count, minimum=1
            )
        self._read = partial(_reading_of, source, batch_size, resized, sampler, rows)
        if time_first:
            self._read = partial(_time_first_reading, source, batch_size, sampler)
        reading = self._read()
        self._listed = isinstance(source, list) and not any(map(torch.is_tensor, source[:1]))
        # On several ranks, epochs that differ are the shards of a sampler of the user's own.
        if ranks == 1 or reading.scheme == WEIGHTED:
            reading = reading.with_many_draws(seed)
        self._reading = reading
        cut_by_size = reading.items in ("examples", "example stream") and not reading.batch_sampler
        if cut_by_size and reading.batch_size is None:
            raise ValueError(
                f"Cannot tell the batch size from this {type(source).__name__}. "
                "Pass batch_size=, the number of examples in one batch on one rank. "
                "If its items are batches already, wrap it in DataLoader(..., batch_size=None)."
            )
        self._ranks, self._uniform = ranks, getattr(sampler or reading.sampler, "uniform", True)
        self._pool = Pool(
            reading,
            seed=seed,
            prepare=prepare,
            independent=independent,
            device=device,
            together=together,
        )
        given = reading.accumulate if accumulate is None else accumulate
        self.accumulate = whole_number("accumulate", 1 if given is None else given, minimum=1)
        step = (reading.batch_size or 0) * self.accumulate * ranks
        whole = 0 < self._pool.source.population <= step and not reading.replacement
        if reading.epochs > 1 and limit is None:  # Draws have no end, so there is no "all".
            limit = max(AUTO_EXAMPLES, len(reading.dataset))
        self.examples = self._pool.sample(None if whole else limit)
        partly = self._auto and ranks == 1 and len(self.examples) < self.examples.population
        plain = reading.epochs == 1 and not (reading.streams or self.examples.augmented)
        small = partly and plain and is_small(self.examples)
        if small and steep and steep(self.examples, partial(self._pool.sample, None)):
            self.examples, self._auto = self._pool.sample(None), False
        self._outliers = self._auto and has_outliers(reading.dataset, self.examples)
        if self._outliers:
            self.examples = self.pool(MOST_WITH_OUTLIERS)
        self._measure_a_full_batch_whole()
        self.surprise, self._redrawn = Surprise(), self._pool.is_one_epoch_of_many(self.examples)
        self._fixed = not (examples is None or examples == "auto")

    def is_current(self) -> bool:
        """Whether this rank's source still gives the examples that were read."""
        return self._pool.holds(self._read())

    def difference_from(self, dataset: Any) -> str | None:
        """Ask only about examples that a checked step cannot recognize."""
        alike = self.stored == length_of(dataset)
        return self._pool.difference_from(dataset) if alike else None

    def is_rest_of(self, earlier: "TrainingData") -> bool:
        """Whether this is what is left of a stream that training uses up."""
        shorter = self.examples.population < earlier.examples.population
        return self.streams and shorter and not self._pool.source.unread

    @property
    def stored(self) -> int | None:
        """How many examples the data set holds, if it is read by their indices."""
        data = self._reading.dataset
        if self._reading.items != "examples":
            return None
        return data.size if isinstance(data, Batch) else len(data)

    @property
    def tensors(self) -> Batch | None:
        """All the examples, if they were given as tensors."""
        data = self._reading.dataset
        return data if isinstance(data, Batch) and data.divisible else None

    @property
    def columns(self) -> Sequence[torch.Tensor]:
        """Tensors in memory that hold a row for each example, before any collator or `prepare`."""
        return stored_columns(self._reading.dataset)

    @property
    def is_counted_by_rows(self) -> bool:
        """Whether nothing but the first dimension says how many examples a batch holds."""
        return self._reading.items in ("batches", "batch stream") or self.tensors is not None

    @property
    def cuts_tensors(self) -> bool:
        """Whether the batches are cut from tensors that were given whole."""
        return not self._listed and self.tensors is not None and not self.setting("").full_batch

    @property
    def streams(self) -> bool:
        return self._reading.streams

    @property
    def mixed(self) -> bool:
        """Whether the measured batches are drawn anew from single examples."""
        return self._pool.source.mixed

    @cached_property
    def is_sorted(self) -> bool:
        """Whether the stored order puts like examples together, or drifts."""
        groups = self.examples.groups()
        if not self.examples.given:  # A short last batch would pass for a drift.
            groups = [group for group in groups if group.size == groups[0].size]
        return self._pool.regrouped or design_effect(groups) > 1 or drifts(groups)

    @property
    def draws(self) -> int | None:
        """If the examples are draws without end, the n that errors allow for: none is exact."""
        return ENDLESS if self._reading.epochs > 1 or self._endless else None

    @property
    def loader_accumulates(self) -> bool:
        """Whether the loader's framework accumulates batches, and so divides their losses."""
        return (self._reading.accumulate or 1) > 1

    @property
    def rank_batch_size(self) -> int:
        """The examples behind one step on one rank."""
        size = (self.examples.batch_size or 1) * self.accumulate
        return size if self._replacement else min(size, self.examples.population)

    @property
    def notes(self) -> list[str]:
        """What the verdict should add about the data."""
        source, notes = self._pool.source, []
        if math.isinf(self.examples.design_effect):
            notes.append(
                "The stream changes along its length and is too long to read whole, so the values "
                "describe its beginning and have no errors. Pass a list of batches from all of it."
            )
        elif source.unread:
            notes.append("The stream goes on past the reading limit. What was read does not drift.")
        once = self.examples.augmented and len(self.measured()) <= self.examples.population
        if once and not self._pool.shares_draws:
            notes.append("The errors allow for measuring one draw of the random augmentation.")
        outliers = self._outliers or self.surprise.found
        if outliers and len(self.measured()) < self.examples.population:
            notes.append(
                "A few examples have far larger values than the rest. Samples may miss them, so "
                "the errors may be too small. examples=None measures all."
            )
        if self._redrawn:
            notes.append("Each pass over the stream differs. The errors allow for measuring one.")
        if self._endless:
            notes.append("The stream has no length: n, k and epochs count only what was read.")
        if self._reading.epochs > 1:
            notes.append("The examples are independent draws from the sampler.")
        if self._pool.regrouped and source.mixed:
            notes.append(
                "The loop's batches hold like examples. Values for single batches, such as batch "
                "sharpness, are those of mixed ones; examples=None measures the loop's own."
            )
        return notes

    def with_accumulation(self, accumulate: int) -> "TrainingData":
        """The same data in a loop that takes a step after so many batches."""
        other = copy.copy(self)
        other.accumulate = accumulate
        other._measure_a_full_batch_whole()
        return other

    def setting(self, optimizer: str) -> Setting:
        """The run's setting, as far as the data tells it."""
        n, batch_size = self.examples.population, self.rank_batch_size * self._ranks
        n = len(self._reading.dataset) if self._reading.epochs > 1 else n
        batches = self._reading.length
        steps = math.ceil(batches / self.accumulate if batches else n / batch_size)
        full_batch = batch_size >= n and not self._replacement
        scheme = STREAM if self._endless else self._reading.scheme
        return Setting(
            n=n,
            batch_size=n if full_batch else batch_size,
            steps_per_epoch=steps,
            examples=len(self.examples),
            scheme="full-batch" if full_batch else scheme,
            replacement=self._replacement,
            optimizer=optimizer,
            update="unknown",
            uniform=self._uniform,
            fresh=self._auto and not full_batch,
        )

    def pool(self, limit: int) -> Examples:
        """Whole batches of up to `limit` examples, which begin with the measured ones."""
        measured, limit = len(self.examples), min(limit, self._most)
        if limit <= measured or measured >= self.examples.population:
            return self.examples
        return self._pool.sample(limit)

    def measured(self, limit: int | None = None, shares_noise: bool = False) -> Examples:
        """`examples` or their `pool`, but with enough draws of the augmentation.

        Samples draw the model's noise anew, so if it `shares_noise`, only fixed data is repeated.
        """
        alone, fresh = self._ranks == 1 and not self.streams, self.setting("").fresh
        shared = self._pool.shares_draws or (shares_noise and alone and not fresh)
        few = alone and fresh and self.examples.augmented and len(self.examples) < FEW
        if self._fixed or not (shared or few):
            examples = self.pool(max(limit or 0, self.surprise.found))
            if self._auto:
                self.surprise.see(examples)
            if self._redrawn:
                effect = max(examples.design_effect, design_effect(examples.groups()))
                return replace(examples, augmented=True, design_effect=effect)
            return replace(examples, shares_draws=True) if self._pool.shares_draws else examples
        size = self.examples.batch_size or len(self.examples)
        wanted = max(DRAWS * size if shared else AUTO_EXAMPLES, limit or 0)
        wanted = max(min(wanted, MOST_IN_DRAWS, self._most), len(self.examples))
        return self._pool.draws(math.ceil(wanted / size), shared)

    @property
    def _most(self) -> int:
        return len(self.examples) * MOST_BYTES // max(self.examples.nbytes, 1)

    @property
    def _endless(self) -> bool:
        return self._pool.source.unread and length_of(self._reading.dataset) is None

    @property
    def _replacement(self) -> bool:
        """Fresh examples without end are independent draws."""
        return self._reading.replacement or self._endless

    def _measure_a_full_batch_whole(self) -> None:
        if self.setting("").full_batch and len(self.examples) < self.examples.population:
            self.examples = self._pool.sample(None)


def _reading_of(
    source: Any, batch_size: int | None, resized: int | None, sampler: Any, rows: int | None
) -> Reading:
    if isinstance(source, Examples):
        batch_size = resized or batch_size or source.batch_size
        source = read_batches(list(source.batches), None if source.given else batch_size)
    if resized and isinstance(source, DataLoader | Reading):
        own = read_loader(source)
        if own.length and own.batch_size:
            source = replace(own, length=math.ceil(own.length * own.batch_size / resized))
    reading = read_loader(source, resized or batch_size, sampler)
    if rows and isinstance(stored := reading.dataset, Batch):
        return replace(reading, dataset=stored.take(slice(rows)), length=None)
    return reading


def _time_first_reading(source: Any, batch_size: int | None, sampler: Any) -> Reading:
    if isinstance(source, tuple | list | Mapping | torch.Tensor):
        batches = counted([batch.data for batch in as_batches(source)], time_first=True)
        if len(batches) == 1 and (batch_size or batches[0].size) < batches[0].size:
            raise ValueError(
                "The model takes time along the first dimension, but tensors are cut into batches "
                "along that. Pass a list of the loop's batches, or a function that draws one."
            )
        source = read_batches(batches, None)
    return replace(read_loader(source, None, sampler), time_first=True)

"""How the examples are cut into chunks, each of which takes one pass through the model."""

import math
from functools import cached_property

import torch

from sgd_dynamics.objective.chunking.joined_groups import same_outputs, side_by_side
from sgd_dynamics.objective.chunking.ranks import Ranks
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.survey import Survey

CACHE_BYTES = 4 * 2**20  # for a chunk's largest activation, for each CPU thread
CACHED_ACTIVATIONS = 8  # All of a chunk's may take as much as this many, or page faults slow it.
SMALL_PASS = 2**18  # bytes that a batch saves for its backward pass
GRAPH_FACTOR = 3  # bytes in a graph with its backward pass, for each byte saved going forward
WORK_FACTOR = 4  # bytes at the peak of a third derivative, for each byte of the graph

# The pieces of one batch, or else one chunk that holds whole batches.
Family = list[Batch]


def _launches_are_dear(device: torch.device, saved_bytes: float) -> bool:
    """Whether starting a batch's operations takes longer than running them."""
    return device.type != "cpu" or saved_bytes < SMALL_PASS


class Cutter:
    """Offers ever safer ways to cut. `interacting` turns true if a faster one changed an output."""

    def __init__(
        self, snapshot: Snapshot, survey: Survey, examples: Examples, memory: int, ranks: Ranks
    ) -> None:
        self.snapshot, self.survey, self.examples = snapshot, survey, examples
        self.memory, self.ranks = memory, ranks
        self.interacting = survey.interacting or survey.shares_noise

    @cached_property
    def batches(self) -> list[Batch]:
        """As training has them."""
        groups = self.examples.groups()
        if len(groups) > 1 and groups[-1].size == 1 and self.survey.interacting:
            groups[-2:] = merge(groups[-2:])  # one example has no batch statistics
        return groups

    def freely(self) -> list[Family]:
        """Without regard to the batches, where the model allows that."""
        if not self.survey.divisible or self.survey.routes:
            return self.along_batches(join=True)
        return [run.cut(self.pieces(run)) for run in merge(self.examples.batches)]

    def along_batches(self, join: bool) -> list[Family]:
        """Batches joined or cut to the best size, where that is seen to change no output."""
        survey, batches = self.survey, self.batches
        saved = survey.saved_bytes * batches[0].size * batches[0].example_elements()
        dear = survey.interacting and _launches_are_dear(self.snapshot.device, saved)
        if join and (survey.divisible or dear):
            batches = side_by_side(batches, self.pieces)
        cuts = survey.divisible and not self.interacting
        families = [b.cut(self.pieces(b)) if cuts and b.groups == 1 else [b] for b in batches]
        changed = [
            (batch, family if batch.groups == 1 else batch.split(batch.size // batch.groups))
            for batch, family in zip(batches, families, strict=True)
            if batch.groups > 1 or len(family) > 1
        ]
        if not changed or self._harmless(changed):
            return families
        self.interacting = True
        return self.one_by_one()

    def one_by_one(self) -> list[Family]:
        return [[batch] for batch in self.batches]

    def _harmless(self, cuts: list[tuple[Batch, list[Batch]]]) -> bool:
        def check(cuts: list[tuple[Batch, list[Batch]]]) -> bool:
            mine = [self._affordable(*cut) for cut in cuts[self.ranks.rank :: self.ranks.count]]
            mixed = not same_outputs(self.snapshot, self.survey, mine)
            return not self.ranks.reduce(self.snapshot.theta.new_tensor(mixed))

        # What ties examples together may depend on the data, as padding and routing do.
        if self.survey.routes or self.survey.interacting:
            return check(cuts) or not self.snapshot.theta.isfinite().all()
        # Else only on the sizes.
        batch, pieces = cuts[0]
        key = ("same outputs", batch.size, pieces[0].size)
        return self.survey.findings.once(key, lambda: check([(batch, pieces)]))

    def _affordable(self, batch: Batch, pieces: list[Batch]) -> tuple[Batch, list[Batch]]:
        """All the data as one batch may not fit the budget, even without a graph."""
        need = WORK_FACTOR * self.survey.largest_bytes * pieces[0].size * batch.example_elements()
        count = max(2, int(self.memory / need))
        if self.examples.batch_size or count >= len(pieces):
            return batch, pieces
        return merge(pieces[:count])[0], pieces[:count]

    def pieces(self, run: Batch) -> int:
        """Each of as many examples as the cache holds, but enough to outweigh the weights."""
        saved = self.survey.saved_bytes * run.example_elements()
        size = self.memory / (2 * WORK_FACTOR * GRAPH_FACTOR * saved)
        if self.snapshot.device.type == "cpu":
            cache = CACHE_BYTES * torch.get_num_threads()
            largest = self.survey.largest_bytes * run.example_elements()
            cached = cache / max(largest, saved / CACHED_ACTIVATIONS)
            size = min(size, max(cached, self.snapshot.theta.nbytes / saved))
        size = min(size, math.ceil(len(self.examples) / self.ranks.count))
        # A model's squeeze() would ruin a batch of one.
        return max(1, min(math.ceil(run.size / max(1, size)), run.size // 2))

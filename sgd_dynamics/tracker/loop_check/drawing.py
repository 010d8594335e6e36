"""Whether the loop draws its examples as we do: all of them, evenly, and into batches like ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from sgd_dynamics.tracker.loop_check import words
from sgd_dynamics.tracker.loop_check.census import Look
from sgd_dynamics.tracker.loop_check.coverage import Coverage
from sgd_dynamics.tracker.loop_check.findings import restored
from sgd_dynamics.tracker.loop_check.handmade import Favour, Grouping, matters
from sgd_dynamics.tracker.loop_check.index import index_of
from sgd_dynamics.tracker.loop_check.tail import Tail
from sgd_dynamics.tracker.loop_check.tally import Tally
from sgd_dynamics.tracker.loop_loss import LoopLoss


@dataclass
class Drawing:
    """It sees nothing on several ranks, since each may keep to its own shard."""

    coverage: Coverage = field(default_factory=Coverage)
    tally: Tally = field(default_factory=Tally)
    tail: Tail = field(default_factory=Tail)
    favour: Favour = field(default_factory=Favour)
    grouping: Grouping = field(default_factory=Grouping)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        stored = {"tally": {"done": True}, **state}
        return cls(*(restored(one.type, stored.get(one.name, {})) for one in fields(cls)))

    def tallies(self, loss: LoopLoss) -> bool:
        own_order = loss.ranks == 1 and not loss.shuffled
        return own_order and self.tally.wants(loss.setting().steps_per_epoch)

    def restart(self, step: int, tally: bool) -> None:
        """The data is another now, so what the steps lacked of the old says nothing."""
        self.coverage.restart(step)
        self.tally = Tally(done=not tally)

    def see(self, loss: LoopLoss, step: int, age: int, looks: list[Look]) -> str | None:
        """Any doubt that holds for the whole run, of which this step is number `age`."""
        if loss.ranks > 1:
            return None
        data, k, doubt = loss.data, loss.setting().steps_per_epoch, None
        index, n = index_of(data.examples), data.examples.population
        spare = n % data.rank_batch_size / n  # what an epoch of whole steps leaves over
        if len(looks) >= min(data.accumulate, loss.batches):
            self.coverage.see(step, looks, index, spare, (step - 1) % k == 0, loss.shuffled)
        if looks and not loss.shuffled:
            if self.favour.see(looks, index, first_epoch=age < k):
                doubt = words.FAVOURS
            elif matters(loss) and self.grouping.are_alike(looks, index):
                doubt = words.GROUPED
            if rows := self.tail.see(age, looks, loss):
                loss.follow(replace(loss.habits, rows=rows))
                self.restart(step, tally=False)
        if self.tallies(loss):
            uneven = self.tally.see(age, looks, index, spare, self.coverage.lump)
            return doubt or uneven
        return doubt

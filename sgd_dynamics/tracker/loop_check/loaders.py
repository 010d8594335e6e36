"""Finds the `DataLoader` that a loop reads, which may be over other data than was passed."""

from collections.abc import Sized

from sgd_dynamics import torch_private


class Loaders:
    """Call `see` at two steps in a row. The loop's loader is the one that has moved between."""

    def __init__(self) -> None:
        self._given: dict[int, int] | None = None
        self.size: int | None = None  # of that loader's data set

    def see(self) -> None:
        epochs = torch_private.epochs_under_way()
        before, self._given = self._given or {}, {key: count for key, count, _ in epochs}
        moved = [data for key, count, data in epochs if count > before.get(key, count)]
        if len(moved) == 1 and isinstance(moved[0], Sized):
            self.size = len(moved[0])

    def doubt(self, size: int | None) -> str | None:
        """Ours has so many examples. A data set that repeats it is as good."""
        if not (size and self.size and self.size % size):
            return None
        return (
            f"The loop reads a loader over {self.size:,} examples, but the data that was passed "
            f"has {size:,}. Pass the loop's own loader."
        )

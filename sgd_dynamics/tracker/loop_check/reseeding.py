"""Finds a loop whose random numbers come again, as when its evaluation sets the seed each time."""

import zlib

import torch

STEPS, IN_A_ROW = 4096, 3


class Reseeding:
    """Watches PyTorch's stream on the host for the first steps."""

    def __init__(self) -> None:
        self._steps = self._again = self._last = 0
        self._seen: set[int] = set()

    @property
    def found(self) -> bool:
        return self._again >= IN_A_ROW

    def see(self) -> None:
        """Call it at each step. One that draws nothing leaves the state, and repeats no draw."""
        self._steps += 1
        if self._steps <= STEPS and not self.found:
            state = zlib.crc32(torch.get_rng_state().numpy().data)
            self._again = self._again + 1 if state != self._last and state in self._seen else 0
            self._last = state
            self._seen.add(state)

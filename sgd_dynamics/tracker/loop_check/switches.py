"""Finds plain attributes of a model that go back and forth from step to step.

A loop that picks a path or a width for each step descends the mean over its choices, but a
measurement sees only the latest. A schedule or a counter moves one way, and is no switch.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

TURNS = 2
_PLAIN = (bool, int, float, str, type(None))

Place = tuple[int, str]  # A module's position in the model, and the attribute's name.


@dataclass
class Switches:
    """Each attribute's two latest different `values`, and how often it has made a turn.

    `doubt` is set once one is known to change the loss.
    """

    values: dict[Place, list[Any]] = field(default_factory=dict)
    turns: dict[Place, int] = field(default_factory=dict)
    doubt: str | None = None

    def see(self, model: nn.Module) -> None:
        for position, module in enumerate(model.modules()):
            for name, value in vars(module).items():
                if _is_plain(value):
                    self._see((position, name), value[:] if isinstance(value, list) else value)

    @property
    def suspects(self) -> dict[Place, Any]:
        """Those that have turned often enough, each with the value that it had before."""
        return {at: self.values[at][0] for at, turns in self.turns.items() if turns >= TURNS}

    def acquit(self) -> None:
        """The suspects only log something."""
        self.turns |= dict.fromkeys(self.suspects, -(2**30))

    def _see(self, place: Place, value: Any) -> None:
        *older, old = self.values.setdefault(place, [value])
        if value == old:
            return
        numbers = all(isinstance(one, int | float) for one in (*older, old, value))
        if older and (not numbers or (value - old) * (old - older[0]) < 0):
            self.turns[place] = self.turns.get(place, 0) + 1
        self.values[place] = [old, value]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= 64 and all(type(item) in _PLAIN for item in value)
    return type(value) in _PLAIN

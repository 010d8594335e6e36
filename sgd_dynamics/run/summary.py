"""A run's events and plateau, and the verdict that puts them in words."""

from dataclasses import dataclass, field
from functools import cached_property

from sgd_dynamics.run.verdict.criteria import criteria
from sgd_dynamics.run.verdict.details import details
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.run.verdict.opening import headline, opening


@dataclass(frozen=True)
class Verdict:
    """Lines of plain text: at most five to open, one for each main criterion, and the details."""

    opening: list[str]
    criteria: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        """The opening in a few words, such as "COLLAPSED" or "At the edge of stability"."""
        return headline(self.opening)

    def __str__(self) -> str:
        indented = ["Details:", *(f"  {line}" for line in self.details)] if self.details else []
        parts = (self.opening, self.criteria, indented)
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


class Summary(Judgement):
    """What happened in a run. `print(summary)` gives the verdict.

    `events` maps each event to the step at which it was first seen, or None. `status` maps it to
    "seen", "true from the start", "not seen", "undetermined" or "not applicable", and `findings`
    to both with the reason. `plateau` is where sharpness levelled off, or None.
    """

    @cached_property
    def verdict(self) -> Verdict:
        if not self.at:
            cautions = [f"CAUTION: {doubt}" for doubt in self.run.doubts]
            return Verdict([*cautions, "Nothing has been measured yet."])
        first = opening(self)
        return Verdict(first, criteria(self), details(self, first))

    def __repr__(self) -> str:
        return str(self.verdict)

"""What the steps that are checked in a row at the start show together, and none shows alone."""

from dataclasses import dataclass, field

from sgd_dynamics.tracker.loop_check import words
from sgd_dynamics.tracker.loop_check.census import Census
from sgd_dynamics.tracker.loop_check.evidence import NOTICEABLE
from sgd_dynamics.tracker.loop_check.findings import Findings

# So many steps in a row are checked at the start, and before a doubt ends: a loop may take turns.
IN_A_ROW = 4
GROWTH = 30
# Checks go on until so many examples were seen, since a loop may treat a few of them otherwise.
EXAMPLES, MOST_STEPS = 1024, 48


@dataclass
class Opening:
    """Each step's distance from our gradient, and how many steps had a fixed change."""

    distances: list[float] = field(default_factory=list)
    fixed_changes: int = 0

    def see(self, findings: Findings) -> None:
        self.distances.append(findings.distance or 0.0)
        self.fixed_changes += findings.fixed_change

    def doubt(self, first: Findings, latest: Findings, census: Census) -> str | None:
        # A pull towards the first weights has no slope there, but it has its full curvature.
        complete = len(self.distances) == IN_A_ROW and first.distance is not None
        if complete and min(self.distances) > max(NOTICEABLE, GROWTH * (first.distance or 0)):
            return words.GROWING
        given, due = census.inputs
        unexplained = not (latest.factor or due) or (census.scarce and not given)
        # An epoch's first step draws its order, so one of the steps may not show the change.
        return words.FIXED_CHANGE if unexplained and self.fixed_changes >= IN_A_ROW - 1 else None

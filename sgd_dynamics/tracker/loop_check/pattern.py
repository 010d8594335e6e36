"""What checked steps show beside each other, and none shows alone."""

from dataclasses import dataclass, field

from sgd_dynamics.objective import Examples
from sgd_dynamics.tracker.loop_check import targets, words
from sgd_dynamics.tracker.loop_check.census import Census, Look
from sgd_dynamics.tracker.loop_check.changes import CHANGED
from sgd_dynamics.tracker.loop_check.evidence import NOTICEABLE
from sgd_dynamics.tracker.loop_check.findings import Findings

# So many steps in a row are checked at the start, and before a doubt ends: a loop may take turns.
IN_A_ROW = 4
GROWTH = 30


@dataclass
class Pattern:
    """`distances` from our gradient and `fixed_changes` are of the steps in a row at the start.

    `parted` counts the latest checks whose gradient was clearly not ours, though nearly so. At step
    `exact_at` it last was ours but for rounding.

    `unlike` counts the latest checks at which inputs that once were ours had a fixed change. At
    step `differed_at` the loss differed, just after one that agreed. `always` is a doubt that holds
    for the whole run. `inexact` and `altered` say that some step could not be repeated, and that
    some step's inputs were not ours. `unrepeated` counts the steps that could not be, though
    nothing in the loss is random. `retargeted` counts rows with other targets, and all rows.
    Some step's loss had a `dormant` term.
    """

    distances: list[float] = field(default_factory=list)
    fixed_changes: int = 0
    parted: int = 0
    exact_at: int = 0
    unlike: int = 0
    differed_at: int | None = None
    always: str | None = None
    inexact: bool = False
    altered: bool = False
    dormant: bool = False
    unrepeated: int = 0
    retargeted: tuple[int, int] = (0, 0)

    def wants(self, step: int) -> bool:
        """Whether this step would settle what the last ones left open."""
        return 0 < self.unlike < IN_A_ROW or step - 1 == self.differed_at

    def see(
        self, step: int, first: Findings, latest: Findings, census: Census, after_agreement: bool
    ) -> str | None:
        """Take a step in, and return any doubt about it."""
        doubt = latest.refusal or latest.doubt
        self.altered |= bool(latest.looks) and not latest.unchanged
        self.dormant |= latest.dormant
        other_loss = latest.unrepeated and latest.unchanged and not latest.random
        if latest.tried and latest.norm and first.factor and not latest.factor:
            doubt = doubt or (words.OTHER_LOSS if other_loss else None)
            self.inexact |= not doubt
        self.unrepeated += latest.altered and not (latest.random or doubt)
        if len(self.distances) < IN_A_ROW:
            self.distances.append(latest.distance or 0.0)
            self.fixed_changes += latest.fixed_change
        self._see_distance(step, first, latest)
        held = any(len(Look(*look).places) >= 4 for look in latest.looks)
        self.unlike = self.unlike + 1 if latest.fixed_change and held and census.inputs[0] else 0
        doubt = doubt or self._lasting(first, latest, census)
        if latest.refusal and after_agreement:
            self.differed_at = step
        elif self.differed_at == step - 1 and latest.factor and not doubt:
            self.always = self.always or words.SOME_BATCHES
        if latest.alters_some:
            self.always = self.always or words.SOME_ROWS
        return doubt

    def see_targets(self, latest: Findings, rows: int, examples: Examples) -> None:
        """Where we hold little of the data, one step shows too few of our rows."""
        if not latest.refusal:
            self.retargeted = self.retargeted[0] + latest.retargeted, self.retargeted[1] + rows
        if targets.is_no_chance(*self.retargeted, examples):
            self.always = self.always or f"{words.TARGETS} Pass that change as prepare=."

    def _see_distance(self, step: int, first: Findings, latest: Findings) -> None:
        """At a low rate, a term that starts from zero takes many steps to show."""
        if first.distance is None or latest.distance is None or not first.norm:
            return
        # Rounding does not shrink with the gradient.
        distance = latest.distance * min(1, latest.norm / first.norm)
        rounding = max(NOTICEABLE / 10, first.distance)
        self.parted = self.parted + 1 if distance > GROWTH * rounding else 0
        self.exact_at = step if distance < 3 * rounding else self.exact_at

    def _lasting(self, first: Findings, latest: Findings, census: Census) -> str | None:
        if self.unlike >= IN_A_ROW:
            return words.LATER_CHANGE
        # A pull towards the first weights has no slope there, but it has its full curvature.
        complete = len(self.distances) == IN_A_ROW and first.distance is not None
        least = NOTICEABLE * (1 if self.distances[-1] > 1.2 * self.distances[0] else 10)
        at_once = complete and min(self.distances) > max(least, GROWTH * (first.distance or 0))
        if at_once or self.parted >= IN_A_ROW:
            return words.GROWING
        given, due = census.inputs
        unexplained = not (latest.factor or due) or (census.scarce and not given)
        # An epoch's first step draws its order, so one of the steps may not show the change.
        if unexplained and self.fixed_changes >= IN_A_ROW - 1:
            return words.FIXED_CHANGE
        enlarged = first.uniform and (latest.ratio or 0) > first.later * (1 + CHANGED)
        return words.RESCALED if enlarged else None

"""What the records of a run amount to, before any words."""

import math
from dataclasses import replace
from statistics import median

from sgd_dynamics.run.history import LEAP, ORDER, History, Spike, legible
from sgd_dynamics.run.verdict.losses import (
    lies_in_rare_batches,
    setback,
    settled,
    still_far_above,
    thrown_up,
)
from sgd_dynamics.stability import EVENTS, find_event, find_plateau
from sgd_dynamics.stability.events import CRITERIA, STREAK, counted
from sgd_dynamics.stability.readings import Reading, reading, readings

NORM = "probe/gradient_norm"
CLIMBED, UNLEARNT = 1.5, 0.95  # times the first value
OVERSHOOT = 0.8
FLAT = 0.1  # times the limit
AFTERMATH = 4  # Steps in which a short batch can show, as momentum draws its step out.


class Judgement:
    """The events and the plateau of `run` as it is now, even if it goes on."""

    def __init__(self, run: History) -> None:
        spikes = [settled(run, spike) for spike in run.spikes]
        run = replace(run, records=list(run.records), watched=list(run.watched), spikes=spikes)
        self.run, self.setback, self.thrown_up = run, setback(run), thrown_up(run)
        self.setting, self.outcome = run.setting, run.outcome
        self.findings = {event: find_event(event, run.setting, run.records) for event in EVENTS}
        self.events = {event: finding.step for event, finding in self.findings.items()}
        self.status = {event: finding.status for event, finding in self.findings.items()}
        self.diverged = run.outcome == "diverged" or run.diverged
        self.sound = [record for record in run.records if counted(run.setting, record)]
        judged = any("stability/sharpness" in record for record in run.records)
        self.sharpness_key = "stability/sharpness" if judged else "hessian/lambda_1"
        self.plateau = None if self.diverged else find_plateau(self.sound, self.sharpness_key)
        self.at = {record["step"]: record for record in run.records}
        self.badly_mixed = ORDER in run.alerts
        # In a run that diverged, a rise that never passed is the divergence itself.
        passed = [spike for spike in run.spikes if spike.recovered is not None]
        self.spikes = passed if self.diverged else list(run.spikes)
        self.unrecovered = len(passed) < len(run.spikes)
        self.damaged = any(still_far_above(run, spike) for spike in run.spikes)

    def ratios(self, edge: str = "edge_of_stability") -> list[Reading]:
        """The sound readings of a criterion's ratio: by default, of sharpness over its limit."""
        return readings(self.sound, CRITERIA[edge][0])

    def ratio_before(self, step: int) -> Reading | None:
        """The last reading of sharpness over its limit before `step`."""
        return next((one for one in reversed(self.ratios()) if one.step < step), None)

    @property
    def onset(self) -> Spike | None:
        """The spike that wrecked the run, unless the damage had been done before it."""
        if not self.wrecked:
            return None
        lasting = next((spike for spike in self.run.spikes if spike.recovered is None), None)
        if lasting:
            start = self.run.readings("probe/loss" if lasting.quantity == "loss" else NORM)[:1]
            sound = CLIMBED if self.diverged else UNLEARNT
            if start and lasting.before <= sound * abs(start[0].value):
                return lasting
        surge = None if self.diverged else self.surge
        return next((spike for spike in self.run.spikes if spike.step == surge), None)

    @property
    def trend(self) -> int:
        """1 if the loss ends clearly above its start, −1 if clearly below, and else 0."""
        if len(losses := self.run.readings("probe/loss")) < 2 or not self.run.comparable:
            return 0
        first, last = losses[0], losses[-1]
        margin = 2 * math.hypot(first.stderr, last.stderr) or 0.01 * abs(first.value)
        margin = margin if math.isfinite(margin) else 0
        return (last.value > first.value + margin) - (last.value < first.value - margin)

    @property
    def surge(self) -> int | None:
        """The step by which the loss was far above its start, after any progress that it made."""
        if not (losses := self.run.readings("probe/loss")) or not losses[0].value > 0:
            return None
        level = CLIMBED * losses[0].value
        steps = [one.step for one in losses if one.value - 2 * one.stderr > level]
        if not self.diverged and lies_in_rare_batches(self.run):
            return min(steps, default=None)
        spikes = (one for one in self.run.spikes if one.quantity == "loss")
        steps += [one.step for one in spikes if one.before <= level < one.peak]
        for key in ("steps/loss", "steps/loss_max"):
            rows = self.run.readings(key)
            # Where the loss has heavy tails, some batches are that high all along.
            usual = 0 if self.diverged or not rows else median(one.value for one in rows)
            steps += [one.step for one in rows if one.value > max(level, CLIMBED * usual)]
        lowest = min(losses, key=lambda one: one.value)
        if lowest.value < UNLEARNT * losses[0].value:
            steps = [step for step in steps if step > lowest.step] or steps
        return min(steps, default=None)

    @property
    def collapsed(self) -> bool:
        """Whether the loss surged, and ends no lower than it began."""
        losses = self.run.readings("probe/loss")
        if self.diverged or self.surge is None or len(losses) < 2:
            return False
        # Some losses, such as a policy gradient's surrogate, have one value for all weights.
        if all(math.isclose(one.value, losses[0].value, rel_tol=1e-6) for one in losses):
            return False
        # A few bad batches in a run that has hardly moved wreck nothing. A preconditioned
        # sharpness moves with the optimizer's state even then.
        sharpness = self.run.readings("hessian/lambda_1") or self.run.readings(self.sharpness_key)
        worst = self.run.readings("steps/loss_max")
        recur = any(one.value > CLIMBED * losses[0].value for one in worst[len(worst) // 2 :])
        if _is_steady(losses) and (_is_steady(sharpness) or (recur and self.flat)):
            return False
        level, means = UNLEARNT * losses[0].value, self.run.series("steps/loss")[1]
        # One last step does not undo what the run had learnt.
        alone = self.thrown_up and not self.unrecovered and means[-1] < level
        return losses[-1].value > level and not alone and self.run.bears_out(UNLEARNT)

    @property
    def bounded_steps(self) -> bool:
        """Whether the optimizer can train far past its limit."""
        return "Muon" in self.setting.optimizer

    @property
    def wrecked(self) -> bool:
        return self.diverged or self.collapsed

    @property
    def end(self) -> int:
        """The first measured step from which the loss stayed not finite, or else the last."""
        if math.isfinite(self.at[max(self.at)].get("probe/loss", 0)):
            return max(self.at)
        finite = [step for step, one in self.at.items() if reading(one, "probe/loss")]
        return min(step for step in self.at if step > max(finite, default=-1))

    @property
    def overflow(self) -> tuple[str, int] | None:
        """The step "at" which the loss stopped being finite for good, or one "by" which it had."""
        if not self.at or math.isfinite(self.at[end := self.end].get("probe/loss", 0)):
            return None
        rows = [row for row in self.run.watched if "steps/count" in row]
        last = max((row["step"] for row in rows if "steps/loss" in row), default=None)
        if last is None:
            return "by", end
        later = (row.get("steps/first_not_finite") for row in rows if row["step"] >= last)
        # A step's loss is that of the weights before it, and a measurement's that of those after.
        if (first := next(filter(None, later), None)) and first <= end + 1:
            return "at", int(first)
        return "by", min(end, last + 1) if last < rows[-1]["step"] else end

    @property
    def ratios_before_blow_up(self) -> list[Reading]:
        """Sharpness over its limit on the way. What is measured in the wreck shows no cause."""
        end, surge = self.end, self.surge or math.inf
        return [one for one in self.ratios() if one.step < min(end, surge + (one.value > 1))]

    @property
    def flat(self) -> bool:
        return any(one.value < FLAT for one in self.ratios()[-1:])

    @property
    def overshooting(self) -> bool:
        """Whether steps in the second half were about as long as would raise the loss."""
        half = max(self.at) / 2
        probes = [one.value for one in self.run.step_probes() if one.step > half and legible(one)]
        return bool(probes) and median(probes) >= OVERSHOOT

    def short_batch_before(self, spike: Spike) -> int | None:
        """The size of an epoch's short last batch, if `spike` began right after it."""
        k = self.setting.steps_per_epoch
        # In a short epoch, a wider window would take in most spikes by chance.
        soon = spike.step > k and 0 < spike.step % k <= max(1, min(AFTERMATH, k // 4))
        return self.setting.short_batch if soon and not self.setting.replacement else None

    def latest(self, key: str) -> list[Reading]:
        """The last three sound readings if they tell of the present, or else the last alone.

        That is, if they are from the run's second half, after its last spike, and at one rate.
        """
        last = readings(self.sound, key)[-STREAK:]
        if len(last) < STREAK:
            return last[-1:]
        spikes = (spike.recovered or math.inf for spike in self.run.spikes)
        rates = [self.at[one.step].get("lr", 0) for one in last]
        recent = last[0].step >= max([last[-1].step / 2, *spikes])
        return last if recent and max(rates) <= LEAP * min(rates) else last[-1:]

    def lately(self, key: str) -> Reading | None:
        """The median of the `latest` readings, so that one stray value decides nothing."""
        last = sorted(self.latest(key), key=lambda one: one.value)
        return last[len(last) // 2] if last else None

    def when(self, step: int) -> str:
        if self.setting.full_batch or not step:
            return f"step {step:,}"
        return f"step {step:,} (epoch {self.epoch(step)})"

    def epoch(self, step: int) -> str:
        return f"{round(step / self.setting.steps_per_epoch, 2):,g}"


def _is_steady(found: list[Reading]) -> bool:
    """Whether there are several, and all are near the first, within their errors."""
    return len(found) > 1 and all(
        abs(one.value - found[0].value)
        < 3 * math.hypot(one.stderr, found[0].stderr) + (1 - UNLEARNT) * abs(found[0].value)
        for one in found
    )

"""What the records of a run amount to, before any words."""

from dataclasses import replace

from sgd_dynamics.run.history import History
from sgd_dynamics.stability import EVENTS, find_event, find_plateau
from sgd_dynamics.stability.events import STREAK, counted
from sgd_dynamics.stability.readings import Reading, readings


class Judgement:
    """The events and the plateau of `run` as it is now, even if it goes on."""

    def __init__(self, run: History) -> None:
        self.run = replace(run, records=list(run.records), watched=list(run.watched))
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

    def latest(self, key: str) -> list[Reading]:
        """The last three sound readings, or the last alone if there are fewer."""
        last = readings(self.sound, key)[-STREAK:]
        return last if len(last) == STREAK else last[-1:]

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

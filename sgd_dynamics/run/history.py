"""What is known of one run, as plain data. Verdicts and figures are functions of it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from sgd_dynamics.stability import Setting
from sgd_dynamics.stability.readings import Reading, readings

Record = dict[str, Any]
Outcome = Literal["running", "finished", "diverged", "interrupted", "failed"]
ERROR = "error/"
ORDER = "order"  # The topic of the alert for badly mixed data.
SCOPE = "The values are for "  # A note that begins so is shown in the verdict's opening.
CHANGED = f"{SCOPE}the data as it was at each step"
REDEFINED = f"{SCOPE}the loss as it was at each step"
SMALLER_SUM = "A short step's summed loss is smaller, which lowers steps/loss."
SETTLED = 0.2  # A spike has passed once the loss is within this share of its level before.
LEAP = 1.5  # Learning rates that differ by this factor are not the same rate.
_BLOW_UP = 100


def blew_up(first_loss: float, last_loss: float) -> bool:
    """The rule for divergence: the loss ends not finite, or a hundred times where it began."""
    return not math.isfinite(last_loss) or 0 < _BLOW_UP * first_loss < last_loss


def legible(ratio: Reading) -> bool:
    """Whether a ratio whose edge is 1 says anything, given its standard error."""
    return not ratio.stderr > max(1, abs(ratio.value) / 2)


@dataclass
class Spike:
    """At `step`, the "loss" or the "gradient norm" leapt from its usual level `before` to `peak`.

    `lr_before` is the rate before it, and `lr_peak` the highest during it. `recovered` is the step
    at which the quantity was back at its level, or None.
    """

    step: int
    quantity: str
    before: float
    peak: float
    lr_before: float
    lr_peak: float
    recovered: int | None = None


@dataclass
class History:
    """One record for each measured step, with what is needed to judge them.

    `watched` has a row for each window of steps, with what is cheap enough to follow between
    measurements. The verdict opens with the `doubts`, which put the numbers in question. It
    repeats the `notes`, and the `alerts`: a sentence by topic on what watching the steps found.
    `seconds` has the time spent "measuring" and in "total". A run that was
    killed still reads "running".
    """

    setting: Setting
    records: list[Record] = field(default_factory=list, repr=False)
    config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    outcome: Outcome = "running"
    path: Path | None = None
    doubts: list[str] = field(default_factory=list)
    alerts: dict[str, str] = field(default_factory=dict)
    watched: list[Record] = field(default_factory=list, repr=False)
    spikes: list[Spike] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict, compare=False)

    def series(self, key: str) -> tuple[list[int], list[float]]:
        """The steps at which the number `key` was measured and finite, and its values there."""
        found = self.readings(key)
        return [one.step for one in found], [one.value for one in found]

    def readings(self, key: str) -> list[Reading]:
        """The same with standard errors. A record's value goes before a watched row's."""
        by_step = {one.step: one for one in readings([*self.watched, *self.records], key)}
        return sorted(by_step.values())

    def step_probes(self) -> list[Reading]:
        """The step probe's ratios: a watched row's pools several steps, and a record's is one."""
        return readings(self.watched, "update/ratio") or readings(self.records, "update/ratio")

    def rates(self) -> tuple[float, float]:
        """The lowest and the highest learning rate, over every step that was watched."""
        keys = ("lr", "steps/lr_min", "steps/lr_max")
        rates = [rate for key in keys for rate in self.series(key)[1]]
        return min(rates, default=math.nan), max(rates, default=math.nan)

    @property
    def changed(self) -> str | None:
        """What has changed during the run, so that its losses cannot be compared."""
        kinds = {"the data": CHANGED, "the loss's definition": REDEFINED}.items()
        return next(
            (what for what, cue in kinds for note in self.notes if note.startswith(cue)), None
        )

    @property
    def comparable(self) -> bool:
        """Whether every measurement is of one loss, which the steps descend."""
        return not (self.changed or any(one.get("loop/differs") for one in self.records))

    def bears_out(self, factor: float) -> bool:
        """Whether to believe measurements by which the loss ends at `factor` times its start."""
        means = [] if self.changed else self.series("steps/loss")[1]
        return self.comparable or (len(means) > 1 and means[-1] > factor * means[0])

    @property
    def diverged(self) -> bool:
        """Whether the measured loss has blown up between the first record and the latest."""
        if not self.records:
            return False
        first, last = (self.records[end].get("probe/loss", 0) for end in (0, -1))
        return blew_up(first, last) and (not math.isfinite(last) or self.bears_out(_BLOW_UP))

    def note(self, *notes: str) -> None:
        """Add caveats to the verdict, each once."""
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def withdraw(self, note: str) -> None:
        self.notes[:] = [one for one in self.notes if one != note]

    def doubt(self, *doubts: str) -> None:
        """Add reasons to distrust the numbers, each once."""
        self.doubts += [doubt for doubt in dict.fromkeys(doubts) if doubt not in self.doubts]

    def facts(self) -> dict[str, Any]:
        """The state without its rows."""
        return {
            "setting": asdict(self.setting),
            "notes": self.notes,
            "doubts": self.doubts,
            "alerts": self.alerts,
            "spikes": [asdict(spike) for spike in self.spikes],
            "seconds": self.seconds,
        }

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run takes over, as plain values that are shared and not copied."""
        return {**self.facts(), "records": self.records, "watched": self.watched}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], **fields: Any) -> Self:
        """The run with this `state_dict`, which any release may have saved."""
        spikes = [Spike(**spike) for spike in state.get("spikes", ())]
        return cls(
            setting=Setting.from_stored(state["setting"]),
            records=state["records"],
            notes=state["notes"],
            doubts=state.get("doubts", []),
            alerts=state.get("alerts", {}),
            watched=state.get("watched", []),
            # JSON has no infinity, and null stands for it.
            spikes=[replace(one, peak=math.inf) if one.peak is None else one for one in spikes],
            seconds=state.get("seconds", {}),
            **fields,
        )

    def restored(self, state: Mapping[str, Any]) -> Self:
        """This run's config and folder, with all else from a `state_dict`."""
        return self.from_state(state, config=self.config, path=self.path)

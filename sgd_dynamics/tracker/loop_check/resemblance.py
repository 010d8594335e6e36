"""Whether steps that cannot be repeated on our own examples are at least like steps on them.

Each is set beside a batch of ours at the same weights. If the loop draws from what we measure, the
two differ by chance alone: in the model's inputs, the targets, the loss and its slopes at the
outputs. Augmentation and mixup may change all that, but they never make the loss much lower.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.evenness import SLICES, row_statistics
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.tracker.loop_check import overlap, words
from sgd_dynamics.tracker.loop_check.calls import Call
from sgd_dynamics.tracker.loop_check.chance import departs
from sgd_dynamics.tracker.loop_check.evidence import FEWEST_DRAWS, Evidence
from sgd_dynamics.tracker.loop_check.findings import Findings
from sgd_dynamics.tracker.loop_loss import LoopLoss

FEWEST_STEPS, KEPT_STEPS = 6, 32
BURST, STANDS_OUT = 12, 5.0  # So many steps are checked after one that is so many errors off.
HARMLESS = 0.05  # A difference in a statistic, over its spread or over the size of the values.
# The loop's loss is `easier` if it is under this share of each of so many batches of ours. In so
# many steps in a row, that happens by chance about once in 59,000 times.
EASIER, BATCHES, IN_A_ROW = 0.8, 8, 5
WIDTH = 2 * (1 + SLICES)


def compare(step: Evidence, factor: float, turn: int) -> None:
    """Fill in the findings. The step's last portion has `factor` times the loss of its batch."""
    loss = step.loss
    groups = [group for group in loss.groups if group.size == step.size]
    if not _is_comparable(step, len(groups)):
        return
    stride = max(1, len(groups) // BATCHES)
    batches = [groups[(turn + i * stride) % len(groups)].data for i in range(BATCHES)]
    trials = map(step.replay.trial, batches)
    # A loop's loss may differ from loss_fn's by a constant.
    theirs = step.last.loss / factor if step.matched is None else step.trials[-1].loss
    ours, calls = next(trials), step.calls[:1]
    trained = list(filter(step.replay.may_train, ours.calls))
    sides = [
        [[torch.tensor([value], device="cpu")] for value in (theirs, ours.loss)],
        [_inputs(calls), _inputs(step.replay.first_calls(batches))],
        [[slopes / factor for slopes in _slopes(calls)], _slopes(trained[:1])],
        [tensors(step.matched)[-1:], [tensors(batch)[-1] for batch in batches]],
    ]
    table = torch.cat([*(_differences(*pair) for pair in sides), overlap.shortfall(step)], dim=1)
    step.findings.differences, step.findings.noise = table.tolist()
    beyond = table[0].abs() > STANDS_OUT * table[1].sqrt() + HARMLESS
    step.findings.stands_out = loss.setting().replacement and bool(beyond.any())
    if _draws_evenly(loss) and len(groups) >= BATCHES and 0 < theirs < EASIER * ours.loss:
        step.findings.easier = all(theirs < EASIER * trial.loss for trial in trials)


def _is_comparable(step: Evidence, batches: int) -> bool:
    """Not if the step is short, or if the loop's order alone may make its batches unlike ours."""
    loss, examples = step.loss, step.loss.data.examples
    short = step.by_rows and step.calls and step.calls[0].rows != step.size
    short = short or (step.matched is not None and Batch.of(step.matched).size != step.size)
    if short or batches < (FEWEST_DRAWS if examples.augmented else 1):
        return False
    if _draws_evenly(loss):
        return True
    return loss.setting().uniform and not (step.findings.unchanged or loss.data.is_sorted)


def _draws_evenly(loss: LoopLoss) -> bool:
    return loss.shuffled or loss.setting().replacement


def _inputs(calls: list[Call]) -> list[Tensor]:
    return [t for call in calls for t in tensors(call.inputs)[:1]]


def _slopes(calls: list[Call]) -> list[Tensor]:
    return [call.cotangents[min(call.cotangents)] for call in calls if call.cotangents]


def _differences(theirs: list[Tensor], ours: list[Tensor]) -> Tensor:
    """For each statistic of the rows, the distance of its two means over its spread.

    A second row has that distance's variance if the rows were dealt to the two sides at random.
    """
    fit = (t.dim() and t.numel() and t.layout == torch.strided for t in (*theirs, *ours))
    if not (theirs and ours and all(fit)):
        return torch.zeros(2, WIDTH, device="cpu")
    a, b = (torch.cat(list(map(row_statistics, side)))[:, :WIDTH] for side in (theirs, ours))
    both = torch.cat([a, b])
    both[:, 1::2] = both[:, 1::2].sqrt()
    spread = both.std(0) + HARMLESS * both[:, 1].mean()
    distance = (both[: len(a)].mean(0) - both[len(a) :].mean(0)) / spread
    noise = both.var(0) * (1 / len(a) + 1 / len(b)) / spread**2
    return torch.stack([distance, noise]).nan_to_num(0).cpu()


@dataclass
class Resemblance:
    """`differences` and `noise` are the latest steps', and `unlike` once found them no chance.

    `easier` counts the latest steps in a row whose loss was far lower than ours. A `burst` of so
    many more checks began at step `burst_at`, so that earlier ones cannot hide a late change.
    """

    differences: list[list[float]] = field(default_factory=list)
    unlike: bool = False
    easier: int = 0
    noise: list[list[float]] = field(default_factory=list)
    burst: int = 0
    burst_at: int = 0

    @property
    def undecided(self) -> bool:
        return 0 < self.easier < IN_A_ROW or self.burst > 0

    @property
    def doubt(self) -> str | None:
        return words.EASIER if self.easier >= IN_A_ROW else None

    def follow_up(self, step: int, findings: Findings) -> None:
        """Only for a loop whose batches are independent draws."""
        if findings.stands_out and step > 1.5 * self.burst_at + BURST and not self.unlike:
            self.burst, self.burst_at = BURST, step

    def see(self, findings: Findings, examples: float) -> None:
        """Our batches come from so many `examples`, whose own mean is off by chance."""
        ending, self.burst = self.burst == 1, max(self.burst - 1, 0)
        if not findings.differences:
            self.easier *= not findings.unchanged
            return
        self.easier = self.easier + 1 if findings.easier else 0
        if self.differences and len(self.differences[-1]) != len(findings.differences):
            self.differences, self.noise = [], []  # They were stored by another release.
        self.differences = [*self.differences, findings.differences][-KEPT_STEPS:]
        self.noise = [*self.noise, findings.noise][-KEPT_STEPS:]
        if len(self.differences) >= FEWEST_STEPS:
            shared = 4 / math.sqrt(max(examples, 1))
            latest = slice(-BURST if ending else None, None)
            self.unlike |= departs(self.differences[latest], HARMLESS, shared, self.noise[latest])

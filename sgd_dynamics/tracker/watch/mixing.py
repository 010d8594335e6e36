"""Notices a badly mixed order from the gradient of the step that follows a measurement.

That batch's gradient g_B is taken at the same weights as the measured g and tr C. So under a
uniform shuffle, whatever the optimizer did before,

    ‖g_B − g‖² / (tr C / b)

is 1 on average. A batch of examples that are alike gives more. Once the model has fitted a long
run of such batches, they hardly differ from each other, and the divisor shrinks to match.

Noise that the loop adds, as mixup does, gives more too. Then ½‖g_B′ − g_B‖² between neighbouring
steps says how much there may be. But a sorted order also sets neighbours apart, at each new class
and by moving the weights far, so they are believed only as far as the loop gives reason to.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.run import Record
from sgd_dynamics.stability import Setting
from sgd_dynamics.tracker.sketches import folded

STEPS, GAP = 4, 8  # Gradients after a measurement, and the least steps between two such looks.
# A loop that may change its inputs can add this factor to the noise and leave the loss as it is.
HIDDEN = 4.0
# Once a trained model finds the loop's batch this much harder than the data, it can add any.
HARDER = 2.0
ALIKE = 8.0  # The most by which neighbours that hardly differ can shrink the divisor.
# The ratios' product is a finding above level^count · exp(MARGIN + NARROW · λ₁(C)/tr C). Noise
# that lies along a single direction is more often large by chance.
LEVEL, VERBATIM_LEVEL, MARGIN, NARROW = 1.5, 1.25, 1.0, 1.5
# A fixed subset's own error is one draw for all the ratios. It may be so many times its usual size.
UNLUCKY = 4.0


@dataclass
class Mixing:
    """`sketches` holds g and then the batches' gradients, of the weights with these `names`.

    `noise` is what a uniform shuffle would give the first batch, or 0 if that is not known, and
    `loss` is the measured one. `total` sums the logarithms of `count` ratios. `hidden` is what they
    gain if the loop is `verbatim`: known to take the data's examples as they are. `leeway` is
    what an unlucky subset would multiply them all by.
    """

    names: list[str] = field(default_factory=list)
    sketches: list[Tensor] = field(default_factory=list)
    noise: float = 0.0
    loss: float = 0.0
    harder: bool = False
    allowance: float = 1.0
    leeway: float = 1.0
    narrowness: float = 1.0
    next_step: int = 0
    verbatim: bool = False
    count: int = 0
    total: float = 0.0
    hidden: float = 0.0

    def measured(
        self, gradient: Mapping[str, Tensor], examples: float, record: Record, setting: Setting
    ) -> None:
        step = record["step"]
        if len(self.sketches) == 1 and self.next_step == step + GAP:
            self.sketches, self.next_step = [], 0  # This step is measured again.
        if self.sketches or step < self.next_step or setting.full_batch or not gradient:
            return
        self.names, self.sketches = list(gradient), [folded(gradient.values())]
        self.next_step, self.loss = step + GAP, record["probe/loss"]
        size = _batch_size(step + 1, record, setting)
        # The measured g has the noise of its own examples.
        self.allowance = 1 + size / examples
        if not setting.fresh and examples < setting.n:
            self.leeway = (1 + UNLUCKY * size / examples) / self.allowance
        trace, self.noise = record.get("covariance/trace", 0.0), 0.0
        if 0 < trace < math.inf and not record.get("loop/differs"):
            self.noise = trace / size
            self.narrowness = min(1.0, record.get("covariance/lambda_1", trace) / trace)

    def see(self, weights: Mapping[str, Tensor], factor: float, loss: float) -> dict[str, Any]:
        """`weights` hold `factor` times the gradient of a batch's `loss`. Returns row values."""
        held = (weights.get(name, torch.empty(0)) for name in self.names)
        seen = folded(torch.zeros_like(p) if p.grad is None else p.grad for p in held)
        if seen.shape != self.sketches[0].shape or not abs(factor) > 0:
            self.sketches = []
            return {}
        if len(self.sketches) == 1:
            # A batch with an outlier, or one that the loop made harder, also has a higher loss.
            rise = loss / self.loss if loss > self.loss > 0 else 1.0
            self.noise, self.harder = self.noise * rise, rise > HARDER and self.next_step > GAP
        self.sketches.append(seen / factor)
        return self._tally() if len(self.sketches) > STEPS else {}

    def alert(self) -> str | None:
        level = self.leeway * (VERBATIM_LEVEL if self.verbatim else LEVEL)
        chance = MARGIN + NARROW * self.narrowness
        if not self.count or self.count * math.log(self._ratio / level) < chance:
            return None
        return (
            "BADLY MIXED DATA: similar examples arrive together, so the batches pull training off "
            "course. Pass shuffle=True to the loader, or use a larger shuffle buffer. "
            "sgd_dynamics.audit_order(model, loss_fn, loader) tells how bad the order is."
        )

    @property
    def _ratio(self) -> float:
        """The geometric mean so far."""
        return math.exp((self.total + self.verbatim * self.hidden) / self.count)

    def _tally(self) -> dict[str, Any]:
        error, *changes = torch.stack(self.sketches).diff(dim=0).double().square().sum(1).tolist()
        self.sketches, apart = [], statistics.fmean(changes) / 2
        if 2 * apart < self.noise:
            least = most = max(2 * apart, self.noise / ALIKE)
        elif self.harder or not self.noise:
            least = most = max(apart, self.noise)
        else:
            least, most = self.noise, min(max(apart, self.noise), HIDDEN * self.noise)
        if not (0 < error < math.inf and 0 < least <= most < math.inf):
            return {}
        self.count += 1
        self.total += math.log(error / (self.allowance * most))
        self.hidden += math.log(most / least)
        return {"order/noise_ratio": self._ratio}


def _batch_size(step: int, record: Record, setting: Setting) -> float:
    """The examples in that step, which are fewer at an epoch's end."""
    size, k = record.get("loop/batch_size", setting.batch_size), setting.steps_per_epoch
    rest = setting.n - (k - 1) * setting.batch_size
    return rest if step % k == 0 and 0 < rest < size else size

"""The step probe: how long the latest step could have been before the loss rose.

With θ the weights before the step and u its change, t_c is the smallest t > 0 at which
L(θ + tu) > L(θ). The ratio is 1/t_c, and the critical rate η·t_c. On a parabola
L(θ) + st + ct²/2 the ratio is c/(−2s). Only forward passes are used.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgd_dynamics.arguments import whole_number
from sgd_dynamics.callbacks.context import Context
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.forward_only import ForwardLoss
from sgd_dynamics.statistics import jackknife, on_host

GAPS = ((64, 8), (512, 32), (2048, 64), (math.inf, 128))  # (up to this step, steps between probes)
LONGEST = 4096.0  # in steps
REFINEMENTS, TOLERANCE = 12, 0.02
MOST_EXAMPLES, SAMPLED_EXAMPLES = 2048, 512  # beside a fixed subset, and beside drawn samples
STATE = "step probe"
OWN_BATCHES = "own batches"  # The key under which a context shares those of the latest step.

Line = Callable[[Sequence[float]], Tensor]  # t -> each batch's L(θ + tu), (len(t), batches)


@dataclass(frozen=True)
class StepProbe:
    """Logs update/ratio, update/critical_lr and update/batch_ratio, for any optimizer.

    At a measurement it follows the one latest step on the measured examples. Between measurements
    the tracker probes every `every` steps on a few of their batches, taken in turn,
    and pools the slopes and curvatures of the last `pooled` probes. With `every=None` the gap
    grows from 8 steps to 128.
    """

    every: int | None = None
    pooled: int = 8

    def __post_init__(self) -> None:
        whole_number("pooled", self.pooled, minimum=1)
        if self.every is not None:
            whole_number("every", self.every, minimum=1)

    def __call__(self, context: Context) -> dict[str, Any]:
        if context.last_update is None or not context.objective.shards.norm(context.last_update):
            return {}
        loss, update = context.objective.forward_only(), context.last_update
        most = (
            max(SAMPLED_EXAMPLES, 8 * context.setting.batch_size) if context.sampled else math.inf
        )
        groups = _first(context.objective.examples.groups(), int(min(most, MOST_EXAMPLES)))
        sizes = torch.tensor([float(group.size) for group in groups], dtype=torch.float64)
        terms = _crossing(_line(loss, update, groups), sizes / sizes.sum())
        terms = terms * (sizes / sizes.mean())[:, None]
        ratio = _ratio(terms)
        # Leaving batches out shows the error of a sample from unlimited data.
        unseen = math.sqrt(max(0.0, 1 - float(sizes.sum()) / context.setting.n))
        if ratio is not None:
            ratio = Estimate(ratio.value, ratio.stderr * unseen if unseen else 0.0)
        values = _values(ratio, context.lr)
        if context.setting.full_batch:
            values["update/batch_ratio"] = ratio
        elif own := context.shared(OWN_BATCHES, list[Batch]):
            share = torch.full((len(own),), 1 / len(own), dtype=torch.float64)
            own_ratio = _ratio(_crossing(_line(loss, update, own), share))
            values["update/batch_ratio"] = own_ratio and own_ratio.value
        return values

    def due(self, step: int) -> bool:
        gap = self.every or next(gap for last, gap in GAPS if step <= last)
        return step % gap == 0

    def probe(
        self,
        loss: ForwardLoss,
        update: Tensor,
        lr: float,
        groups: Sequence[Batch],
        batches: int,
        own: Sequence[Batch],
        state: dict[str, Any],
    ) -> dict[str, Any]:
        """Pooled values on `groups`, after a step of so many `batches`: `own`, if known."""
        if not 0 < loss.shards.norm(update) < math.inf:
            return {}
        memory = state.get(STATE, {"turn": 0, "lr": lr, "others": [], "own": []})
        if not memory["lr"] / 2 <= lr <= 2 * memory["lr"]:  # Earlier steps were of another kind.
            memory = {**memory, "lr": lr, "others": [], "own": []}
        # Three forward passes over two steps' examples, its own included, cost about two steps.
        turn, count = memory["turn"], min((1 if own else 2) * batches, len(groups))
        chosen = [groups[(turn + index) % len(groups)] for index in range(count)]
        memory = {**memory, "turn": (turn + count) % len(groups)}
        for name, examples in (("others", chosen), ("own", own)):
            if examples:
                terms = _parabola(_line(loss, update, examples), _reach(memory[name])).mean(0)
                found = [[*terms.tolist(), lr]] if terms.isfinite().all() else []
                memory[name] = [*memory[name], *found][-self.pooled :]
        state[STATE] = memory
        rates = [rate for *_, rate in memory["others"]] or [lr]
        values = _values(self._pooled(memory["others"]), sum(rates) / len(rates))
        return values | {"update/batch_ratio": self._pooled(memory["own"]) if own else None}

    def _pooled(self, pool: list[list[float]]) -> Estimate | None:
        """The first probe alone has no error, so it waits for the second."""
        if len(pool) < min(2, self.pooled):
            return None
        return _ratio(torch.tensor(pool, dtype=torch.float64, device="cpu")[:, :2])


def _first(groups: Sequence[Batch], examples: int) -> list[Batch]:
    return list(groups[: max(1, examples // groups[0].size)])


def _line(loss: ForwardLoss, update: Tensor, batches: Sequence[Batch]) -> Line:
    return lambda ts: on_host(loss.along(update, [t - 1 for t in ts], batches))


def _parabola(line: Line, reach: float) -> Tensor:
    """Each batch's slope and curvature, (batches, 2), from t = 0, reach/2 and reach."""
    start, middle, end = line([0, reach / 2, reach])
    return _through((reach / 2, middle - start), (reach, end - start))


def _through(first: tuple[float, Tensor], second: tuple[float, Tensor]) -> Tensor:
    """The parabola whose rise since t = 0 has these two values."""
    (a, rise_a), (b, rise_b) = first, second
    half = (rise_b / b - rise_a / a) / (b - a)
    return torch.stack([rise_a / a - a * half, 2 * half], dim=1)


def _crossing(line: Line, shares: Tensor) -> Tensor:
    """The parabola of `_parabola`, refitted until it crosses L(θ) where the loss itself does."""
    start, *ends = line([0, 1, 2])
    points = [(t, end - start) for t, end in zip((1.0, 2.0), ends, strict=True)]
    for _ in range(REFINEMENTS):
        under = max((p for p in points if shares @ p[1] <= 0), key=_place, default=None)
        over = min((p for p in points if not shares @ p[1] <= 0), key=_place, default=None)
        if under and over and under[0] < over[0]:
            pair = [under, over]
        else:
            pair = sorted(points, key=_place, reverse=over is None)[:2]
        terms = _through(*pair)
        slope, curvature = (shares @ terms).tolist()
        root = -2 * slope / curvature if curvature > 0 else math.inf
        if any(math.isclose(root, t, rel_tol=TOLERANCE) for t, _ in points):
            break
        ts = sorted(t for t, _ in pair)
        if over is None:
            t = min(root if root > ts[1] else math.inf, 16 * ts[1], LONGEST)
        elif under is None:
            t = root if 0 < root < ts[0] else ts[0] / 4
        else:
            t = root if ts[0] < root < ts[1] else sum(ts) / 2
        if t in ts:
            break
        points.append((t, line([t])[0] - start))
    return terms


def _place(point: tuple[float, Tensor]) -> float:
    return point[0]


def _reach(pool: list[list[float]]) -> float:
    """Near the last t_c, so that the parabola is fitted where it is read."""
    slope, curvature = (sum(terms[index] for terms in pool) for index in range(2))
    if slope >= 0:
        return 2.0
    return min(max(1.0, -2 * slope / curvature), 256.0) if curvature > 0 else 16.0


def _ratio(terms: Tensor) -> Estimate | None:
    """From rows of slope and curvature. A step that goes uphill, or never turns up, has none."""
    slope, curvature = terms.sum(0).tolist()
    if not (slope < 0 < curvature):
        return None
    # The slope is the noisy one, so t_c is better behaved than its inverse.
    length = jackknife(lambda rows: -2 * rows[:, 0].sum() / rows[:, 1].sum(), terms)
    ratio = curvature / (-2 * slope)
    return Estimate(ratio, length.stderr * ratio**2 if len(terms) > 1 else math.nan)


def _values(ratio: Estimate | None, lr: float) -> dict[str, Any]:
    if ratio is None:
        return {}
    rate = lr / ratio.value
    critical = Estimate(rate, rate * ratio.stderr / ratio.value) if lr else None
    return {"update/ratio": ratio, "update/critical_lr": critical}

"""What a loop does to the gradient between backward and the optimizer's step."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics.linalg.shards import local
from sgd_dynamics.objective.collectives import gather
from sgd_dynamics.tracker.loop_check.findings import Findings
from sgd_dynamics.tracker.loop_check.gradients import rounded, whole_ratio
from sgd_dynamics.tracker.sketches import sketch
from sgd_dynamics.tracker.watch.sensor import unscaled_norm

HARMLESS, EXACT = 0.02, 2e-6
UNEVEN = (
    "After backward the loop changes the gradients by more than one common factor, as a mask, "
    "clipping by value or an added term does."
)


def compare(
    findings: Findings,
    left: Mapping[Tensor, Tensor],
    optimizer: Optimizer,
    scale: float,
    ranks: int,
    together: bool,
) -> None:
    """`left` has each gradient's `sketch` as backward left it, times the scaler's `scale`.

    It is a collective operation if the ranks work `together`.
    """
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    pending = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales by itself.
    before = {i: left[p].double() / scale for i, p in enumerate(weights) if p in left}
    after = {
        i: sketch({"": p.grad}).double() / (1 if pending is None else float(pending))
        for i, p in enumerate(weights)
        if p.grad is not None
    }
    # A rank's own shards, since not every rank may come to ask for their norm.
    by_hand, gradients = False, [local(p.grad.detach()) for p in weights if p.grad is not None]
    if together:
        everyone = gather({i: values.tolist() for i, values in before.items()})
        by_hand = any(theirs != everyone[0] for theirs in everyone)
        before = {i: _mean([theirs.get(i) for theirs in everyone]) for i in before}
    pairs = [(before[i], after.get(i, 0 * before[i])) for i in before]
    first, last = (math.hypot(*(float(pair[side].norm()) for pair in pairs)) for side in range(2))
    if not (0 < first < math.inf and last > 0):
        return
    findings.norm = first
    findings.ratio = ratio = last / first
    findings.uniform = not by_hand
    change = max(
        float((b - ratio * a).norm()) / max(float(b.norm()), 0.01 * last) for a, b in pairs
    )
    rounding = max(1e-5, 4 * max(torch.finfo(weights[i].dtype).eps for i in after))
    if change > rounding:
        findings.uniform = False
        # One rank alone cannot tell this from averaging by hand.
        if change > max(HARMLESS, rounding) and (together or ranks == 1):
            findings.doubt = UNEVEN
    elif constant := _constant(ratio, float(unscaled_norm(optimizer, gradients))):
        findings.later = constant
    elif by_hand:
        findings.doubt = (
            "The loop reduces the ranks' gradients by hand and then rescales them, as clipping "
            "does, and the two cannot be told apart. Wrap the model in DistributedDataParallel."
        )
    elif ratio > 1:
        findings.later = rounded(ratio, 1e-4)
    else:
        largest = max(float(one.to_dense().abs().max()) for one in gradients if one.numel())
        findings.clips_by_largest = _is_short(largest, 1e-4)


def _constant(ratio: float, length: float) -> float | None:
    """The factor, if a programmer wrote or counted it. Under clipping it is the `length`."""
    if (whole := whole_ratio(ratio, EXACT, 4096)) or _is_short(length, 1e-4):
        return whole
    written = float(f"{ratio:.2g}") if _is_short(ratio, EXACT) else None
    return whole_ratio(ratio, EXACT / 10, 2**20) or written


def _is_short(value: float, tolerance: float) -> bool:
    return math.isclose(value, float(f"{value:.2g}"), rel_tol=tolerance)


def _mean(values: Sequence[list[float] | None]) -> Tensor:
    """Over the ranks, of which some may not have used the weight."""
    known = torch.tensor([one for one in values if one], dtype=torch.float64, device="cpu")
    return known.sum(0) / len(values)

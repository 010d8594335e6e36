"""What a loop does to the gradient between backward and the optimizer's step."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgd_dynamics.objective.collectives import gather
from sgd_dynamics.tracker.loop_check.findings import Findings
from sgd_dynamics.tracker.loop_check.gradients import rounded, whole_ratio
from sgd_dynamics.tracker.watch.mixing import sketch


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
    by_hand = False
    if together:
        everyone = gather({i: values.tolist() for i, values in before.items()})
        by_hand = any(theirs != everyone[0] for theirs in everyone)
        before = {i: _mean([theirs.get(i) for theirs in everyone]) for i in before}
    pairs = [(float(before[i].norm()), float(after[i].norm())) for i in before if i in after]
    first, last = (math.hypot(*(pair[side] for pair in pairs)) for side in range(2))
    if not (0 < first < math.inf and last > 0):
        return
    findings.norm, ratio = first, last / first
    findings.uniform = not by_hand
    if any(abs(b - ratio * a) > 0.02 * max(b, 0.01 * last) for a, b in pairs):
        findings.uniform = False
        if together or ranks == 1:  # One rank alone cannot tell this from averaging by hand.
            findings.doubt = (
                "After backward the loop changes the gradients by more than one common factor, "
                "as a mask or clipping by value does."
            )
    elif constant := whole_ratio(ratio, 2e-6, 4096):  # Clipping gives no such factor but by chance.
        findings.later = constant
    elif by_hand:
        findings.doubt = (
            "The loop reduces the ranks' gradients by hand and then rescales them, as clipping "
            "does, and the two cannot be told apart. Wrap the model in DistributedDataParallel."
        )
    elif ratio > 1:
        findings.later = rounded(ratio, 1e-4)


def _mean(values: Sequence[list[float] | None]) -> Tensor:
    """Over the ranks, of which some may not have used the weight."""
    known = torch.tensor([one for one in values if one], dtype=torch.float64, device="cpu")
    return known.sum(0) / len(values)

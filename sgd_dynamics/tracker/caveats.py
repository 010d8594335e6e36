"""What a verdict should add about the model, the loss and the optimizers of a run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.optim import Optimizer

from sgd_dynamics.callbacks import Context
from sgd_dynamics.linalg import random_signs
from sgd_dynamics.objective import Objective
from sgd_dynamics.objective.chunking.heads import NO_LOGITS
from sgd_dynamics.run import Record
from sgd_dynamics.run.history import SCOPE, SMALLER_SUM
from sgd_dynamics.samplers import Incremental, SingleShuffle

# A last step that lacks this share of an epoch is worth a word.
SHORT_STEP = 0.05
FEWEST_DRAWS = 24
NUDGE, NOTICEABLE = 1e-5, 0.05
ENDS_SHORT = "An epoch ends on a short step. The values are those of a full step."
ON_A_KINK = (
    "The model's outputs start at exactly zero, where abs() or max() hides curvature from "
    "autograd. That record's eigenvalues are marked as not converged, and its traces may be low."
)


def doubts(context: Context, record: Record) -> Iterator[str]:
    objective = context.objective
    shared = objective.examples.shares_draws or (objective.shares_noise and not context.sampled)
    if shared and (draws := len(objective.examples.groups())) < FEWEST_DRAWS:
        yield (
            "The augmentation or the model's noise is drawn once for a whole batch, and the "
            f"measured batches number only {draws}. So the errors can be far too small. Leave "
            "examples= at its default, or train with smaller batches."
        )
    unconverged = any(key.endswith("converged") and not value for key, value in record.items())
    if unconverged and (flaw := context.objective.flaw):
        yield (
            f"{flaw} The eigenvalues are marked as not converged, and no event rests on them. "
            "The traces are as doubtful."
        )


def sits_on_a_kink(objective: Objective) -> bool:
    """Whether outputs that are all zero, as from a head of zeros, hide curvature from autograd."""
    if objective.sharded or objective.by_differences or not objective.kinks:
        return False
    outputs = objective.chunks.probe.outputs
    if not outputs or any(output.any() for output in outputs):
        return False
    part = objective.part(replace(objective.examples, batches=objective.examples.groups()[:1]), 0)
    v = random_signs((part.dim,), part.theta, torch.Generator(part.device).manual_seed(0))
    here, near = (one.hessian_product(v) for one in (part, part.at(part.theta + NUDGE * v)))
    return bool((here - near).norm() > NOTICEABLE * near.norm())


def caveats(context: Context, optimizers: Sequence[Optimizer]) -> Iterator[str]:
    setting, objective = context.setting, context.objective
    covered = setting.batch_size * setting.steps_per_epoch
    in_epochs = not (setting.full_batch or setting.replacement)
    if in_epochs and abs(covered - setting.n) >= setting.batch_size:
        yield (
            f"k steps of b examples make {covered:,}, not the n of a whole pass. If b or k is not "
            "your loop's, set batch_size=, accumulate= or steps_per_epoch=."
        )
    elif in_epochs and covered - setting.n > SHORT_STEP * setting.n:
        if setting.scheme in (Incremental.name, SingleShuffle.name):
            yield f"{SCOPE}a full step. Each epoch ends on the same few examples, which count more."
        else:
            yield ENDS_SHORT
            if not objective.sharded and objective.chunks.is_sum:
                yield SMALLER_SUM
    if objective.noisy:
        yield "The loss is random, as under dropout. Each measurement holds one draw of it fixed."
    if objective.sharded:
        yield (
            "The model is sharded, so Hessian products are differences of gradients, the traces "
            "come from whole batches, and nothing that needs a term for each example was measured."
        )
    elif objective.by_differences:
        yield (
            "An operation has no second derivative, so Hessian products are differences of "
            "gradients, and nothing that needs a term for each example was measured."
        )
    elif not objective.has_fisher:
        more = "" if objective.separable else ", nor anything that needs a term for each example"
        yield f"The tracker measured no Fisher matrix{more}, since {NO_LOGITS}"
    elif not objective.separable:
        yield (
            "The loss ties a batch's examples together, or uses the model other than through "
            "its outputs. So nothing that needs a term for each example was measured."
        )
    if not optimizers:
        return
    ascending = {bool(g.get("maximize")) for one in optimizers for g in one.param_groups}
    if ascending == {True}:
        yield "The optimizer maximizes, so the loss that was measured is the negative of yours."
    elif True in ascending:
        yield "Some weights maximize the loss that the others minimize, so no step descends it."
    trained = [p for one in optimizers for group in one.param_groups for p in group["params"]]
    if len(set(trained)) < len(trained):
        yield "A weight is listed twice in the optimizers, and so stepped twice. List it once."
    if context.update is None:
        yield (
            f"No threshold is known for {setting.optimizer} with these options; "
            "sgd_dynamics.stability.register_rule adds one."
        )
        return
    measured = set(objective.parameters.values())
    if any(p.requires_grad and p not in measured for p in trained):
        yield "Only some of the trained parameters are measured: the true sharpness may be higher."
    if not objective.sharded and objective.kinks and not setting.obstacle("proposition_8"):
        kinks = ", ".join(sorted(objective.kinks))
        yield (
            f"Proposition 8's proof leaves out models that use {kinks}. "
            "That is a limit of the theory, not a fault in your model."
        )

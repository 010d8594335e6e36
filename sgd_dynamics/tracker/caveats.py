"""What a verdict should add about the model, the data and the optimizer of a run."""

from collections.abc import Iterator

from torch.optim import Optimizer

from sgd_dynamics.callbacks import Context
from sgd_dynamics.stability import rule_owner
from sgd_dynamics.tracker.data import STREAM, WEIGHTED


def caveats(context: Context) -> Iterator[str]:
    setting, objective = context.setting, context.objective
    if setting.scheme == STREAM:
        yield "The stream has no length: n, k and epochs count only the measured examples."
    if setting.scheme == WEIGHTED:
        yield "One epoch's draw stands for the weighted data; the errors leave out that draw's own."
    covered = setting.batch_size * setting.steps_per_epoch
    in_epochs = not (setting.full_batch or setting.replacement)
    if in_epochs and abs(covered - setting.n) >= setting.batch_size:
        yield (
            f"k steps of b examples make {covered:,}, not the n of a whole pass. If b or k is not "
            "your loop's, set batch_size=, accumulate= or steps_per_epoch=."
        )
    group = objective.examples.batch_size or 0
    if objective.interacting and context.subset_factor and objective.n < group:
        yield f"Batch norm sees {objective.n} examples here, {group} in training: raise examples=."
    if not objective.separable:
        yield "The loss has no term for each example, so nothing that needs one was measured."
    if context.update is None:
        yield (
            f"No threshold is known for {setting.optimizer} with these options; "
            "sgd_dynamics.stability.register_rule adds one."
        )
        return
    if (owner := rule_owner(context.optimizer)) and _overrides_step(context.optimizer, owner):
        yield f"The threshold assumes that {setting.optimizer} steps as {owner.__name__} does."
    measured = set(objective.parameters.values())
    trained = (p for group in context.optimizer.param_groups for p in group["params"])
    if any(p.requires_grad and p not in measured for p in trained):
        yield "Only some of the trained parameters are measured: the true sharpness may be higher."
    if objective.kinks and not setting.obstacle("proposition_8"):
        kinks = ", ".join(sorted(objective.kinks))
        yield f"Proposition 8 assumes a smooth loss, and this one has kinks ({kinks})."


def _overrides_step(optimizer: Optimizer, owner: type[Optimizer]) -> bool:
    subclasses = type(optimizer).__mro__[: type(optimizer).__mro__.index(owner)]
    # PyTorch copies the inherited step into its own subclasses, such as AdamW.
    own = (cls for cls in subclasses if not cls.__module__.startswith("torch."))
    return any("step" in vars(cls) for cls in own)

"""Learns from a few examples how a model treats a batch, and so how the work may be cut up."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from sgd_dynamics import torch_private
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.evenness import TOGETHER, vary_together
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.layout import Layout, candidates
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.layers.fast import FastLayers
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.noise import modes_without_dropout
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.model.trial import Trial, Watching
from sgd_dynamics.objective.random_streams import seed_noise

T = TypeVar("T")
PROBE, FEWER = 5, 3
COPIES, DRAWS = 16, 16
MASKED = -1e3  # an output below this may be a mask, and tells nothing of the others' size


class Checks(dict[Hashable, Any]):
    """The results of checks that are too dear to repeat."""

    def once(self, key: Hashable, check: Callable[[], T]) -> T:
        if key not in self:
            self[key] = check()
        return self[key]


@dataclass(frozen=True)
class Survey:
    probe: Batch
    program: tuple[Any, ...]  # equal for two surveys only if all the rest would be
    modes: tuple[bool, ...]  # the snapshot's, but with any unwanted dropout switched off
    rules: type[Rewrites]
    layouts: list[Layout | None]  # of each tensor in (output, target)
    lengths: list[int]  # of those tensors along their layouts' axes, for each example of the probe
    interacting: bool  # an example's output depends on the others in its batch
    divisible: bool  # batches may be cut and joined without changing any output
    routes: bool  # it makes choices from the data, so that may hold for some batches only
    noisy: bool
    shares_noise: bool  # one draw serves a whole batch, as for noisy weights or a dropped layer
    samples: bool  # it draws discrete values whose chances depend on the weights
    changes_input: bool
    differentiates: bool  # the model or the loss calls autograd.grad
    loss_differentiates: bool
    penalty_sees_data: bool  # the loss reaches the weights and the examples past the outputs
    loss_bends: bool  # in a statistic of the batch, so that it is a mean only in places
    poles: bool  # it divides by what the weights decide, or decomposes such a matrix
    kinks: frozenset[str]
    custom_functions: frozenset[str]
    leaves_autograd: bool  # some value or gradient may take a way that autograd does not see
    saved_bytes: float  # that a forward pass keeps, for each element of the batch
    largest_bytes: float  # the same for the largest activation alone
    findings: Checks = field(default_factory=Checks)  # for as long as the program stays the same

    def layouts_in(self, result: list[Tensor], n: int) -> list[Layout | None]:
        """None throughout if a result has lost or gained rows, as when `forward` drops examples."""
        if len(result) != len(self.layouts):
            return [None] * len(result)
        for tensor, layout, length in zip(result, self.layouts, self.lengths, strict=True):
            size = tensor.shape[layout.axis] if layout else 0
            if size % n or (length == 1 and size != n):
                return [None] * len(result)
        return self.layouts


def survey(snapshot: Snapshot, examples: Examples, earlier: Survey | None = None) -> Survey:
    """An `earlier` survey is kept if one pass shows the program to do the same as it did then."""
    calm = snapshot.replaced(dropout=False)
    largest = max(merge(examples.batches), key=lambda b: (min(b.size, PROBE), b.example_elements()))

    def on(probe: Batch, other: Batch | None) -> Survey:
        plain = Trial(calm, probe, Watching)
        if snapshot.settle():
            return survey(snapshot, examples, earlier)
        shapes = [tensor.shape for tensor in plain.tensors]
        marks = (plain.mode.calls, plain.noisy, shapes, other is None, snapshot.dropout)
        program = (*marks, snapshot.modes, snapshot.shapes, snapshot.dtype)
        if earlier is not None and earlier.program == program:
            return replace(earlier, probe=probe)
        return _survey(snapshot, plain, probe, other, program)

    if not (largest.divisible and largest.size >= PROBE):
        groups = examples.groups()
        return on(max(groups, key=lambda batch: batch.size), groups[-1])
    try:
        return on(largest.take(torch.arange(PROBE) * (largest.size // PROBE)), None)
    except (RuntimeError, IndexError, AssertionError, ValueError):
        groups = examples.groups()  # the model may be written for the size of its own batches
    return replace(on(groups[0], groups[0]), interacting=True)


def _survey(
    snapshot: Snapshot, plain: Trial, probe: Batch, other: Batch | None, program: tuple[Any, ...]
) -> Survey:
    """With an `other` batch, `probe` is taken as it is. Without, it is reordered and shortened."""
    calm = snapshot.replaced(dropout=False)
    if plain.noisy and not snapshot.dropout:
        calm = calm.replaced(modes=modes_without_dropout(calm, probe))
        plain = Trial(calm, probe, Watching)
    rotated = probe.take(torch.arange(PROBE).roll(1)) if other is None else probe
    try:
        second = Trial(calm, rotated, FastLayers)
    except (RuntimeError, TypeError, ValueError):
        second = Trial(calm, rotated, Rewrites)
    rules, interacting = type(second.mode), plain.mode.batch_statistics
    smaller = other or probe.take(slice(FEWER))
    third = Trial(calm, smaller, rules)
    if other is None:
        layouts, mismatch, coupling = _compare(plain, second, third)
        interacting |= coupling > rounding(snapshot)
        if plain.noisy:  # each place has its own noise, so the order must stay
            mismatch = _mismatch(plain, Trial(calm, probe, rules))
    else:
        layouts, mismatch = (
            _layouts_by_shape(plain, third, probe.divisible),
            _mismatch(plain, second),
        )
    elements = probe.size * probe.example_elements()
    sizes = [*plain.saved, *(tensor.numel() * tensor.itemsize for tensor in plain.tensors)]
    unseen = torch_private.fused_weight_norm() is None or any(
        isinstance(part, torch.jit.ScriptModule) for part in snapshot.frozen.program.model.modules()
    )
    # A mask whose size does not follow the batch's serves all its examples.
    drops_weights = (
        snapshot.dropout
        and other is None
        and any(map(operator.eq, plain.mode.dropped, third.mode.dropped))
    )
    varies = plain.noisy and other is None
    # As many numbers for fewer examples are drawn for the batch, if only for a rare branch.
    per_batch = any(end == third.drawn.get(stream) for stream, end in plain.drawn.items())
    shares_noise = varies and (per_batch or (any(layouts) and _shares_noise(calm, probe, layouts)))
    return Survey(
        probe=probe,
        program=program,
        modes=calm.modes,
        rules=rules if mismatch < 1e-3 else Rewrites,
        layouts=layouts,
        lengths=[
            tensor.shape[layout.axis] // probe.size if layout else 0
            for tensor, layout in zip(plain.tensors, layouts, strict=True)
        ],
        interacting=interacting,
        divisible=other is None
        and any(layouts)
        and not (interacting or plain.noisy or drops_weights),
        routes=plain.routes,
        noisy=plain.noisy or (snapshot.dropout and plain.mode.has_dropout),
        shares_noise=drops_weights or shares_noise,
        samples=plain.mode.samples,
        changes_input=plain.changes_input,
        differentiates=plain.mode.gradients > 0,
        loss_differentiates=plain.loss_differentiates,
        penalty_sees_data=_penalties_differ(plain, third),
        loss_bends=_bends_in_a_statistic(calm, plain, smaller),
        poles=plain.mode.poles,
        kinks=frozenset(plain.mode.kinks),
        custom_functions=frozenset(plain.custom_functions),
        leaves_autograd=plain.mode.cuts or bool(plain.custom_functions) or unseen,
        saved_bytes=sum(sizes) / elements,
        largest_bytes=max(sizes, default=1) / elements,
    )


def _mismatch(one: Trial, other: Trial) -> float:
    pairs = zip(one.tensors, other.tensors, strict=False)
    return max((distance(a, b) if a.shape == b.shape else 1.0 for a, b in pairs), default=0.0)


def _shares_noise(snapshot: Snapshot, probe: Batch, layouts: list[Layout | None]) -> bool:
    """Copies of one example then vary more between draws than their own scatter explains."""
    copies, draws = probe.take(torch.zeros(COPIES, dtype=torch.int64)), []
    for draw in range(DRAWS):
        seed_noise(draw, snapshot.device)
        with snapshot.running(snapshot.weights()) as (program, _):
            result = tensors(program.predict(snapshot.place(copies.copy().data)))
        pairs = zip(result, layouts, strict=False)
        rows = [at.split(t.detach(), COPIES).reshape(COPIES, -1) for t, at in pairs if at]
        draws.append(torch.cat([row[:, :256].cpu().double() for row in rows], 1))
    if len({one.shape for one in draws}) > 1:
        return True  # The draw even decides the shapes.
    table = torch.stack(draws)
    rounding = 1e-10 * table.square().mean((0, 1)).sum()
    if COPIES * table.mean(1).var(0).sum() > TOGETHER * table.var(1).mean(0).sum() + rounding:
        return True
    # One level for each example's own noise leaves their mean alone.
    distances = (table - table.mean((0, 1))).square().sum(2, keepdim=True)
    return vary_together((distances + rounding) ** 0.25)


def _bends_in_a_statistic(snapshot: Snapshot, plain: Trial, other: Batch) -> bool:
    """As flooding and free bits do. A statistic's size does not follow the batch's."""
    if not plain.bends or other.size == plain.size:
        return 1 in plain.bends and plain.size > 1
    return any(map(operator.eq, plain.bends, Trial(snapshot, other, Watching).bends))


def _penalties_differ(one: Trial, other: Trial) -> bool:
    a, b = one.penalty_gradient, other.penalty_gradient
    return a is not None and (b is None or bool((a - b).norm() > 1e-4 * a.norm()))


def rounding(snapshot: Snapshot) -> float:
    """The largest `distance` that shows no dependence on the other examples."""
    return 1e-9 if snapshot.dtype == torch.float64 else 1e-4


def _compare(
    plain: Trial, rotated: Trial, fewer: Trial
) -> tuple[list[Layout | None], float, float]:
    """The layouts; how far the fast rules are off; how much the other examples matter."""
    layouts: list[Layout | None] = []
    mismatch = coupling = 0.0
    if not len(plain.tensors) == len(rotated.tensors) == len(fewer.tensors):
        return [None] * len(plain.tensors), mismatch, coupling
    for a, b, c in zip(plain.tensors, rotated.tensors, fewer.tensors, strict=True):
        errors = {
            layout: distance(layout.split(a, PROBE).roll(1, 0), layout.split(b, PROBE))
            for layout in candidates(a, PROBE)
            if b.shape == a.shape and c.shape == _resized(a.shape, layout.axis)
        }
        layout = min(errors, key=errors.__getitem__, default=None)
        layouts.append(layout)
        if layout is not None:
            mismatch = max(mismatch, errors[layout])
            kept = layout.split(a, PROBE)[:FEWER]
            coupling = max(coupling, distance(kept, layout.split(c, FEWER)))
    return layouts, mismatch, coupling


def _resized(shape: torch.Size, axis: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis] // PROBE * FEWER, *shape[axis + 1 :])


def _layouts_by_shape(one: Trial, other: Trial, batch_first: bool) -> list[Layout | None]:
    """For batches that cannot be probed: the one axis that is as long as the batch, if any."""
    layouts: list[Layout | None] = []
    if len(one.tensors) != len(other.tensors):
        return [None] * len(one.tensors)
    for a, b in zip(one.tensors, other.tensors, strict=True):
        sizes = zip(a.shape, b.shape, strict=False)
        axes = [axis for axis, pair in enumerate(sizes) if pair == (one.size, other.size)]
        certain = len(axes) == 1 or (batch_first and 0 in axes)
        layouts.append(Layout(axes[0]) if certain else None)
    return layouts


def distance(a: Tensor, b: Tensor) -> float:
    """The largest difference, relative to the largest entry; what is not finite counts as 0."""
    a, b = (tensor.to_dense().cpu().double().nan_to_num(0, 0, 0) for tensor in (a, b))
    if not a.numel():
        return 0.0
    largest = a.masked_fill(a < MASKED, 0).abs().max()
    return float(((a - b).abs() / (a.abs().maximum(largest) + 1e-30)).max())

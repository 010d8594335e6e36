"""Learns from a few examples how a model treats a batch, and so how the work may be cut up."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sgd_dynamics.objective.autograd import node_uses
from sgd_dynamics.objective.data.batch import Batch, merge
from sgd_dynamics.objective.data.examples import Examples
from sgd_dynamics.objective.data.layout import Layout, candidates
from sgd_dynamics.objective.data.trees import tensors
from sgd_dynamics.objective.isolation import seed_streams
from sgd_dynamics.objective.layers.fast import FastLayers
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.noise import noisy_modules, stream_states
from sgd_dynamics.objective.model.snapshot import Snapshot

PROBE, FEWER = 5, 3
NEAR_ZERO = 5e-4
MASKED = -1e3  # an output below this may be a mask, and tells nothing of the others' size


@dataclass(frozen=True)
class Survey:
    probe: Batch
    rules: type[Rewrites]
    layouts: list[Layout | None]  # of each tensor in (output, target)
    lengths: list[int]  # of those tensors along their layouts' axes, for each example of the probe
    interacting: bool  # an example's output depends on the others in its batch
    divisible: bool  # batches may be cut and joined without changing any output
    changes_input: bool
    kinks: frozenset[str]
    custom_functions: frozenset[str]
    saved_bytes: float  # that a forward pass keeps, for each element of the batch
    largest_bytes: float  # the same for the largest activation alone

    def layouts_in(self, result: list[Tensor], n: int) -> list[Layout | None]:
        """None throughout if a result has lost or gained rows, as when `forward` drops examples."""
        for tensor, layout, length in zip(result, self.layouts, self.lengths, strict=True):
            size = tensor.shape[layout.axis] if layout else 0
            if size % n or (length == 1 and size != n):
                return [None] * len(result)
        return self.layouts


class _Trial:
    """One forward pass, and what it showed."""

    def __init__(self, snapshot: Snapshot, batch: Batch, rules: type[Rewrites]) -> None:
        self.size = batch.size
        data = snapshot.place(batch.copy().data)
        versions = [tensor._version for tensor in tensors(data)]
        weights = revealing_weights(snapshot)
        ignored = {t.untyped_storage().data_ptr() for t in (*weights, *snapshot.fixed.values())}
        saved: dict[int, int] = {}  # the hook must not hold self: the graph would never be freed
        self.saved = saved

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in ignored and tensor.requires_grad:
                    saved[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        seed_streams(0, snapshot.device)
        streams = stream_states(snapshot.device)
        hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
        with snapshot.installed(weights, rules) as self.mode, hooks:
            self.result = snapshot.predict(data)
            self.tensors = [tensor.detach().clone() for tensor in tensors(self.result)]
            self.loss = snapshot.loss(*self.result)
        self.noisy = streams != stream_states(snapshot.device)
        self.changes_input = versions != [tensor._version for tensor in tensors(data)]


def revealing_weights(snapshot: Snapshot) -> list[Tensor]:
    """A weight that starts at or near zero would hide what lies before it."""
    weights = snapshot.weights()
    heads = [weight.detach().view(-1)[:64] for weight in weights]
    sums = torch.stack(torch._foreach_norm(heads, 1)).tolist()
    tiny = (total <= NEAR_ZERO * len(head) for total, head in zip(sums, heads, strict=True))
    return [w + _ripple(w) if hides else w for w, hides in zip(weights, tiny, strict=True)]


def _ripple(weight: Tensor) -> Tensor:
    steps = torch.arange(1, weight.numel() + 1, dtype=weight.dtype, device=weight.device)
    return 0.1 * steps.sin().view_as(weight)


def survey(snapshot: Snapshot, examples: Examples) -> tuple[Snapshot, Survey]:
    """The findings, and the snapshot with any noise that a module's mode controls switched off."""
    batches = merge(examples.batches)
    largest = max(batches, key=lambda batch: (min(batch.size, PROBE), batch.example_elements()))
    if not (largest.divisible and largest.size >= PROBE):
        groups = examples.groups()
        return _survey(snapshot, max(groups, key=lambda batch: batch.size), groups[-1])
    try:
        return _survey(snapshot, largest.take(torch.arange(PROBE) * (largest.size // PROBE)), None)
    except (RuntimeError, IndexError, AssertionError):
        groups = examples.groups()  # the model may be written for the size of its own batches
    snapshot, found = _survey(snapshot, groups[0], groups[0])
    return snapshot, replace(found, interacting=True)


def _survey(snapshot: Snapshot, probe: Batch, other: Batch | None) -> tuple[Snapshot, Survey]:
    """With an `other` batch, `probe` is taken as it is. Without, it is reordered and shortened."""
    divisible = other is None
    plain = _Trial(snapshot, probe, Rewrites)
    snapshot = snapshot.guarding_frozen_weights()
    if plain.noisy:
        noisy = noisy_modules(partial(_Trial, snapshot, probe, Rewrites), snapshot.device)
        snapshot = snapshot.evaluating(noisy)
    if plain.noisy or snapshot.updates_frozen:
        plain = _Trial(snapshot, probe, Rewrites)
    rotated = probe.take(torch.arange(PROBE).roll(1)) if divisible else probe
    try:
        second = _Trial(snapshot, rotated, FastLayers)
    except (RuntimeError, TypeError, ValueError):
        second = _Trial(snapshot, rotated, Rewrites)
    rules = type(second.mode)
    interacting = plain.mode.batch_statistics
    if other is None:
        fewer = _Trial(snapshot, probe.take(slice(FEWER)), rules)
        layouts, mismatch, coupling = _compare(plain, second, fewer)
        interacting |= coupling > rounding(snapshot)
    else:
        layouts = _layouts_by_shape(plain, _Trial(snapshot, other, rules), probe.divisible)
        mismatch = max(map(distance, plain.tensors, second.tensors), default=0.0)
    nodes = node_uses([plain.loss])
    elements = probe.size * probe.example_elements()
    sizes = [*plain.saved.values(), *(tensor.nbytes for tensor in plain.tensors)]
    return snapshot, Survey(
        probe=probe,
        rules=rules if mismatch < 1e-3 else Rewrites,
        layouts=layouts,
        lengths=[
            tensor.shape[layout.axis] // probe.size if layout else 0
            for tensor, layout in zip(plain.tensors, layouts, strict=True)
        ],
        interacting=interacting,
        divisible=divisible and any(layouts) and not (interacting or plain.noisy),
        changes_input=plain.changes_input,
        kinks=frozenset(plain.mode.kinks),
        custom_functions=frozenset(
            type(n).__name__ for n in nodes if isinstance(n, BackwardCFunction)
        ),
        saved_bytes=sum(sizes) / elements,
        largest_bytes=max(sizes, default=1) / elements,
    )


def rounding(snapshot: Snapshot) -> float:
    """The largest `distance` that shows no dependence on the other examples."""
    return 1e-9 if snapshot.dtype == torch.float64 else 1e-4


def _compare(
    plain: _Trial, rotated: _Trial, fewer: _Trial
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


def _layouts_by_shape(one: _Trial, other: _Trial, batch_first: bool) -> list[Layout | None]:
    """For batches that cannot be probed: the one axis that is as long as the batch, if any."""
    layouts: list[Layout | None] = []
    for a, b in zip(one.tensors, other.tensors, strict=True):
        sizes = zip(a.shape, b.shape, strict=True)
        axes = [axis for axis, pair in enumerate(sizes) if pair == (one.size, other.size)]
        certain = len(axes) == 1 or (batch_first and 0 in axes)
        layouts.append(Layout(axes[0]) if certain else None)
    return layouts


def distance(a: Tensor, b: Tensor) -> float:
    """The largest difference, relative to the largest entry; what is not finite counts as 0."""
    a, b = (tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in (a, b))
    if not a.numel():
        return 0.0
    largest = a.masked_fill(a < MASKED, 0).abs().max()
    return float(((a - b).abs() / (a.abs().maximum(largest) + 1e-30)).max())

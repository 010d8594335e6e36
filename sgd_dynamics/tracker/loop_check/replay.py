"""Runs a private copy of the model as the loop runs it: at its precision and with its noise."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.linalg.precision import switched
from sgd_dynamics.objective.data.trees import map_tensors
from sgd_dynamics.objective.layers.rewrites import Rewrites
from sgd_dynamics.objective.model.calling import Program
from sgd_dynamics.objective.random_streams import own_states, seed_streams, stream_states
from sgd_dynamics.tracker.loop_check.arithmetic import Arithmetic
from sgd_dynamics.tracker.loop_check.calls import Call, Rewind, as_bytes, host_copy, stay
from sgd_dynamics.tracker.loop_check.outline import Outline
from sgd_dynamics.tracker.loop_check.outputs import map_outputs, outputs_in
from sgd_dynamics.tracker.loop_loss import LoopLoss

HEADROOM, SAME_OUTPUTS = 256.0, 5e-3
Layers = list[Tensor]  # A gradient on the host, with one flat tensor for each weight.


@dataclass
class Trial:
    """Our loss on one batch, with its gradient and its calls of the model.

    If it `drew` before the first call, the loop's numbers are unknown, and with them its calls.
    """

    loss: float
    gradient: Layers
    calls: list[Call]
    outline: Outline | None = None
    drew: bool = False


class _Reached(BaseException):
    """Ends a forward pass at the model's door."""


class _Unchanged(Rewrites):
    """Only keeps code away from the user's own tensors."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = {key: self._stand_in(arg, False) for key, arg in (kwargs or {}).items()}
        return func(*(self._stand_in(arg, False) for arg in args), **named)


class Replay:
    """Use it under `untouched`. Losses and gradients are times the gradient scaler's `scale`.

    The model's calls get the random streams and the autocast of the loop's `calls`, in order.
    `weights` are the trained ones, in the order of a gradient's layers.
    `theta` holds the values of all weights. `arithmetic` is the loop's.
    """

    def __init__(
        self,
        loss: LoopLoss,
        trained: Sequence[Tensor],
        calls: Sequence[Call],
        scale: float,
        modes: tuple[bool, ...] | None = None,
    ) -> None:
        self._snapshot = loss.given.snapshot(modes=modes, dropout=True, outside=loss.outside)
        self.theta, self.arithmetic = self._snapshot.theta, Arithmetic()
        self.calls, self.scale, given = calls, scale, set(trained)
        self._chosen = [p in given for p in self._snapshot.parameters.values()]
        self.weights = {name: p for name, p in self._snapshot.parameters.items() if p in given}

    def move_to(self, values: Mapping[Tensor, Tensor]) -> None:
        """The other weights stay as they are."""
        weights = self._snapshot.parameters.values()
        self.theta = self._snapshot.flatten(
            [values.get(p, p).detach().to(self.theta) for p in weights]
        )

    def trial(
        self,
        batch: Any,
        detached: bool = False,
        again: bool = False,
        rewind: Rewind = stay,
        held: bool = False,
    ) -> Trial:
        """If `detached`, no gradient passes the model's outputs. If `held`, they are the loop's.

        With `again` it is the second pass on one copy, and the loss draws other random numbers.
        `rewind` sets the random streams at its start.
        """
        run = partial(self._trial, batch, detached, again, rewind, held)
        trial = run(1.0)
        # A loop that divides its loss keeps a scale at which the undivided one may overflow.
        overflows = self.scale != 1 and not all(g.isfinite().all() for g in trial.gradient)
        return run(HEADROOM) if overflows else trial

    def _trial(
        self, batch: Any, detached: bool, again: bool, rewind: Rewind, held: bool, room: float
    ) -> Trial:
        calls: list[Call] = []
        states: list[Any] = []  # of the streams, at the start and at the first call

        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            if not calls:
                states.append(stream_states(self._snapshot.device))
            if len(calls) < len(self.calls):
                self.calls[len(calls)].rewind()
            calls.append(Call.of(args, kwargs))

        def after(_: nn.Module, args: Any, output: Any) -> Any:
            if held:
                theirs = iter(self.calls[len(calls) - 1].outputs)
                output = map_outputs(lambda t: t - t.detach() + next(theirs).to(t), output)
            outputs, call = outputs_in(output), calls[-1]
            call.outputs = list(map(host_copy, outputs))
            for index, tensor in enumerate(outputs):
                tensor.register_hook(partial(_note_cotangent, call, index, room))
            if again:
                seed_streams(1, self._snapshot.device)
            return map_outputs(_cut, output) if detached else output if held else None

        with self._running(before, after) as (program, weights):
            for _ in range(1 + again):
                calls.clear()
                rewind()
                states[:] = [stream_states(self._snapshot.device)]
                loss = self.scale * program.loss(*program.predict(self._placed(batch)))
        gradient = [room * layer for layer in _gradient([loss / room], weights)]
        outline = Outline.of(loss, weights, list(self.weights.values()))
        return Trial(float(loss.detach()), gradient, calls, outline, states[0] != states[-1])

    def seeded_gradient(self, *batches: Any) -> Layers:
        """That of the last of these batches on one copy. All take the same noise."""
        with self._running() as (program, weights):
            for batch in batches:
                seed_streams(0, self._snapshot.device)
                loss = program.loss(*program.predict(self._placed(batch)))
        return _gradient([loss], weights)

    def may_train(self, call: Call) -> bool:
        """Not if it only probes the model, as an attack does, where the loop's first does not."""
        return not (call.carries and self.calls) or self.calls[0].carries

    def first_calls(self, batches: Sequence[Any]) -> list[Call]:
        """What the model would be given for each batch, at no cost of running it."""
        calls = []

        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            if self.may_train(call := Call.of(args, kwargs)):
                calls.append(call)
                raise _Reached

        with self._running(before) as (program, _):
            for batch in batches:
                with suppress(_Reached):
                    program.predict(self._placed(batch))
                if not calls:
                    break
        return calls

    def through_outputs(self, slack: float) -> Layers | None:
        """The part of the loop's gradient that passed the model's outputs, whatever its loss.

        It is None unless the copy gives the outputs that the loop got, to within `slack`.
        """
        roots = []
        with self._running() as (program, weights):
            for call in self.calls:
                call.rewind()
                args, kwargs = self._placed(call.inputs)
                outputs = outputs_in(program.model(*args, **kwargs))
                if output_distance(outputs, call.outputs) > max(SAME_OUTPUTS, slack):
                    return None
                for index, cotangent in call.cotangents.items():
                    # One output may feed another, and its cotangent includes that share already.
                    outputs[index].register_hook(lambda g, whole=cotangent: whole.to(g))
                    roots.append(outputs[index].sum())
        return _gradient(roots, weights)

    def is_repeatable(self) -> bool:
        """Whether the model's outputs follow from its inputs, weights and the global streams."""
        results = []
        with self._running() as (program, _):
            if any(isinstance(module, nn.SyncBatchNorm) for module in program.model.modules()):
                return False
            before = own_states()
            for call in [*self.calls[-1:]] * 2:  # The first of many is no longer kept.
                call.rewind()
                args, kwargs = self._placed(call.inputs)
                results.append(list(map(as_bytes, outputs_in(program.model(*args, **kwargs)))))
            return bool(results) and results[0] == results[1] and own_states() == before

    def _placed(self, tree: Any) -> Any:
        return self._snapshot.place(map_tensors(lambda tensor: tensor.detach().clone(), tree))

    @contextmanager
    def _running(
        self, before: Any = None, after: Any = None
    ) -> Iterator[tuple[Program, list[Tensor]]]:
        autocast = self.calls[0].autocast if self.calls else self.arithmetic.half
        # Kernels are chosen by the weights' layout and alignment, and each rounds in its own way.
        pairs = zip(
            self._snapshot.parameters.values(), self._snapshot.unflatten(self.theta), strict=True
        )
        weights = [torch.empty_like(p, dtype=w.dtype).copy_(w).requires_grad_() for p, w in pairs]
        with ExitStack() as stack:
            program, _ = stack.enter_context(self._snapshot.running(weights, _Unchanged))
            stack.enter_context(switched(self.arithmetic.shortcuts))
            if autocast:
                stack.enter_context(torch.autocast(self._snapshot.device.type, autocast))
            if before and not isinstance(program.model, torch.jit.ScriptModule):
                program.model.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                if after:
                    program.model.register_forward_hook(after)
            yield program, [w for w, chosen in zip(weights, self._chosen, strict=True) if chosen]


def as_layer(gradient: Tensor) -> Tensor:
    flat = gradient.detach().to_dense().cpu().reshape(-1)
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def same_outputs(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    return output_distance(ours, theirs) <= SAME_OUTPUTS


def output_distance(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The largest relative one. It is infinite if they cannot be compared."""
    if not ours or [t.shape for t in ours] != [t.shape for t in theirs]:
        return math.inf
    pairs = zip(map(as_layer, ours), map(as_layer, theirs), strict=True)
    distances = torch.stack([(a - b).norm() / b.norm().clamp_min(1e-30) for a, b in pairs])
    return float(distances.nan_to_num(math.inf, math.inf).max())


def _gradient(roots: list[Tensor], weights: list[Tensor]) -> Layers:
    return list(map(as_layer, torch.autograd.grad(roots, weights, materialize_grads=True)))


def _note_cotangent(call: Call, index: int, room: float, cotangent: Tensor | None) -> None:
    if cotangent is not None:
        call.cotangents[index] = room * host_copy(cotangent)


def _cut(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_().clone()

"""Takes down what a loop does before an optimizer step, through hooks that change nothing."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sgd_dynamics import torch_private
from sgd_dynamics.linalg.precision import shortcuts
from sgd_dynamics.objective import plain_module
from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.data.trees import map_tensors
from sgd_dynamics.objective.random_streams import saved_streams, stream_states
from sgd_dynamics.tracker.frames import running_loss, site, variables
from sgd_dynamics.tracker.loop_check.arithmetic import Arithmetic
from sgd_dynamics.tracker.loop_check.calls import Call, Portion, Told, host_copy
from sgd_dynamics.tracker.loop_check.outline import Outline
from sgd_dynamics.tracker.loop_check.outputs import outputs_in
from sgd_dynamics.tracker.loop_check.tap import Tap
from sgd_dynamics.tracker.sketches import sketch

# Only so many of the latest calls are kept whole, and on the host, so that memory stays small.
KEPT_CALLS, MOST_CALLS = 8, 1024


class Witness:
    """`portions` are the batches behind the gradient that the `trained` weights now hold.

    `left` has a `sketch` of each weight's gradient as backward left it. If `carried`, they also
    hold gradients from before the last step.
    `drew` says whether random numbers were drawn before the model was first seen to run.
    A compiled model is not seen into: its portions have no calls.
    """

    def __init__(self, model: nn.Module, trained: Sequence[Tensor]) -> None:
        self.trained = list(trained)
        self.portions: list[Portion] = []
        self.left: dict[Tensor, Tensor] = {}
        self.tap, self._thread = Tap(model), threading.get_ident()
        self._calls: deque[Call] = deque(maxlen=MOST_CALLS)
        self._derived: deque[Call] = deque(maxlen=KEPT_CALLS)
        self._ways: set[tuple[int, int | None]] = set()
        self._open: list[Call | None] = []
        self._detailed, self._called = True, False
        self._batch, self._digest = 0, 0
        self._told: Told | None = None
        self.drew: bool | None = None
        self._held: list[weakref.ref[Tensor]] = []
        self._loss: Any = lambda: None
        self._on_weights: list[RemovableHandle] = []
        self.watch(trained, detailed=True)
        self._first_step = True
        self.matched: Batch | None = None  # the latest batch that gave a step's gradient

    @property
    def passes(self) -> int:
        return sum(portion.passes for portion in self.portions)

    @property
    def probed(self) -> bool:
        """Whether the loop has asked for a gradient in inputs that it did not train on."""
        used = {call.digest for portion in self.portions for call in portion.calls}
        return any(call.probing and call.digest not in used for call in self._calls)

    @property
    def compared(self) -> list[Tensor]:
        """The trained weights, or those done so far if a hook steps during backward."""
        if running_loss(self._thread) is None or not self.portions:
            return self.trained
        return [p for p in self.trained if p in self.portions[-1].gradient and p.grad is not None]

    def dropped(self, reached: bool) -> int:
        """How many batches went the way of those that are trained on, and then were left out.

        Either those that backward has `reached` are counted, or the others.
        """
        used = [call for portion in self.portions for call in portion.calls]
        self._ways |= {(call.site, call.rows) for call in used}
        batches, digests = {call.batch for call in used}, {call.digest for call in used}
        others = (c for c in self._calls if c.batch not in batches and c.digest not in digests)
        alike = (c for c in others if (c.site, c.rows) in self._ways and c.reached == reached)
        return len({call.batch for call in alike})

    def take_gradients_as_they_are(self) -> None:
        """Make one portion of a step that had no backward pass."""
        calls = [call for call in self._calls if call.variables]
        if given := self._gradients():
            portion = Portion(self._batch, site(), variables(), None, math.nan, 1, calls, given)
            unseen = Arithmetic(shortcuts(self.trained[0].device))
            self.portions = [replace(portion, by_hand=True, arithmetic=unseen)]

    def join_pieces(self) -> None:
        """A gradient cache sends a batch's slopes back through the model piece by piece."""
        if len(self.portions) > 1 and all(math.isnan(one.loss) for one in self.portions):
            calls = [call for portion in self.portions for call in portion.calls]
            whole = {"passes": self.passes, "calls": calls, "gradient": self._gradients()}
            self.portions = [replace(self.portions[-1], by_hand=True, **whole)]  # type: ignore[arg-type]

    def _gradients(self) -> dict[Tensor, Tensor]:
        return {p: host_copy(p.grad.to_dense()) for p in self.trained if p.grad is not None}

    def watch(self, trained: Sequence[Tensor], detailed: bool) -> None:
        """Begin anew with the next step. Unless `detailed`, only its passes are counted."""
        self.rest()
        self.trained, self._detailed = list(trained), detailed
        self._on_weights = [p.register_hook(_WeightHook(self, p)) for p in self.trained]
        if detailed:
            self._called, self.drew = False, None
            self._streams = stream_states(self.trained[0].device)
            self.tap.open(self)

    def rest(self) -> None:
        """Let go of what was taken down, and see nothing more."""
        self._detailed, self.portions, self.left, self.carried = False, [], {}, False
        self._calls.clear()
        self._derived.clear()
        self._told, self._first_step = None, False
        self.tap.close()
        while self._on_weights:
            self._on_weights.pop().remove()

    def remove(self) -> None:
        self.rest()
        self.tap.close(for_good=True)

    def tell(self, batch: Any) -> None:
        if self._detailed:
            device = self.trained[0].device
            self._told = Told(map_tensors(host_copy, batch), saved_streams(device))

    def before_call(self, args: Any, kwargs: Any) -> None:
        self._open.append(None)
        # An evaluation has no gradient, and a call inside backward repeats one for checkpointing.
        if len(self._open) > 1 or not torch.is_grad_enabled():
            return
        self._thread = threading.get_ident()
        if running_loss(self._thread) is not None:
            return
        self._called, device = True, self.trained[0].device
        try:
            call = Call.of(args, kwargs)
        except (RuntimeError, TypeError):  # Such as the inputs of torch.func.
            return
        call.rewind, call.variables = saved_streams(device), variables()
        if self._first_step:
            call.buffers = {name: host_copy(b) for name, b in running_buffers(self.tap.model)}
        self._note_draws()
        call.site = hash((site(), self.tap.model.training))
        if torch.is_autocast_enabled(device.type):
            call.autocast = torch.get_autocast_dtype(device.type)
        if call.digest != self._digest or not self._calls:
            self._notice_batch(call.variables, call.rows)
        call.batch, self._digest, self._open[-1] = self._batch, call.digest, call
        call.number = self._calls[-1].number + 1 if self._calls else 0
        self._calls.append(call)
        if len(self._calls) > KEPT_CALLS:
            self._calls[-KEPT_CALLS - 1].forget()

    def after_call(self, output: Any) -> None:
        if not self._open or (call := self._open.pop()) is None:
            return
        outputs = outputs_in(output)
        call.outputs = [host_copy(tensor) for tensor in outputs]
        for index, tensor in enumerate(outputs):
            tensor.register_hook(partial(self._on_cotangent, call, index))

    def on_gradient(self, weight: Tensor, gradient: Tensor | None) -> None:
        portion = self._portion()
        if portion is None or gradient is None or not self._detailed:
            return
        portion.gradient[weight] = host_copy(gradient.to_dense()) + portion.gradient.get(weight, 0)
        torch_private.after_backward(partial(self._note_gradient, weight))

    def _note_gradient(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self.left[weight] = sketch({"": weight.grad})

    def _on_cotangent(self, call: Call, index: int, cotangent: Tensor | None) -> None:
        if cotangent is None or not self._detailed:
            return
        if (portion := self._portion()) is None:
            # A loss on the outputs' derivatives may never pass the outputs again.
            self._derived += [call] * torch.is_grad_enabled()
            return
        for one in {call, *self._derived}.difference(portion.calls):
            portion.calls = sorted([*portion.calls, one], key=lambda one: one.number)
            one.cotangents, one.reached = {}, True
        self._derived.clear()
        if call.outputs:
            call.cotangents[index] = host_copy(cotangent) + call.cotangents.get(index, 0)

    def _portion(self) -> Portion | None:
        """The portion of the running backward pass. `autograd.grad` has none."""
        loss = running_loss(self._thread)
        if loss is None:
            return None
        if loss is not self._loss() or not self.portions:
            self._loss = weakref.ref(loss)
            self._begin_pass(loss)
        return self.portions[-1]

    def _begin_pass(self, loss: Tensor) -> None:
        if all(p.grad is None or not p.grad.any() for p in self.trained):
            self.portions, self.carried = [], False  # Whatever came before was cleared.
        elif not self.portions:
            self.carried = True
        self._note_draws()
        held = variables(self._thread) if self._detailed and not self._called else []
        if not self._called:
            self._notice_batch(held, None)
        if not self.portions or self.portions[-1].batch != self._batch:
            told, self._told = self._told, None
            if told:
                told.after = stream_states(self.trained[0].device)
            self.portions.append(Portion(self._batch, site(self._thread), held, told))
            for earlier in self.portions[-2:-1]:
                earlier.gradient = {}
            for earlier in self.portions[-3:-2]:
                earlier.variables = []
        self.portions[-1].passes += 1
        if self._detailed:
            self.portions[-1].loss += float(loss.detach()) if loss.numel() == 1 else float("nan")
            self.portions[-1].arithmetic = Arithmetic.of(loss)
            self.portions[-1].outline = Outline.of(loss, self.trained, self.trained)

    def _note_draws(self) -> None:
        if self._detailed and self.drew is None:
            self.drew = stream_states(self.trained[0].device) != self._streams

    def _notice_batch(self, held: list[Any], rows: int | None) -> None:
        """A batch lasts while the loop holds on to all the tensors of its size that it held."""
        sized = [t for t in held if isinstance(t, Tensor) and t.dim() and rows in (None, len(t))]
        before = {id(reference()) for reference in self._held}
        if rows is None or not before or not before <= set(map(id, sized)):
            self._batch += 1
        self._held = list(map(weakref.ref, sized))


@dataclass
class _WeightHook:
    witness: Witness
    weight: Tensor
    __torch_unserializable__ = True  # Pickling a weight then drops the hook without a warning.

    def __call__(self, gradient: Tensor | None) -> None:
        self.witness.on_gradient(self.weight, gradient)


def running_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that a forward pass may both change and read, as a running normalizer does."""
    for path, module in plain_module(model).named_modules():
        if not hasattr(module, "track_running_stats"):
            named = module.named_buffers(path, recurse=False)
            yield from (
                (name, b) for name, b in named if not (nn.parameter.is_lazy(b) or b.is_meta)
            )

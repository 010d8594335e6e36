"""Lends the global random streams of Python, NumPy and PyTorch to a measurement.

While no other thread can draw from them, they are saved, used and put back. That would rewind
another thread's draws, so beside one this thread is given streams of its own instead.
"""

import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from sgd_dynamics import torch_private
from sgd_dynamics.objective.own_streams import Stream, position, reseed
from sgd_dynamics.seeds import derive_seed

CPU = torch.device("cpu")
# Packages whose background threads draw nothing that training could depend on.
_QUIET = sys.stdlib_module_names | {
    "IPython", "comm", "debugpy", "execnet", "filelock", "ipykernel", "ipykernel_launcher",
    "jupyter_client", "pydevd", "rich", "tensorboard", "torch", "tornado", "tqdm", "traitlets",
    "zmq",
}  # fmt: skip
# Users seed their data with small numbers, and noise from the same seed would equal that data.
_NOISE = 0x5EED_D1CE
_TORCH_FUNCTIONS = ["manual_seed", "get_rng_state", "set_rng_state"]
_REMINDERS = "sgd_dynamics.progress"


class _Global:
    python: Any = random
    numpy: Any = np.random

    def torch_state(self, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":
            return torch.default_generator.get_state()
        return torch.get_device_module(device).get_rng_state(device)

    def set_torch_state(self, device: torch.device, state: torch.Tensor) -> None:
        if device.type == "cpu":
            torch.default_generator.set_state(state)
        elif device.type == "cuda":
            _cuda_generator(device).graphsafe_set_state(torch.Generator(device).set_state(state))
        else:
            torch.get_device_module(device).set_rng_state(state, device)

    @contextmanager
    def put_back(self, device: torch.device) -> Iterator[None]:
        """Afterwards PyTorch's stream on `device` is as it was."""
        state = self.torch_state(device)
        with ExitStack() as stack:
            if device.type == "cuda" and self is _GLOBAL:  # CUDA graphs hold on to this object.
                generator = _cuda_generator(device)
                stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
                self.set_torch_state(device, state)
            else:
                stack.callback(self.set_torch_state, device, state)
            yield


def _cuda_generator(device: torch.device) -> torch.Generator:
    """Its state is swapped and never set, which would restart the dropout of cuDNN's RNNs."""
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


class _Own(_Global):
    """Streams for one thread, which begin where the global ones stand."""

    def __init__(self) -> None:
        self.python, self.numpy = random.Random(), np.random.RandomState()
        self.python.setstate(random.getstate())
        self.numpy.set_state(np.random.get_state())
        self._generators: dict[str, torch.Generator] = {}

    def generator(self, device: torch.device) -> torch.Generator:
        if device.type not in self._generators:
            state = _GLOBAL.torch_state(device)
            self._generators[device.type] = torch.Generator(device).set_state(state)
        return self._generators[device.type]

    @property
    def pytorch(self) -> Any:
        """In place of the functions of `torch` that seed, save and restore its stream."""
        return SimpleNamespace(
            manual_seed=self._manual_seed,
            get_rng_state=partial(self.torch_state, CPU),
            set_rng_state=partial(self.set_torch_state, CPU),
        )

    def _manual_seed(self, seed: int) -> torch.Generator:
        for generator in self._generators.values():
            generator.manual_seed(int(seed))
        return self.generator(CPU).manual_seed(int(seed))

    def torch_state(self, device: torch.device) -> torch.Tensor:
        return self.generator(device).get_state()

    def set_torch_state(self, device: torch.device, state: torch.Tensor) -> None:
        self.generator(device).set_state(state)


_GLOBAL = _Global()


class _Thread(threading.local):
    streams: _Global | None = None  # None outside of `borrowed_streams`
    own: Sequence[Stream] = ()  # the generators of the program that is running
    own_seed: int | None = None  # for those of the next one


_thread = _Thread()


@contextmanager
def borrowed_streams(device: torch.device) -> Iterator[None]:
    """Whatever is drawn or seeded inside leaves no trace on what is drawn elsewhere."""
    with ExitStack() as stack:
        if _thread.streams is None:
            stack.callback(setattr, _thread, "streams", None)
            _thread.streams = _GLOBAL
            if _others_may_draw() and torch_private.has_dispatch_mode():
                _thread.streams = own = _Own()
                stack.enter_context(_ROUTING.active())
                stack.enter_context(_WithGenerator(own))
        streams = _thread.streams
        stack.callback(setattr, _thread, "own_seed", _thread.own_seed)
        stack.callback(streams.python.setstate, streams.python.getstate())
        stack.callback(streams.numpy.set_state, streams.numpy.get_state())
        for each in {CPU, device}:
            stack.enter_context(streams.put_back(each))
        yield


@contextmanager
def with_own_streams(streams: Sequence[Stream], reused: bool = False) -> Iterator[None]:
    """Inside, a copied program's generators are seeded and watched like the global streams.

    If the copy is `reused`, earlier passes have moved them, so draw 0 seeds them too.
    """
    outer, _thread.own = _thread.own, streams
    try:
        if reused or _thread.own_seed is not None:
            _seed_own(_thread.own_seed or _NOISE)
        yield
    finally:
        _thread.own = outer


def _seed_own(seed: int) -> None:
    for index, stream in enumerate(_thread.own):
        reseed(stream, derive_seed(seed, index))


def seed_noise(draw: int, device: torch.device) -> None:
    """Make the next pass take this draw of the model's noise.

    Draw 0 leaves the model's own generators as they are, since code may read one without moving it.
    """
    seed_streams(seed := derive_seed(_NOISE, draw), device)
    _thread.own_seed = seed if draw else None


def seed_streams(seed: int, device: torch.device | None = None) -> None:
    """Seed the streams that `untouched(device)` lends, and no others."""
    streams = _thread.streams or _GLOBAL
    _seed_own(seed)
    streams.python.seed(seed)
    streams.numpy.seed(seed % 2**32)
    for each in {CPU, device or CPU}:
        streams.set_torch_state(each, torch.Generator(each).manual_seed(seed).get_state())


def seed_training(seed: int, device: torch.device) -> None:
    """Also the dropout of cuDNN's recurrent layers, which no measurement draws from."""
    seed_streams(seed, device)
    if device.type == "cuda":
        _cuda_generator(device).manual_seed(seed)


def saved_streams(device: torch.device) -> Callable[[], None]:
    """A function that makes the streams that `untouched` lends draw again what follows now."""
    now = _thread.streams or _GLOBAL
    python, numpy = now.python.getstate(), now.numpy.get_state()
    states = {each: now.torch_state(each) for each in {CPU, device}}

    def rewind() -> None:
        streams = _thread.streams or _GLOBAL
        streams.python.setstate(python)
        streams.numpy.set_state(numpy)
        for each, state in states.items():
            streams.set_torch_state(each, state)

    return rewind


def own_states() -> tuple[Any, ...]:
    """Where the generators of the running program stand."""
    return tuple(map(position, _thread.own))


def stream_states(device: torch.device) -> tuple[Any, ...]:
    """Two results are equal only if nothing was drawn between them."""
    streams = _thread.streams or _GLOBAL
    _, key, *place = streams.numpy.get_state()
    states = (streams.torch_state(each).numpy().tobytes() for each in (CPU, device))
    return *own_states(), streams.python.getstate(), key.tobytes(), *place, *states


def _others_may_draw() -> bool:
    if threading.active_count() == 1:
        return False
    frames = sys._current_frames()
    others = (t.ident for t in threading.enumerate() if t is not threading.current_thread())
    return any(_may_draw(frames[ident]) for ident in others if ident in frames)


def _may_draw(top: FrameType) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top))
    return any(name.partition(".")[0] not in _QUIET and name != _REMINDERS for name in modules)


class _Routing:
    """Replaces the functions on the global streams by ones that ask which thread calls."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._route(random, dir(random.Random), "python")
                self._route(np.random, dir(np.random.RandomState), "numpy")
                for module in (torch, torch.random):
                    self._route(module, _TORCH_FUNCTIONS, "pytorch")
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _route(self, module: ModuleType, names: list[str], stream: str) -> None:
        for name in set(module.__all__) & set(names):
            self._undo.callback(setattr, module, name, original := getattr(module, name))
            setattr(module, name, _routed(original, stream, name))


def _routed(original: MethodType, stream: str, name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        own = isinstance(_thread.streams, _Own)
        function = getattr(getattr(_thread.streams, stream), name) if own else original
        return function(*args, **kwargs)

    return call


_ROUTING = _Routing()


class _WithGenerator(torch_private.DispatchMode):
    """Hands this thread's generator to each operation that would take the global one."""

    def __init__(self, streams: _Own) -> None:
        super().__init__()
        self.streams = streams

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values()))
        if given or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        devices = (item.device for item in args if isinstance(item, torch.Tensor))
        device = kwargs.get("device") or next(devices, CPU)
        if device.type == "meta":
            return func(*args, **kwargs)
        generator = self.streams.generator(device)
        with suppress(RuntimeError):
            return func.overloadpacket(*args, **{**kwargs, "generator": generator})
        with _GLOBAL.put_back(device):  # A fused kernel takes none, so it gets the global one.
            _GLOBAL.set_torch_state(device, generator.get_state())
            result = func(*args, **kwargs)
            generator.set_state(_GLOBAL.torch_state(device))
            return result

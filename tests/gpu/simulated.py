"""A device for machines without a GPU, as a pytest plugin: `-p tests.gpu.simulated`.

It computes on the host, but is as strict as CUDA. Its tensors do not mix with the host's, it has a
random stream of its own, and after one index out of range it never works again.
"""

import re
from contextlib import nullcontext
from functools import partial
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
aten, HostGenerator = torch.ops.aten, torch.Generator
ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only describe memory, so the host's kernels serve as they are.
VIEWS = (
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "set_.source_Storage_storage_offset", "set_.source_Tensor", "set_.source_Storage",
)  # fmt: skip
CONVOLUTIONS = ("convolution", "convolution_backward")
MAY_MIX = {"_copy_from", "copy_", "index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}
ASSERTED = ("out of bounds", "out of range", "between 0 and 1", "probability tensor")
# It has no autocast, compiler, graphs, fused cells, pinned memory or collectives.
BEYOND_IT = re.compile(
    r"test_replay|test_loops.*(float16|attention|compiled|graphs|LSTM|pinned|ddp|fsdp)"
)


class Backend:
    """What PyTorch asks of a device's module."""

    generator, broken = HostGenerator(), False
    _initialized, device = True, nullcontext  # Else checkpointing draws other noise.
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    manual_seed_all = staticmethod(generator.manual_seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)


class _AnyGenerator(type(HostGenerator)):
    def __instancecheck__(cls, item):
        return isinstance(item, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):
    on_device: ClassVar = {}  # by address, since a kernel gets another Python object

    def __new__(cls, device="cpu"):
        on_device = torch.device(device).type == NAME
        made = super().__new__(cls) if on_device else HostGenerator(device)
        cls.on_device[made._cdata] = on_device
        return made

    device = property(lambda self: DEVICE)


class Event:
    """All work is done at once."""

    __init__ = record = synchronize = lambda *args, **options: None
    query = staticmethod(lambda: True)


def _same_memory(tensor, device):
    owner = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    memory.owner = owner
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride()


def _to_host(item):
    if isinstance(item, Tensor) and item.device.type == NAME:
        host = torch.empty(0, dtype=item.dtype, device="cpu")
        if not item.numel():  # An empty result may have to grow.
            return host.resize_(item.shape)
        return host.set_(*_same_memory(item, host.device))
    return torch.device("cpu") if isinstance(item, torch.device) else item


def _to_device(host, into=None):
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    setter = aten.set_.source_Storage_storage_offset
    return setter.redispatch(ON_HOST, tensor, *_same_memory(host, DEVICE))


def _require_one_device(name, args, items):
    strays = [t for t in items if isinstance(t, Tensor) and t.is_cpu and (t.dim() or name == "cat")]
    generators = (item for item in items if isinstance(item, Generator))
    strays += [one for one in generators if not Generator.on_device.get(one._cdata)]
    if (strays and name not in MAY_MIX) or (name == "index" and args[0].is_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}")


def _run(op, args, kwargs):
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    if seeded:
        before = torch.default_generator.get_state()
        torch.default_generator.set_state(Backend.generator.get_state())
    try:
        return op(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        Backend.broken = "Dimension" not in str(error) and any(w in str(error) for w in ASSERTED)
        raise
    finally:
        if seeded:
            Backend.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(before)


def _kernel(op, *args, **kwargs):
    if Backend.broken:
        raise RuntimeError("device-side assert triggered")
    name, items = op.overloadpacket.__name__, tree_leaves((args, kwargs))
    _require_one_device(name, args, items)
    if name == "_copy_from":
        _to_host(args[1]).copy_(_to_host(args[0]))
        return args[1]
    hosts = {id(item): _to_host(item) for item in items}
    owners = {id(hosts[id(item)]): item for item in items if isinstance(item, Tensor)}
    args, kwargs = tree_map(lambda item: hosts[id(item)], (list(args), kwargs))
    for place, (item, formal) in enumerate(zip(args, op._schema.arguments, strict=False)):
        if isinstance(item, int | float) and str(formal.type) == "Tensor":  # It was unwrapped.
            args[place] = torch.as_tensor(np.array(item), device="cpu")

    def returned(host):
        own = owners.get(id(host))
        return own if own is not None and own.shape == host.shape else _to_device(host, own)

    return tree_map_only(Tensor, returned, _run(op, args, kwargs))


def _resize(tensor, size, **options):
    return _to_device(_to_host(tensor).clone().resize_(size, **options), tensor)


def _to_copy(tensor, non_blocking=False, **options):
    return aten._to_copy.default.redispatch(ON_HOST, tensor, **options)  # Nothing is pinned.


def _clone_storage(storage, on_host=torch.UntypedStorage.clone):
    """`deepcopy` calls it, and the device has no allocator of its own."""
    if storage.device.type != NAME:
        return on_host(storage)
    contents = torch._C._acc.create_empty_tensor((0,), torch.uint8).set_(storage)
    return contents.clone().untyped_storage()


def _operation(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


_setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE, torch.Generator, torch.Event = torch.device(NAME, 0), Generator, Event
torch.UntypedStorage.clone = _clone_storage
KERNELS = {
    **{name: partial(_operation(name).redispatch, ON_HOST) for name in VIEWS},
    **{name: partial(_kernel, _operation(name)) for name in CONVOLUTIONS},
    "resize_": _resize,
    "_to_copy": _to_copy,
}
_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_kernel, "PrivateUse1")
for name, kernel in KERNELS.items():
    _aten.impl(name, kernel, "PrivateUse1")


def pytest_runtest_setup(item):
    if BEYOND_IT.search(item.nodeid):
        pytest.skip("needs a real GPU")
    Backend.broken = False

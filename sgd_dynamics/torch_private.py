"""Every private name of PyTorch that the package uses, and what happens once it is gone.

Names are looked up when they are used. Without one, the result comes by a plain path.
"""

import gc
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor


def _find(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _operator(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name, None)


def _attribute(owner: object, name: str) -> Any:
    return getattr(owner, name, None)


# Without it, a GPU replays no products and checks no indices, and streams are borrowed whole.
_Mode: Any = _find("torch.utils._python_dispatch", "TorchDispatchMode") or object


class DispatchMode(_Mode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else PyTorch imports its compiler, and slows down every operation


def has_dispatch_mode() -> bool:
    return _find("torch.utils._python_dispatch", "TorchDispatchMode") is not None


def unrecorded() -> AbstractContextManager[Any]:
    """Hides operations from the dispatch modes. If they see them, a product is not replayed."""
    hide = _find("torch.utils._python_dispatch", "_disable_current_modes")
    return hide() if hide else nullcontext()


@cache
def argument_names(operation: Any) -> list[str]:
    return [
        argument.name for argument in getattr(_attribute(operation, "_schema"), "arguments", ())
    ]


def fused_weight_norm() -> Callable[..., Tensor] | None:
    """The function behind `weight_norm`, whose second derivative we replace."""
    return _find("torch", "_weight_norm")


def onednn_linear(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a bᵀ + bias."""
    if kernel := _operator("mkldnn", "_linear_pointwise"):
        return kernel(a, b, bias, "none", [], "")
    return torch.nn.functional.linear(a, b, bias)


def will_run(node: Any) -> bool:
    """Whether the present backward pass may reach this node of the graph."""
    test = _find("torch._C", "_will_engine_execute_node")
    return test(node) if test else True


def add_each(targets: list[Tensor], terms: list[Tensor], alpha: float) -> None:
    """target += alpha·term, for every pair."""
    if together := _find("torch", "_foreach_add_"):
        together(targets, terms, alpha=alpha)
        return
    for target, term in zip(targets, terms, strict=True):
        target.add_(term, alpha=alpha)


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The norm of all their entries, in at least single precision. FSDP's ranks all ask."""
    if placements := getattr(first := tensors[0], "placements", None):
        square = total_norm([t.detach().to_local() for t in tensors]).square()  # type: ignore[attr-defined]
        torch.distributed.all_reduce(square, group=first.device_mesh.get_group(len(placements) - 1))  # type: ignore[attr-defined]
        return square.sqrt()
    plain = [t.detach() if t.requires_grad else t for t in tensors]
    plain = [t.coalesce().values() if t.is_sparse else t for t in plain]
    dtype = torch.float32 if plain[0].itemsize < 4 else None
    if len(plain) == 1:
        return torch.linalg.vector_norm(plain[0], dtype=dtype)
    if together := _find("torch", "_foreach_norm"):
        norms = together(plain, 2, dtype)
    else:
        norms = [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in plain]
    return torch.linalg.vector_norm(torch.stack(norms))


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call back when this backward pass and DDP's reduction have ended, or never."""
    engine = _attribute(torch.autograd.Variable, "_execution_engine")
    if queue := _attribute(engine, "queue_callback"):
        queue(lambda: queue(callback))  # DDP's own callback is queued by then.


def operations_recorded() -> int:
    """How many operations autograd has recorded in this thread, or always 0."""
    count = _find("torch.autograd", "_get_sequence_nr")
    return count() if count else 0


@contextmanager
def _with_global(module: str, name: str, value: Any) -> Iterator[None]:
    scope = vars(sys.modules[module]) if module in sys.modules else {}
    scope = scope if name in scope else {name: None}
    before, scope[name] = scope[name], value
    try:
        yield
    finally:
        scope[name] = before


def in_worker(info: Any) -> AbstractContextManager[None]:
    """`get_worker_info()` gives `info` meanwhile, or goes on giving None."""
    return _with_global("torch.utils.data._utils.worker", "_worker_info", info)


def uncached_parametrizations() -> AbstractContextManager[None]:
    """Under `parametrize.cached()`, a pass would else get the weights of an earlier one."""
    if not _find("torch.nn.utils.parametrize", "_cache_enabled"):
        return nullcontext()
    return _with_global("torch.nn.utils.parametrize", "_cache_enabled", 0)


def live_epochs() -> list[Any]:
    """The iterators of `DataLoader`s that batch examples. It searches all of memory, so is slow."""
    base = _find("torch.utils.data.dataloader", "_BaseDataLoaderIter")
    kinds = base.__subclasses__() if base else []
    live = (item for item in gc.get_referrers(*kinds[:2]) if type(item) in kinds) if kinds else ()
    return [epoch for epoch in live if _attribute(epoch, "_auto_collation")]


def progress_of(epoch: Any) -> tuple[int, Any, Any]:
    """Such an iterator's count of batches so far, its data set and its batch sampler."""
    count = _attribute(epoch, "_num_yielded") or 0
    return count, _attribute(epoch, "_dataset"), _attribute(epoch, "_index_sampler")


def _fsdp_groups(modules: Iterable[Any]) -> list[Any]:
    getters = (_attribute(module, "_get_fsdp_state") for module in modules)
    groups: list[Any] = []
    for state in (get() for get in getters if get):
        several, one = _attribute(state, "_fsdp_param_groups"), "_fsdp_param_group"
        groups += filter(None, [_attribute(state, one)]) if several is None else several
    return groups


def shards_behind(modules: Iterable[Any]) -> dict[Tensor, Tensor]:
    """FSDP's shards by the gathered weights that stand in for them. Unknown ones are refused."""
    found = {}
    for group in _fsdp_groups(modules):
        for weight in group.fsdp_params:
            if info := _attribute(weight, "_module_info"):
                found[getattr(info.module, info.param_name)] = weight.sharded_param
    return found


def gradient_divisor(model: torch.nn.Module) -> float | None:
    """What FSDP divides the ranks' summed gradients by, if it was told a number."""
    groups = _fsdp_groups(model.modules())
    return _attribute(groups[0], "gradient_divide_factor") if groups else None


def forget_sharding(module: torch.nn.Module) -> list[str]:
    """Undo `fully_shard` on a copied module, and name the methods that were registered with it.

    Were anything left, sharding the copy anew would raise.
    """

    def is_fsdps(item: Any) -> bool:
        scope = getattr(item, "__globals__", {}).get("__name__", "")
        names = (scope, getattr(item, "__module__", None) or "")
        return any(name.startswith("torch.distributed.fsdp") for name in names)

    module.__class__, state = type(module).__bases__[-1], vars(module)
    for name, table in state.items():
        if name.startswith(("__composable_api", "_forward")) and isinstance(table, dict):
            for key in [k for k, item in table.items() if k == "fully_shard" or is_fsdps(item)]:
                del table[key]
    methods = [name for name, item in state.items() if callable(item) and is_fsdps(item)]
    for name in methods:
        del state[name]
    return methods


def hook_tables(state: Mapping[Any, Any]) -> list[Any]:
    """Among a module's attributes, those that hold hooks by their ids."""
    hooks = (name for name in state if str(name).startswith(("_forward", "_backward")))
    return [state[name] for name in hooks if type(state[name]) is OrderedDict]


def hook_count(tensor: Tensor) -> int:
    """How many hooks may change the tensor's gradient, as far as that is known."""
    return len(_attribute(tensor, "_backward_hooks") or ())


def not_a_view(tensor: Tensor) -> Tensor:
    """The same values in a tensor that autograd lets others change in place."""
    relabel = _operator("aten", "_unsafe_view")
    return relabel(tensor, tensor.shape) if relabel else tensor.clone()


def version(tensor: Tensor) -> int:
    """How often the tensor was changed in place. On the error, the plain layers take over."""
    count = _attribute(tensor, "_version")
    if count is None:
        raise RuntimeError("This release of PyTorch does not count a tensor's changes.")
    return count


def output_shape(node: Any, number: int) -> tuple[int, ...] | None:
    """The shape of one of the tensors that a node of the graph stands for, if that is known."""
    outputs = _attribute(node, "_input_metadata")
    return None if outputs is None else tuple(outputs[number].shape)


def output_dtype(node: Any) -> torch.dtype | None:
    """The precision of the first tensor that a node stands for, if that is known."""
    outputs = _attribute(node, "_input_metadata")
    return outputs[0].dtype if outputs else None


def outside_transforms() -> AbstractContextManager[Any]:
    """Suspend torch.func's transforms. Without this, mapping fails and its callers loop."""
    suspend = _find("torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack")
    return suspend() if suspend else nullcontext()


def node_name(node: Any) -> str:
    return node.name()


@cache
def node_names_hold() -> bool:
    """Whether the graph's nodes still have the names that we recognize them by."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.full((2, 2), 0.5, dtype=torch.float32, device="cpu", requires_grad=True)
        index = torch.zeros(2, 2, dtype=torch.int64, device="cpu")
        results = {
            "BinaryCrossEntropyBackward": torch.nn.functional.binary_cross_entropy(x, x.detach()),
            "CatBackward": torch.cat([x, x]),
            "Gather": x.gather(0, index),
            "Index": x[index],
            "Log10": x.log10(),
            "Log1P": x.log1p(),
            "Log2": x.log2(),
            "LogBackward": x.log(),
            "LogSigmoid": torch.nn.functional.logsigmoid(x),
            "LogSoftmax": x.log_softmax(1),
            "Masked": x.masked_select(index == 0),
            "Scatter": x.scatter(0, index, x),
            "Sigmoid": x.sigmoid(),
            "Softmax": x.softmax(1),
            "Sort": x.sort().values,
            "StackBackward": torch.stack([x, x]),
            "Take": x.take(index),
            "Xlogy": x.xlogy(x),
        }
    return all(node_name(tensor.grad_fn).startswith(name) for name, tensor in results.items())

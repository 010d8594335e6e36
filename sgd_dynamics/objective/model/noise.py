"""Finds the modules that are a kind of dropout, such as stochastic depth."""

from typing import Any

import torch
from torch import Tensor, nn

from sgd_dynamics.objective.data.batch import Batch
from sgd_dynamics.objective.model.snapshot import Snapshot
from sgd_dynamics.objective.random_streams import stream_states


def modes_without_dropout(snapshot: Snapshot, batch: Batch) -> tuple[bool, ...]:
    """Evaluation mode for each module that draws noise, and there returns its input unchanged.

    Any other module keeps its mode, since its evaluation branch may be another function.
    """
    quiet: set[nn.Module] = set()
    entered: dict[nn.Module, tuple[Any, Tensor]] = {}

    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            entered[module] = stream_states(snapshot.device), args[0].clone()

    def leave(module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        states, x = entered.pop(module, (None, None))
        if x is not None and states != stream_states(snapshot.device):
            module.training = False
            output = module.forward(x.clone(), *args[1:], **kwargs)
            module.training = True
            if isinstance(output, Tensor) and output.equal(x):
                quiet.add(module)

    with snapshot.running(snapshot.weights()) as (program, _):
        modules = list(program.model.modules())
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # it calls no hooks
                quiet.update([module] if "Dropout" in module.original_name else [])
            elif module.training and next(module.parameters(), None) is None:
                module.register_forward_pre_hook(enter)
                module.register_forward_hook(leave, with_kwargs=True)
        program.predict(snapshot.place(batch.copy().data))
    return tuple(module.training and module not in quiet for module in modules)

"""Apple's MPS has no float64, so a default run must make none on the model's device."""

import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.weak import WeakIdKeyDictionary

import sgd_dynamics as sgd
from sgd_dynamics.objective.model.snapshot import Snapshot
from tests.tracker.training import dataset, network, train


class Device(TorchFunctionMode):
    """Holds the given tensors and all that is computed from them, until it is moved to "cpu"."""

    def __init__(self, tensors):
        super().__init__()
        self.held, self.doubles = WeakIdKeyDictionary(dict.fromkeys(tensors)), set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = tree_leaves((args, kwargs))
        if func is Tensor.cpu or any(isinstance(item, str) and item == "cpu" for item in given):
            return result.clone() if isinstance(result, Tensor) else result
        if any(isinstance(item, Tensor) and item in self.held for item in given):
            for tensor in (item for item in tree_leaves(result) if isinstance(item, Tensor)):
                self.held[tensor] = None
                if tensor.dtype == torch.float64:
                    frames = traceback.extract_stack()
                    self.doubles.add(str([f for f in frames if "sgd_dynamics" in f.filename][-1:]))
        return result


def test_the_stand_in_for_a_device_sees_float64():
    weight = torch.ones(2)
    with Device([weight]) as device:
        (2 * weight).cpu().double()
        assert not device.doubles
        (2 * weight).double()
    assert device.doubles


@pytest.mark.parametrize(
    ("n", "middle", "optimizer"),
    [
        (48, [], torch.optim.SGD),
        (2304, [], torch.optim.SGD),
        (2304, [nn.BatchNorm1d(5), nn.Dropout(0.1)], torch.optim.Adam),
    ],
    ids=["whole", "drawn", "batch norm and Adam"],
)
def test_a_default_run_makes_no_float64_on_the_device(n, middle, optimizer, tmp_path, monkeypatch):
    def refuse(snapshot):
        raise TypeError("This device has no float64.")

    # The check of a model's derivatives prefers float64, and must do without.
    monkeypatch.setattr(Snapshot, "double", refuse)
    model, data = network(*middle), dataset(n)
    loader, optimizer = DataLoader(data, 32, shuffle=True), optimizer(model.parameters(), 0.1)
    some = DataLoader(TensorDataset(*data[:64]), 32)
    with (
        Device([*model.parameters(), *model.buffers()]) as device,
        sgd.track(model, optimizer, F.cross_entropy, loader, log_dir=tmp_path) as tracker,
    ):
        train(model, optimizer, some)
    assert not device.doubles
    assert "stability/ratio" in tracker.records[-1]
    assert not any(key.startswith("error/") for record in tracker.records for key in record)

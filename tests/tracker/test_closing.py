"""The closing record is of what the last step descended, whatever an evaluation has set since."""

import contextvars
import os
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from tests.tracker.dense import EIGENVALUE, top_eigenvalue
from tests.tracker.training import dataset, network

X, Y = dataset(64).tensors
GAIN = 1.0
LOCAL, SCALE = threading.local(), contextvars.ContextVar("scale", default=1)


@dataclass(slots=True)
class Options:
    gain: float = 1.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.config = network(), nn.Softsign(), SimpleNamespace(flip=False)
        self.offset, self.merged = nn.Parameter(torch.ones(100), False), False
        self.signs, self.gains, self.array, self.options = [1, -1], [1.0], np.ones(2), Options()
        self.register_buffer("temperature", torch.ones(()))

    def train(self, mode=True):
        """As an adapter that merges for evaluation."""
        if mode != self.training:
            self.merged = not mode
            self.offset.data += -1 if mode else 1
        return super().train(mode)

    def forward(self, x):
        shift = self.signs[-1] * self.offset[:3] * torch.arange(3)
        gain = GAIN * self.gains[0] * self.array[0] * self.options.gain * SCALE.get()
        gain *= getattr(LOCAL, "gain", 1) * float(os.environ.get("TEST_GAIN", 1))
        return gain * self.head(self.body(-x if self.config.flip else x) + shift) / self.temperature


def closed_after(change):
    model, criterion, data = Model(), nn.CrossEntropyLoss(), TensorDataset(X, Y)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 32)
    with sgd.track(model, optimizer, criterion, batches, callbacks=EIGENVALUE, every=[]) as tracker:
        for x, y in batches:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        expected = top_eigenvalue(model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), [(X, Y)])
        change(model, criterion, data)
        after = model(X), criterion.reduction, data.tensors
    assert model(X).equal(after[0]) and (criterion.reduction, data.tensors) == after[1:]
    return tracker.records[-1], expected


@pytest.mark.parametrize(
    "change",
    [
        lambda model, criterion, data: setattr(criterion, "reduction", "sum"),
        lambda model, criterion, data: setattr(data, "tensors", (3 * X, Y)),
        lambda model, criterion, data: setattr(model, "head", nn.Identity()),
        lambda model, criterion, data: setattr(model.config, "flip", True),
        lambda model, criterion, data: model.temperature.fill_(0.5),
        lambda model, criterion, data: model.body[0].requires_grad_(False),
        lambda model, criterion, data: model.eval(),
        lambda model, criterion, data: model.body.register_forward_hook(lambda *args: 3 * args[2]),
        lambda model, criterion, data: model.signs.pop(),
        lambda model, criterion, data: globals().update(GAIN=2 * GAIN),
        lambda model, criterion, data: model.gains.__setitem__(0, 2.0),
        lambda model, criterion, data: model.array.fill(2),
        lambda model, criterion, data: setattr(model.options, "gain", 2),
        lambda model, criterion, data: setattr(LOCAL, "gain", 0.5),
        lambda model, criterion, data: SCALE.set(2),
        lambda model, criterion, data: os.environ.update(TEST_GAIN="0.5"),
    ],
)
def test_what_is_set_after_the_last_step_does_not_count_and_stays_set(change):
    record, expected = closed_after(change)
    assert record["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)
    assert "loop/differs" not in record


def merge(model, *_):
    model.merged = True
    model.offset.data += 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model, *_: prune.l1_unstructured(model.body[0], "weight", 5),
        lambda model, *_: model.body[-1].reset_parameters(),
        merge,
    ],
)
def test_a_model_that_is_rebuilt_after_the_last_step_is_marked(change):
    with pytest.warns(RuntimeWarning, match="after the last step"):
        assert closed_after(change)[0]["loop/differs"]


@pytest.mark.parametrize(("use", "every", "marked"), [(1, 4, True), (1, 1, False), (0, 4, False)])
def test_a_target_network_that_is_renewed_after_the_last_step_is_marked(use, every, marked):
    model, target = network(), network().requires_grad_(False)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), DataLoader(dataset(64), 16)

    def forward(model, batch):
        return model(batch[0]) + use * target(batch[0]), batch[1]

    options = {"forward": forward, "callbacks": [], "every": []}
    with (
        pytest.warns(RuntimeWarning, match="target network") if marked else nullcontext(),
        sgd.track(model, optimizer, F.cross_entropy, batches, **options) as tracker,
    ):
        for step, batch in enumerate([*batches] * 2, 1):
            optimizer.zero_grad()
            F.cross_entropy(*forward(model, batch)).backward()
            optimizer.step()
            if step % every == 0:
                target.load_state_dict(model.state_dict())
    assert [bool(record.get("loop/differs")) for record in tracker.records] == [False, marked]
    assert all(map(torch.equal, model.parameters(), target.parameters()))


def renew(array):
    array[:] = array * (1 + (array > 1))


def relabel(array):
    array[:] = array // 2


def shuffle(array):
    array[:] = array[np.random.default_rng(0).permutation(len(array))]


@pytest.mark.parametrize("make", [torch.tensor, np.array])
@pytest.mark.parametrize(
    ("name", "change", "marked"),
    [
        ("weights", renew, True),
        ("labels", relabel, True),
        ("order", shuffle, False),
        ("log", renew, False),
        ("scores", renew, False),
    ],
)
def test_a_long_array_that_is_renewed_after_the_last_step_is_marked(make, name, change, marked):
    x, y = dataset(96).tensors
    ramp = np.linspace(0.5, 1.5, len(x), dtype=np.float32)
    weights, log = make(ramp), make(ramp)

    class Data(torch.utils.data.Dataset):
        def __init__(self):
            self.labels, self.order, self.scores = make(y.tolist()), make(range(96)), make(ramp)

        def __len__(self):
            return len(x)

        def __getitem__(self, place):
            row = int(self.order[place])
            return x[row], (int(self.labels[row]), row)

    def loss_fn(output, target):
        losses = F.cross_entropy(output, target[0], reduction="none")
        return (torch.as_tensor(weights)[target[1]] * losses).sum() * 6 / len(log)

    model, data = network(), Data()
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 16)
    array = {"weights": weights, "log": log, **vars(data)}[name]
    with (
        pytest.warns(RuntimeWarning, match="after the last step") if marked else nullcontext(),
        sgd.track(model, optimizer, loss_fn, batches, callbacks=[], every=[]) as tracker,
    ):
        for inputs, target in batches:
            optimizer.zero_grad()
            loss_fn(model(inputs), target).backward()
            optimizer.step()
        change(array)
        left = array.tolist()
    assert [bool(record.get("loop/differs")) for record in tracker.records] == [False, marked]
    assert array.tolist() == left

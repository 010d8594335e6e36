"""A loop whose step each test writes for itself."""

import random

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from tests.curvature.models import Net
from tests.tracker.training import dataset, network

X, Y = dataset(256).tensors
OTHER_X, OTHER_Y = 2 * X.flip(1) + 1, Y.roll(1)
FEW = {"examples": 32}  # A batch of 16 then holds two of the measured examples.


def plain(model, x, y):
    return F.cross_entropy(model(x), y)


def run(body, steps=24, model=None, data=None, split=False, loss_fn=F.cross_entropy, **options):
    """`body(model, x, y, index)` makes the gradients, or returns "skip", or a function to call
    between two optimizers."""
    torch.manual_seed(0)
    random.seed(0)
    model = model or network()
    batches = DataLoader(data or TensorDataset(X, Y), 16, shuffle=True)
    weights = list(model.parameters())
    first, *second = [
        torch.optim.SGD(p, 0.05) for p in ([weights[:2], weights[2:]] * split or [weights])
    ]
    options = {"callbacks": [], "every": 8, **options}
    with sgd.track(model, [first, *second], loss_fn, batches, **options) as tracker:
        stream = (batch for _ in range(steps) for batch in batches)
        for index in range(steps):
            model.zero_grad()
            if (result := body(model, *next(stream), index)) != "skip":
                first.step()
                for optimizer in second:
                    result()
                    optimizer.step()
    return tracker


def marked(tracker):
    return [bool(record.get("loop/differs")) for record in tracker.records]


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.02 * torch.randn_like(x), y


def pooling():
    return Net(lambda m, x: m.body(x.sum(1)), body=network())

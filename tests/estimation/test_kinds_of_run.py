"""Drawn samples against all the data, for the kinds of model and loop that change how they work."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import sgd_dynamics as sgd
from tests.tracker.training import dataset, network

N = 2304
KEYS = ["probe/loss", "probe/gradient_norm", "hessian/lambda_1", "fisher/trace", "covariance/trace"]
KEYS += ["stability/sharpness", "stability/break_even", "stability/batch_sharpness"]


class OwnLoss(nn.Sequential):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y)


class Tokens(nn.Sequential):
    """Time first, with a second position that the loss ignores for some examples."""

    def forward(self, x):
        return super().forward(torch.stack([x, x.roll(1, 1)]))


def padded_loss(logits, y):
    labels = torch.stack([y, torch.where(y == 0, -100, y)])
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def groups(model):
    first, *others = model.parameters()
    return torch.optim.SGD([{"params": [first], "lr": 0.2}, {"params": others}], 0.1, 0.5, 0, 0.05)


CASES = {
    "batch norm": {"model": lambda: network(nn.BatchNorm1d(5))},
    "batch norm in small batches": {"model": lambda: network(nn.BatchNorm1d(5)), "size": 24},
    "dropout": {"model": lambda: network(nn.Dropout(0.3))},
    "no layer rule": {"model": lambda: network(nn.PReLU())},
    "padding": {"model": lambda: Tokens(*network()), "loss_fn": padded_loss},
    "own loss": {
        "model": lambda: OwnLoss(*network()),
        "loss_fn": None,
        "forward": lambda model, batch: (model(*batch), None),
    },
    "sum, accumulated": {"loss_fn": nn.CrossEntropyLoss(reduction="sum"), "accumulate": 2},
    "squared error": {"loss_fn": lambda out, y: F.mse_loss(out, F.one_hot(y, 3).float())},
    "groups and decay": {"optimizer": groups},
}


def measured(model=network, loss_fn=F.cross_entropy, optimizer=None, size=96, **options):
    model, loader = model(), DataLoader(dataset(N), size, shuffle=True)
    optimizer = optimizer(model) if optimizer else torch.optim.SGD(model.parameters(), 0.1)
    return sgd.track(model, optimizer, loss_fn, loader, **options).measure()


@pytest.mark.parametrize("case", CASES)
def test_drawn_samples_agree_with_all_the_data(case):
    drawn, whole = measured(**CASES[case]), measured(**CASES[case], examples=None)
    assert {key for key in whole if not key.endswith("_stderr")} <= drawn.keys()
    assert all(map(math.isfinite, drawn.values())) and "probe/examples" in drawn
    for key in whole.keys() & KEYS:
        error = math.hypot(drawn[f"{key}_stderr"], whole.get(f"{key}_stderr", 0))
        assert abs(drawn[key] - whole[key]) < 4 * error < 4 * whole[key], key


def test_weights_that_are_not_finite_end_the_measurement():
    def broken():
        model = network()
        model[0].weight.data[0] = math.nan
        return model

    record = measured(broken)
    assert math.isnan(record["probe/loss"]) and "hessian/lambda_1" not in record

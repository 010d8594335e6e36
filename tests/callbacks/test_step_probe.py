"""The step probe against the closed form on a quadratic, and against a search on a network."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import StepProbe
from tests.tracker.training import dataset, network, train

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(64, 6, generator=GENERATOR, dtype=torch.float64) * torch.linspace(0.5, 2, 6)
Y = X.sum(1, keepdim=True) + torch.randn(64, 1, generator=GENERATOR, dtype=torch.float64)


def terms(x, y, weights, update):
    """g·u and uᵀHu of the mean squared error."""
    along = x @ update
    return 2 * ((x @ weights - y[:, 0]) * along).mean().item(), 2 * along.square().mean().item()


def descend(kind, options, batches, count, probe, clip=None, every=1):
    """The tracker, and each step's weights and update."""
    torch.manual_seed(0)
    model, moves = nn.Linear(6, 1, bias=False).double(), []
    optimizer = kind(model.parameters(), **options)
    with sgd.track(
        model, optimizer, F.mse_loss, batches, callbacks=[probe], every=every
    ) as tracker:
        for step in range(count):
            (x, y), before = batches[step % len(batches)], model.weight[0].detach().clone()
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip or 1e9)
            tracker.observe(batch=(x[:9], y[:9]))
            optimizer.step()
            moves.append((before, model.weight[0].detach() - before))
    return tracker, moves


@pytest.mark.parametrize(
    ("kind", "options", "clip"),
    [
        (torch.optim.SGD, {"lr": 1e-4}, None),
        (torch.optim.SGD, {"lr": 0.3}, None),
        (torch.optim.SGD, {"lr": 0.3}, 1.0),
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}, None),
        (torch.optim.AdamW, {"lr": 0.2, "weight_decay": 0.1}, None),
        (torch.optim.Adadelta, {"lr": 10.0}, None),
    ],
)
def test_the_ratio_on_a_quadratic(kind, options, clip):
    tracker, moves = descend(kind, options, [(X, Y)], 8, StepProbe(), clip)
    for record, move in zip(tracker.records[1:], moves, strict=True):
        slope, curvature = terms(X, Y, *move)
        if slope >= 0:
            assert "update/ratio" not in record
            continue
        ratio = curvature / (-2 * slope)
        assert record["update/ratio"] == record["update/batch_ratio"] == pytest.approx(ratio, 1e-6)
        assert record["update/critical_lr"] == pytest.approx(options["lr"] / ratio, rel=1e-6)


def test_rows_pool_the_latest_probes():
    batches = [(X, Y), (X, Y)]
    probe = StepProbe(every=2, pooled=3)
    tracker, moves = descend(torch.optim.SGD, {"lr": 0.02}, batches, 8, probe, every=100)
    for key, (x, y) in {"update/ratio": (X, Y), "update/batch_ratio": (X[:9], Y[:9])}.items():
        slope, curvature = (
            torch.tensor([terms(x, y, *move) for move in moves[3::2]]).sum(0).tolist()
        )
        assert tracker.run.watched[0][key] == pytest.approx(curvature / (-2 * slope), rel=1e-5)


@pytest.mark.parametrize("lr", [0.05, 1.0, 20.0])
def test_on_a_network_it_finds_where_the_loss_rises(lr):
    model, (x, y) = network(dtype=torch.float64), dataset(dtype=torch.float64).tensors
    optimizer, twin = torch.optim.SGD(model.parameters(), lr), copy.deepcopy(model)
    with sgd.track(
        model, optimizer, F.cross_entropy, (x, y), callbacks=[StepProbe()], every=1
    ) as t:
        train(model, optimizer, [(x, y)])
    start, end = (parameters_to_vector(m.parameters()).detach() for m in (twin, model))

    def loss(length):
        vector_to_parameters(start.lerp(end, length), twin.parameters())
        return F.cross_entropy(twin(x), y).item()

    first = loss(0)
    crossing = next(length for i in range(1500) if loss(length := 0.01 * 1.01**i) > first)
    assert t.records[1]["update/ratio"] == pytest.approx(1 / crossing, rel=0.03)


def test_a_default_run_takes_few_forward_passes_for_it():
    probes = sum(map(StepProbe().due, range(1, 5001)))
    seen = mock.Mock()  # A library's object, which the private copy shares.

    class Counting(nn.Linear):
        def forward(self, x):
            seen(len(x))
            return super().forward(x)

    model, batches = Counting(6, 1).double(), list(zip(X.split(8), Y.split(8), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sgd.track(
        model, optimizer, F.mse_loss, batches, callbacks=[StepProbe()], every=1000, check_loop=False
    )
    train(model, optimizer, batches[:1], loss_fn=F.mse_loss)
    seen.reset_mock()
    train(model, optimizer, batches, loss_fn=F.mse_loss)
    assert probes == 69 and seen.call_args_list == [mock.call(8)] * (8 + 3 * 2)

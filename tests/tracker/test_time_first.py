"""Ready batches whose first dimension is time give the values of the same batches transposed."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd
from tests.curvature.models import Net

X = torch.randn(6, 96, 2, generator=torch.Generator().manual_seed(0))
Y = X[..., :1].sin() + X[:1, :, 1:]
BATCHES = list(zip(X.split(16, 1), Y.split(16, 1), strict=True))


def recurrent():
    torch.manual_seed(0)
    return Net(lambda m, x: m.head(m.cell(x)[0]), cell=nn.RNN(2, 3), head=nn.Linear(3, 1))


def attending():
    torch.manual_seed(0)
    layers = {"mix": nn.MultiheadAttention(2, 1), "head": nn.Linear(2, 1)}
    return Net(lambda m, x: m.head(m.mix(x, x, x)[0]), **layers)


def covariance_trace(model):
    losses = (model(X) - Y).square().mean((0, 2))
    rows = [torch.autograd.grad(one, list(model.parameters()), retain_graph=True) for one in losses]
    table = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    return float(table.double().var(0, correction=0).sum())


@pytest.mark.parametrize(
    ("data", "size"),
    [(BATCHES, None), (BATCHES, 16), (lambda: iter(BATCHES), None), ((X, Y), None)],
    ids=["list", "list with its size", "stream", "full batch"],
)
@pytest.mark.parametrize("build", [recurrent, attending])
def test_sequences_and_not_time_steps_are_the_examples(build, data, size):
    model, steps = build(), [data] if isinstance(data, tuple) else BATCHES
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.mse_loss, data, batch_size=size) as tracker:
        for x, y in itertools.islice(itertools.cycle(steps), 12):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    setting = tracker.run.setting
    assert (setting.n, setting.batch_size) == (96, 96 // len(steps)) and not tracker.run.doubts
    assert tracker.records[-1]["covariance/trace"] == pytest.approx(
        covariance_trace(model), rel=1e-3
    )


def test_tensors_that_would_be_cut_along_time_are_refused():
    with pytest.raises(ValueError, match="time along the first"):
        sgd.track(recurrent(), None, F.mse_loss, (X, Y), batch_size=16)


def test_a_model_that_treats_each_position_alone_says_which_dimension_was_counted():
    tracker = sgd.track(nn.Linear(2, 1), None, F.mse_loss, BATCHES, callbacks=[])
    tracker.close()
    assert "If time comes first, n, b" in " ".join(str(tracker.summary()).split())

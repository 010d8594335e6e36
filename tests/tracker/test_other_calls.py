"""Loops that feed the model something else than the tracker was told."""

import pytest
import torch
import torch.nn.functional as F

import sgd_dynamics as sgd
from tests.curvature.models import Net
from tests.tracker.training import dataset, loader, network, train


def attach(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return optimizer, sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[])


def test_another_argument_is_marked():
    model, batches = Net(lambda m, x, gain=1: gain * m.body(x), body=network()), loader()
    optimizer, tracker = attach(model, batches)
    with pytest.warns(RuntimeWarning, match=r"other arguments \(1.3\)"), tracker:
        train(lambda x: model(x, 1.3), optimizer, batches)
    assert all(record["loop/differs"] for record in tracker.records)


def test_another_loader_is_marked():
    model, (x, y) = network(), dataset(256).tensors
    first, second = (loader(torch.utils.data.TensorDataset(x[i::2], y[i::2]), 32) for i in (0, 1))
    optimizer, tracker = attach(model, first)
    with pytest.warns(RuntimeWarning, match="not in the data that is measured"), tracker:
        train(model, optimizer, first, epochs=2)
        train(model, optimizer, second, epochs=4)
    assert "loop/differs" not in tracker.records[0] and tracker.records[-1]["loop/differs"]


def test_noise_added_by_the_loop_is_said_to_be_left_out():
    model, batches = network(), loader(dataset(128), 32)
    optimizer, tracker = attach(model, batches)
    with tracker:
        train(lambda x: model(x + 0.3 * torch.randn_like(x)), optimizer, batches)
    assert "The loop changes its inputs" in str(tracker.summary()) and not tracker.run.doubts

"""Whole runs of a 64-64-64-10 tanh network on 1,536 digits."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import sgd_dynamics as sgd


def half_squared_error(output, target):
    return (output - target).square().sum(1).mean() / 2


def run(lr, batch_size, epochs, every):
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images[:1536]).float(), F.one_hot(torch.tensor(labels[:1536])).float()
    x = (x - x.mean(0)) / (x.std(0) + 1)
    layers = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)
    model, sampler = nn.Sequential(*layers), sgd.RandomReshuffle(1536)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    options = {"every": every, "callbacks": [sgd.callbacks.BreakEvenDetector()], "sampler": sampler}
    tracker = sgd.track(
        model, optimizer, half_squared_error, (x, y), batch_size=batch_size, **options
    )
    with tracker:
        for epoch in range(epochs):
            for batch in sampler.order(epoch).split(batch_size):
                optimizer.zero_grad()
                half_squared_error(model(x[batch]), y[batch]).backward()
                optimizer.step()
    return tracker.records, tracker.summary()


def test_small_batches_meet_the_inequality_and_stop_short_of_the_edge():
    records, summary = run(lr=0.3, batch_size=32, epochs=36, every=3 * 48)
    assert records[0]["stability/sharpness"] == pytest.approx(2.2, abs=0.1)
    assert 6 <= summary.events["proposition_8"] / 48 <= 12
    assert summary.status["edge_of_stability"] == "not seen"
    assert 0.8 < summary.plateau.ratio < 0.87
    assert "the proof does not cover this run" in str(summary)
    assert all(record["prop8/log_ratio_exact"] < 0 for record in records)


def test_full_batches_reach_the_edge():
    _, summary = run(lr=0.3, batch_size=1536, epochs=1000, every=100)
    assert summary.events["edge_of_stability"] == 400
    assert summary.status["proposition_8"] == "not applicable"
    assert 1 < summary.plateau.ratio < 1.05


def test_a_small_rate_has_no_event():
    _, summary = run(lr=0.02, batch_size=128, epochs=20, every=60)
    assert set(summary.status.values()) == {"not seen"}
    assert set(summary.events.values()) == {None}

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.tracking import milestones


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "l1"}, "Unknown --loss 'l1'. Choose from: ce, mse"),
        ({"activation": "swish"}, "Choose from: tanh, relu"),
        ({"batch_size": 0}, "--batch-size .* at least 1 or 'full'"),
        ({"epochs": 1.5}, "--epochs must be a whole number"),
        ({"epochs": True}, "--epochs must be a whole number"),
        ({"every": "often"}, "--every"),
        ({"train_size": -1}, "--train-size"),
        ({"seed": -1}, "--seed"),
        ({"seed": 2**64}, "--seed"),
        ({"lr": math.nan}, "--lr"),
        ({"lr": 0}, "--lr"),
        ({"momentum": 1}, "--momentum"),
        ({"optimizer": "nesterov", "momentum": 0}, "--momentum"),
        ({"weight_decay": -1}, "--weight-decay"),
        ({"power_beta": 1}, "--power-beta"),
        ({"power_c": 0}, "--power-c"),
        ({"resume": True}, "--resume needs --out"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        TrainConfig(**options)


@given(epochs=st.integers(1, 10_000), k=st.integers(1, 2_000))
def test_about_fifty_milestones_fall_on_epoch_ends_where_they_can(epochs, k):
    steps = milestones(epochs, k)
    ends = set(range(k, epochs * k + 1, k))
    assert steps == sorted(set(steps))
    assert steps[0] > 0
    assert steps[-1] == epochs * k
    assert min(34, epochs * k) <= len(steps) <= 75
    assert set(steps) <= ends or ends <= set(steps)

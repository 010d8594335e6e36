"""The flows in `compare`, against long plain loops of GD and SGD."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sgd_dynamics as sgd
from tests.theory.networks import Valley, mean_loss, signs

ONE = {"seeds": 1, "progress": False, "every": 1000, "examples": None}


def test_the_central_flow_predicts_gds_mean_sharpness_loss_and_oscillation():
    lr, slopes = 0.5, torch.tensor([0.002, 0.004], dtype=torch.float64)
    s, x, history = torch.full((2,), 3.99).double(), torch.full((2,), 0.07).double(), []
    # In this bare valley the swings of sharpness grow slowly, so the run must not be too long.
    for _ in range(1000):
        s, x = s - lr * (x * x / 2 - slopes), x - lr * s * x
        history.append(torch.stack([s[0], s @ (x * x / 2 - slopes), x @ x]))
    sharpness, loss, square = torch.stack(history).mean(0).tolist()

    options = {"lr": lr, "batch_size": 1, "epochs": 10, "schemes": [], "controls": "central-flow"}
    comparison = sgd.compare(
        Valley([3.99] * 2, slopes.tolist()), mean_loss, signs(2), **options, **ONE
    )
    end = comparison.runs["central-flow"][0].records[-1]
    assert end["hessian/lambda_1"] == pytest.approx(sharpness, rel=1e-3)
    assert end["flow/loss"] - end["probe/loss"] == pytest.approx(loss - end["probe/loss"], rel=0.03)
    assert end["flow/oscillation"] == pytest.approx(square**0.5, rel=0.03)
    assert end["flow/at_edge"] == 2


def test_the_noise_flow_follows_the_scheme_compared_and_names_kinks():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
    options = {"lr": 0.1, "batch_size": 2, "epochs": 1, "controls": "noise-flow", **ONE}
    data = torch.randn(4, 1), torch.randn(4, 1)
    text = str(sgd.compare(model, F.mse_loss, data, schemes="with-replacement", **options))
    assert "mean path of with-replacement" in text and "kinks (relu)" in text

"""Operations that have no second derivative, through `track` with its default options."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from sgd_dynamics.estimation.estimator import floored_norm
from tests.tracker.training import dataset, network, train


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


class Wavy(nn.Module):
    def forward(self, x):
        return Sine.apply(x)


def ctc(logits, labels):
    lengths = [4] * len(labels), [2] * len(labels)
    return F.ctc_loss(logits.log_softmax(2).transpose(0, 1), labels, *lengths)


def problem(name, n):
    if name == "ctc":
        return network(), ctc, TensorDataset(torch.randn(n, 4, 4), torch.randint(1, 3, (n, 2)))
    if name == "once":
        return network(Wavy()), F.cross_entropy, dataset(n)
    words = torch.randint(6, (n, 3))
    model = nn.Sequential(nn.EmbeddingBag(6, 3), nn.ReLU(), nn.Linear(3, 3))
    return model, F.cross_entropy, TensorDataset(words, words[:, 0] % 3)


def dense_hessian(model, loss_fn, x, y):
    """Column by column, from float64 gradients a step of 1e-7 to each side."""
    model, x = copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x
    theta = parameters_to_vector(model.parameters()).detach()

    def gradient(at):
        vector_to_parameters(at, model.parameters())
        return parameters_to_vector(torch.autograd.grad(loss_fn(model(x), y), model.parameters()))

    moves = 1e-7 * torch.eye(len(theta), dtype=torch.float64)
    return torch.stack([(gradient(theta + move) - gradient(theta - move)) / 2e-7 for move in moves])


@pytest.mark.parametrize(("name", "n"), [("ctc", 16), ("bag", 16), ("once", 16), ("bag", 4096)])
def test_values_are_right_and_labelled(name, n):
    model, loss_fn, data = problem(name, n)
    loader = DataLoader(data, 8 if n == 16 else 64, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with sgd.track(model, optimizer, loss_fn, loader) as tracker:
        train(model, optimizer, list(loader)[:2], loss_fn=loss_fn)
    record, hessian = tracker.records[-1], dense_hessian(model, loss_fn, *data.tensors)
    squares = parameters_to_vector(optimizer.state[p]["exp_avg_sq"] for p in model.parameters())
    scale = ((1 - 0.9**2) * ((squares.double() / (1 - 0.999**2)).sqrt() + 1e-8)).rsqrt()
    scale = scale * (squares > 0)
    truths = {
        "hessian/lambda_1": torch.linalg.eigvalsh(hessian)[-1],
        "hessian/lambda_2": torch.linalg.eigvalsh(hessian)[-2],
        "stability/sharpness": torch.linalg.eigvalsh(scale[:, None] * hessian * scale)[-1],
    }
    for key, truth in truths.items():
        stderr = record.get(f"{key}_stderr", 0)
        assert abs(record[key] - truth) <= 2e-3 * truth + 3 * stderr and stderr < 0.15 * truth
    assert record["hessian/converged"] and record["hessian/by_differences"]
    assert not [key for key in record if key.startswith("error")]
    assert "differences of gradients" in " ".join(str(tracker.summary()).split())


@pytest.mark.parametrize("sparse", [False, True])
def test_a_sampled_gradient_norm_has_an_honest_error(sparse):
    torch.manual_seed(0)
    x = torch.randint(25, (3000, 5))
    model, y = nn.Sequential(nn.EmbeddingBag(25, 4, sparse=sparse), nn.Linear(4, 3)), x[:, 0] % 3
    parts = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    truth = float(torch.cat([part.to_dense().flatten() for part in parts]).norm())
    optimizer, options = torch.optim.SGD(model.parameters(), 0.1), {"callbacks": []}
    for seed in range(4):
        tracker = sgd.track(
            model, optimizer, F.cross_entropy, (x, y), batch_size=64, seed=seed, **options
        )
        record = tracker.measure()
        value, stderr = record["probe/gradient_norm"], record["probe/gradient_norm_stderr"]
        assert abs(value - truth) < 3 * stderr < truth


def test_a_norm_that_is_lost_in_an_unknown_error_is_not_an_exact_zero():
    norm = floored_norm(sgd.Estimate(-0.04, math.nan))
    assert norm.value == pytest.approx(0.2) and math.isnan(norm.stderr)

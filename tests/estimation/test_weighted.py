"""A weight of k on an example against k copies of it, in dense float64 derivatives."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev

import sgd_dynamics as sgd
from sgd_dynamics.objective import Examples

COUNTS = torch.tensor([3, 1, 2, 1, 1, 4, 2, 2])
CHOSEN = torch.arange(len(COUNTS)) * 5


def network(normalized):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(2) if normalized else nn.Identity()
    if normalized:
        norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    layers = [nn.Conv2d(1, 2, 2), norm, nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)]
    return nn.Sequential(*layers).double()


def data(n=64):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(n, 1, 3, 3, generator=generator, dtype=torch.float64)
    return x, torch.randint(3, (n,), generator=generator)


def mixed(tensors, batch_size):
    return replace(Examples.read(tensors, batch_size=batch_size), mixed=True)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("normalized", [False, True])
def test_weights_act_as_copies(normalized, reduction):
    model, (x, y) = network(normalized), data()
    loss_fn, scale = nn.CrossEntropyLoss(reduction=reduction), 32 if reduction == "sum" else 1
    whole = sgd.Objective(model, loss_fn, mixed((x, y), 32), per_batch=True)
    assert whole.regroupable
    group = len(COUNTS) if normalized else None
    weighted = whole.weighted(whole.examples.take(CHOSEN), COUNTS / 2, group)
    copies = CHOSEN.repeat_interleave(COUNTS)

    def outputs(theta):
        named = {k: theta[part].view_as(whole.parameters[k]) for k, part in whole.slices.items()}
        return functional_call(model, named, x[copies])

    def losses(theta):
        return scale * F.cross_entropy(outputs(theta), y[copies], reduction="none")

    gradients, dense = (
        jacrev(losses)(whole.theta),
        jacrev(grad(lambda t: losses(t).mean()))(whole.theta),
    )
    eye, v = torch.eye(whole.dim, dtype=torch.float64), gradients[0]
    torch.testing.assert_close(weighted.gradient(), gradients.mean(0))
    torch.testing.assert_close(sgd.Hessian(weighted) @ eye, dense)
    torch.testing.assert_close(weighted.curvatures(v, v) @ COUNTS.double() / 16, v @ dense @ v)
    moves, p = jacrev(outputs)(whole.theta), outputs(whole.theta).softmax(1)
    curvature = scale * (torch.diag_embed(p) - p[:, :, None] * p[:, None]) / len(copies)
    fisher = torch.einsum("zai,zab,zbj->ij", moves, curvature, moves)
    torch.testing.assert_close(sgd.Fisher(weighted) @ eye, fisher)
    moment = gradients.T @ gradients / len(copies)
    torch.testing.assert_close(sgd.EmpiricalFisher(weighted) @ eye, moment)
    covariance = gradients.T.cov(correction=0)
    torch.testing.assert_close(sgd.GradientCovariance(weighted) @ eye, covariance)
    top = sgd.GradientCovariance(weighted).top(2, tol=1e-8).values
    torch.testing.assert_close(top, torch.linalg.eigvalsh(covariance).flip(0)[:2])


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("model", "loss_fn", "batch_size"),
    [
        (network(False), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]).double()), 32),
        (network(False), nn.CrossEntropyLoss(ignore_index=2), 32),
        (network(False), lambda output, y: F.cross_entropy(output, y).sqrt(), 32),
        (network(True).append(Centred()), F.cross_entropy, 32),
        (network(True), F.cross_entropy, 8),
    ],
    ids=["class weights", "ignored labels", "no sum", "other statistics", "small batch norm"],
)
def test_examples_whose_terms_depend_on_their_batch_are_not_regrouped(model, loss_fn, batch_size):
    objective = sgd.Objective(model, loss_fn, mixed(data(), batch_size), per_batch=True)
    assert not objective.regroupable


def test_batch_norm_keeps_batches_that_the_loop_does_not_mix():
    objective = sgd.Objective(network(True), F.cross_entropy, data(), batch_size=32, per_batch=True)
    assert not objective.regroupable

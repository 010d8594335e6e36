"""References that use no `Objective`: dense derivatives, and a loss whose flows are known."""

import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vjp
from torch.nn.utils import parameters_to_vector


class Dense:
    def __init__(self, model, loss_fn, x, y):
        self.model, self.loss_fn, self.x, self.y = model, loss_fn, x, y
        self.theta = parameters_to_vector(model.parameters()).detach()

    def loss(self, theta, rows=slice(None)):
        named = dict(self.model.named_parameters())
        parts = zip(named.items(), theta.split([p.numel() for p in named.values()]), strict=True)
        weights = {name: part.view(p.shape) for (name, p), part in parts}
        return self.loss_fn(functional_call(self.model, weights, self.x[rows]), self.y[rows])

    def gradient(self, theta, rows=slice(None)):
        return grad(self.loss)(theta, rows)

    def hessian(self, theta, rows=slice(None)):
        return jacrev(self.gradient)(theta, rows)

    def force(self, theta, covariance):
        """½∇⟨H, Σ⟩."""
        return vjp(self.hessian, theta)[1](covariance)[0] / 2

    def replacement_force(self, theta, lr, batch_size, horizon):
        values, vectors = torch.linalg.eigh(self.hessian(theta))
        each = torch.vmap(self.gradient, (None, 0))(theta, torch.arange(len(self.x))[:, None])
        decay = 1 - lr * values.clamp(min=0)
        kernel = sum(decay.outer(decay) ** p for p in range(horizon))
        spread = lr**2 / batch_size * (each @ vectors).T.cov(correction=0) * kernel
        return self.force(theta, vectors @ spread @ vectors.T)


class Valley(nn.Module):
    """½ Σ s_i·x_i² − slopes·s + sign·Σ x: the curvatures s rise until something holds them."""

    def __init__(self, curvatures, slopes):
        super().__init__()
        self.s = nn.Parameter(torch.tensor(curvatures, dtype=torch.float64))
        self.x = nn.Parameter(torch.zeros_like(self.s))
        self.slopes = torch.tensor(slopes, dtype=torch.float64)

    def forward(self, signs):
        return self.s @ self.x.square() / 2 - self.slopes @ self.s + signs * self.x.sum()


def signs(n):
    return (torch.tensor([1.0, -1.0], dtype=torch.float64).repeat(n // 2),) * 2


def mean_loss(losses, _):
    return losses.mean()

"""A loss as a plain function of flat weights, for references that use no `Objective`."""

import torch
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

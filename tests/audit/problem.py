"""A small classifier on clustered data, and the audit's quantities from dense float64 gradients."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, TensorDataset


def clusters(n, classes=4, features=6):
    """Stored by class."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(n) * classes // n
    centres = torch.randn(classes, features, generator=generator)
    return centres[y] + torch.randn(n, features, generator=generator), y


def network(width=8, middle=nn.Identity):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, width), middle(), nn.Tanh(), nn.Linear(width, 4))


def loader(data, order=None, batch_size=8, **options):
    return DataLoader(TensorDataset(*data), batch_size, sampler=order, **options)


def example_gradients(model, x, y):
    def loss(weights, x, y):
        return F.cross_entropy(functional_call(model, weights, x), y)

    weights = {name: p.detach().double() for name, p in model.named_parameters()}
    parts = vmap(grad(loss), (None, 0, 0))(weights, x.double(), y)
    return torch.cat([part.flatten(1) for part in parts.values()], 1)


def dense_ratio(gradients, order, m):
    n, centred = len(gradients), gradients - gradients.mean(0)
    windows = centred[torch.as_tensor(order)][: len(order) // m * m].unflatten(0, (-1, m)).mean(1)
    uniform = centred.square().sum(1).mean() * (n - m) / (m * (n - 1))
    return float(windows.square().sum(1).mean() / uniform)


def agrees(estimate, reference, at_most=0.35):
    """Within three standard errors, which must be small enough to mean something."""
    return abs(estimate.value - reference) <= 3 * estimate.stderr <= 3 * at_most * reference

"""The true sharpness of a loop's loss, from a dense float64 Hessian that uses none of our code."""

import copy

import torch

import sgd_dynamics as sgd

EIGENVALUE = [sgd.callbacks.HessianEigenvalues(k=1)]


def top_eigenvalue(module, step_loss, batches):
    """Of the mean over `batches` of `step_loss(module, batch)`."""
    module = copy.deepcopy(module).double()
    weights = [p for p in module.parameters() if p.requires_grad]

    def derivative(value, **options):
        parts = torch.autograd.grad(value, weights, materialize_grads=True, **options)
        return torch.cat([part.flatten() for part in parts])

    doubled = [[t.double() if t.is_floating_point() else t for t in batch] for batch in batches]
    loss = sum(step_loss(module, batch) for batch in doubled) / len(doubled)
    rows = [derivative(entry, retain_graph=True) for entry in derivative(loss, create_graph=True)]
    return torch.linalg.eigvalsh(torch.stack(rows))[-1].item()

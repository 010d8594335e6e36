"""The traces of the two Fisher matrices, beside three ways to get per-example gradient norms."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import backpack
import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn

import sgd_dynamics as sgd
from benchmarks.timing import Row, fastest, race
from benchmarks.workloads import Workload

Labels = Callable[[Tensor], Tensor]  # from the logits
Norms = Callable[[Tensor, Labels], Tensor]


def with_backpack(model: nn.Module) -> Norms:
    model = backpack.extend(copy.deepcopy(model))
    loss = backpack.extend(nn.CrossEntropyLoss(reduction="sum"))

    def norms(x: Tensor, labels: Labels) -> Tensor:
        with backpack.backpack(backpack.extensions.BatchL2Grad()):
            logits = model(x)
            loss(logits, labels(logits.detach())).backward()
        return sum(p.batch_l2 for p in model.parameters())

    return norms


def with_opacus(model: nn.Module) -> Norms:
    # Its hooks work only on modules in training mode, so this rules out batch norm.
    ghost = GradSampleModuleFastGradientClipping(copy.deepcopy(model).train(), loss_reduction="sum")

    def norms(x: Tensor, labels: Labels) -> Tensor:
        ghost.zero_grad()
        logits = ghost(x)
        F.cross_entropy(logits, labels(logits.detach()), reduction="sum").backward()
        return ghost.get_norm_sample().square()

    return norms


def with_vmap(model: nn.Module) -> Norms:
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])

    def norms(x: Tensor, labels: Labels) -> Tensor:
        y = labels.keywords["y"] if isinstance(labels, partial) else labels(model(x).detach())
        gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        return sum(g.flatten(1).norm(dim=1).square() for g in gradients.values())

    return norms


def _given(logits: Tensor, y: Tensor) -> Tensor:
    return y


def _drawn(logits: Tensor) -> Tensor:
    return logits.softmax(1).multinomial(1)[:, 0]


def _empirical(workload: Workload, norms: Norms, batch_size: int) -> float:
    batches = workload.batches(batch_size)
    return float(torch.cat([norms(x, partial(_given, y=y)) for x, y in batches]).mean())


def _sampled(workload: Workload, norms: Norms, batch_size: int) -> float:
    """Draw labels until the standard error is 1%, or weigh every label where that takes fewer."""
    batches, draws = workload.batches(batch_size), []
    while True:
        draws.append(torch.cat([norms(x, _drawn) for x, _ in batches]))
        if len(draws) > 1:
            table = torch.stack(draws)
            needed = table.var(0).mean() / table.shape[1] / (0.01 * table.mean()) ** 2
            if needed <= len(draws):
                return float(table.mean())
            if needed > len(draws) + 10:
                break
    total = 0.0
    for x, y in batches:
        for label, p in enumerate(workload.model(x).detach().softmax(1).T):
            total += float(p @ norms(x, partial(_given, y=torch.full_like(y, label))))
    return total / len(workload.x)


def _working_peers(workload: Workload) -> dict[str, Norms]:
    """Those that support the model, judged on a few examples against one backward pass each."""
    model, (x, y) = workload.model, (workload.x[:4], workload.y[:4])
    losses = F.cross_entropy(model(x), y, reduction="none")
    gradients = (torch.autograd.grad(one, model.parameters(), retain_graph=True) for one in losses)
    truth = torch.stack([sum(g.square().sum() for g in parts) for parts in gradients])
    peers = {}
    for name, build in {
        "BackPACK": with_backpack,
        "Opacus": with_opacus,
        "vmap": with_vmap,
    }.items():
        try:
            norms = build(model)
            if torch.allclose(norms(x, partial(_given, y=y)), truth, rtol=1e-3):
                peers[name] = norms
        except Exception:  # each has its own way of refusing a layer
            continue
    return peers


def rows(workload: Workload) -> Iterator[Row]:
    """With batch norm on its running statistics, as the peers need."""
    workload.model.eval()
    sizes = workload.batch_sizes()
    peers = {}
    for name, norms in _working_peers(workload).items():
        allowed = [64] if name == "vmap" else sizes  # it holds every example's gradient
        peers[name] = norms, fastest(allowed, partial(_empirical, workload, norms))
    plain = partial(workload.gradient, fastest(sizes, workload.gradient))
    sgd.EmpiricalFisher(workload.objective()).trace()  # A run's first also checks the model.
    times = race(
        {
            "ours": lambda: sgd.EmpiricalFisher(workload.objective()).trace(),
            **{name: partial(_empirical, workload, *peer) for name, peer in peers.items()},
            "gradient": plain,
        }
    )
    others = {name: times[name].seconds for name in peers}
    cost = f"{times['ours'].seconds / times['gradient'].seconds:.2f} gradients"
    ours = times["ours"].result
    errors = {name: abs(times[name].result / ours.value - 1) for name in peers}
    errors["ours, standard"] = ours.stderr / ours.value
    yield Row("Empirical Fisher trace", workload.name, times["ours"].seconds, others, errors, cost)

    best = sorted(others, key=others.get)[:1]
    torch.manual_seed(0)
    times = race(
        {
            "ours": lambda: sgd.Fisher(workload.objective()).trace(0.01).value,
            **{name: partial(_sampled, workload, *peers[name]) for name in best},
        }
    )
    truth = sgd.Fisher(workload.objective()).trace(0.002).value
    errors = {name: abs(timed.result / truth - 1) for name, timed in times.items()}
    others = {name: times[name].seconds for name in best}
    yield Row("Fisher trace to 1%", workload.name, times["ours"].seconds, others, errors)
    workload.model.train()

"""Loops that make the optimizer's step another than its options say."""

import pytest
import torch
import torch.nn.functional as F

import sgd_dynamics as sgd

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
SHARPNESS = float(torch.linalg.eigvalsh(2 * X.double().T @ X.double() / len(X))[-1])


def run(hook=None, between=lambda optimizer, before: None, **options):
    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, **options)
    with sgd.track(model, optimizer, F.mse_loss, (X, X[:, :1]), every=[]) as tracker:
        if hook:
            optimizer.register_step_pre_hook(lambda *_: hook(optimizer.param_groups[0]) and None)
        for _ in range(6):
            optimizer.zero_grad()
            F.mse_loss(model(X), X[:, :1]).backward()
            before = model.weight.detach().clone()
            optimizer.step()
            between(optimizer, before)
    return tracker.records


def quadruple(group):
    group["params"][0].grad.mul_(4)


@pytest.mark.parametrize("hook", [quadruple, lambda group: group.update(lr=0.2)])
def test_a_step_hook_that_came_after_the_tracker_counts(hook):
    ratios = [record["stability/ratio"] for record in run(hook)]
    assert ratios == pytest.approx([0.2 * SHARPNESS / 2] * 2, rel=2e-3)


def test_a_scheduler_in_an_earlier_hook_does_not_change_the_steps_rate():
    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(lr=0.5))
    with sgd.track(model, optimizer, F.mse_loss, (X, X[:, :1])) as tracker:
        F.mse_loss(model(X), X[:, :1]).backward()
        optimizer.step()
    assert tracker.records[-1]["stability/ratio"] == pytest.approx(0.025 * SHARPNESS, rel=2e-3)


class LaterFaster(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["params"][0].grad.mul_(5 if self.steps > 4 else 1)
        super().step()


def test_a_subclass_that_later_steps_otherwise_loses_its_threshold():
    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = LaterFaster(model.parameters(), 0.01)
    with sgd.track(model, optimizer, F.mse_loss, (X, X[:, :1]), every=3) as tracker:
        for _ in range(6):
            optimizer.zero_grad()
            F.mse_loss(model(X), X[:, :1]).backward()
            optimizer.step()
    assert "stability/ratio" not in tracker.records[-1]


def test_momentum_that_is_always_cleared_has_no_threshold():
    records = run(between=lambda optimizer, _: optimizer.state.clear(), momentum=0.9)
    assert not any("stability/ratio" in record for record in records)


def test_steps_that_are_made_longer_give_no_ratio_to_rely_on():
    def lengthen(optimizer, before):
        optimizer.param_groups[0]["params"][0].data.lerp_(before, -0.3)

    with pytest.warns(RuntimeWarning, match="lengthens"):
        assert not any(record["stability/converged"] for record in run(between=lengthen))


def test_a_negative_rate_has_no_threshold():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], 0.1)
    optimizer.param_groups[1]["lr"] *= -1
    assert "stability/ratio" not in sgd.track(model, optimizer, F.mse_loss, (X, X[:, :1])).measure()

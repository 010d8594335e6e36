"""A loop that draws its own batches, whose loss can be told from ours only over many steps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd


def draw(noise):
    x = torch.randn(32, 4)
    return x, x[:, :1] / 2 + noise * torch.randn(32, 1)


def verdict(noise_at, passed, lr=0.05, seed=0):
    """`noise_at` gives the loop's noise at each step. `passed` is given the loop's latest."""
    torch.manual_seed(seed)
    model, noise = nn.Linear(4, 1), noise_at(0)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    options = {"callbacks": [], "every": 60}
    with sgd.track(model, optimizer, F.mse_loss, lambda: draw(passed(noise)), **options) as tracker:
        for step in range(240):
            x, y = draw(noise := noise_at(step))
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    return " ".join(str(tracker.summary()).split())


@pytest.mark.parametrize(("noise", "way"), [(0.08, "lower"), (0.125, "higher")])
def test_a_function_with_other_noise_than_the_loops_opens_the_verdict(noise, way):
    assert f"loss is clearly {way}" in verdict(lambda _: noise, lambda _: 0.1).split(".")[0]


def test_rows_that_an_augmented_loop_never_takes_open_the_verdict():
    def jittered(batch):
        return batch[0] + 0.05 * torch.randn_like(batch[0]), batch[1]

    torch.manual_seed(0)
    x, model = torch.randn(400, 4), nn.Linear(4, 1)
    y, kept = x[:, :1] + 0.2 * torch.randn(400, 1), torch.randperm(400)[:360]
    y[~torch.isin(torch.arange(400), kept)] *= -1
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"callbacks": [], "every": 60, "batch_size": 60, "prepare": jittered}
    with (
        pytest.warns(RuntimeWarning, match="only some of the rows"),
        sgd.track(model, optimizer, F.mse_loss, (x, y), **options) as tracker,
    ):
        for _ in range(24):
            for rows in kept[torch.randperm(360)].split(60):
                inputs, targets = jittered((x[rows], y[rows]))
                optimizer.zero_grad()
                F.mse_loss(model(inputs), targets).backward()
                optimizer.step()
    assert tracker.records[-1]["loop/differs"]
    assert any("loss is clearly lower" in note for note in tracker.run.notes)


@pytest.mark.parametrize(
    ("noise_at", "lr"),
    [(lambda _: 0.1, 0.005), (lambda _: 0.1, 0.7), (lambda step: 0.1 + step / 400, 0.05)],
    ids=["falling", "jumping", "curriculum"],
)
def test_a_loss_that_moves_between_steps_raises_no_alarm(noise_at, lr):
    assert "as you passed it" not in verdict(noise_at, lambda noise: noise, lr)

"""Where one random draw serves a whole batch, the values are means over many draws."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

import sgd_dynamics as sgd

N, D = 250, 4
X = torch.randn(N, D, generator=torch.Generator().manual_seed(0)) * torch.tensor([2, 1, 1, 1])
Y = X.sum(1, keepdim=True)
MOMENT = X.double().T @ X.double() / N


def scaled(batch):
    return batch[0] * random.choice([1, 1, 1, 1, 3]), batch[1]


def blurred(batch):
    return batch[0] + 4 * torch.rand(()) * torch.randn_like(batch[0]), batch[1]


# The Hessian of a linear model's squared error is twice the inputs' second moment.
CHANGES = {
    "scaled": (scaled, 2 * 2.6 * MOMENT),
    "blurred": (blurred, 2 * MOMENT + torch.eye(D) * 32 / 3),
}


def tracked(change, way, size, **options):
    torch.manual_seed(0)
    random.seed(0)
    model = nn.Linear(D, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    collate = (lambda rows: change(default_collate(rows))) if way == "collator" else None
    loader = DataLoader(TensorDataset(X, Y), size, shuffle=way != "in order", collate_fn=collate)
    if way == "forward":
        options["forward"] = lambda m, batch: (m(change(batch)[0]), batch[1])
    elif not collate:
        options["prepare"] = change
    options.setdefault("callbacks", [sgd.callbacks.HessianEigenvalues(1)])
    with sgd.track(model, optimizer, F.mse_loss, loader, **options) as tracker:
        batch = next(iter(loader))
        x, y = batch if collate else change(batch)
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return tracker


@pytest.mark.parametrize("size", [N, 100])
@pytest.mark.parametrize("way", ["prepare", "in order", "collator", "forward"])
@pytest.mark.parametrize("name", CHANGES)
def test_the_top_eigenvalue_is_that_of_the_mean_over_draws(name, way, size):
    change, hessian = CHANGES[name]
    tracker = tracked(change, way, size)
    right, record = float(torch.linalg.eigvalsh(hessian)[-1]), tracker.records[-1]
    error = record["hessian/lambda_1_stderr"]
    assert abs(record["hessian/lambda_1"] - right) < 3 * error < right
    assert not tracker.run.doubts and tracker.run.setting.n == N


@pytest.mark.parametrize("way", ["prepare", "forward"])
def test_a_small_fixed_subset_is_kept_and_the_verdict_warns(way):
    tracker = tracked(scaled, way, 50, examples=100)
    assert len(tracker.examples) == 100 and "number only 2" in tracker.run.doubts[0]


def test_noise_for_each_example_is_drawn_once():
    seen = []
    callbacks = [lambda context: seen.append(context.objective.n)]
    tracked(lambda b: (b[0] + torch.randn_like(b[0]), b[1]), "prepare", N, callbacks=callbacks)
    assert seen == [N, N]


class Ready(Dataset):
    def __len__(self):
        return N // 25

    def __getitem__(self, index):
        rows = slice(25 * index, 25 * index + 25)
        return X[rows] + torch.randn(25, D), Y[rows]


class Epochs:
    def __init__(self, noise):
        self.noise, self.generator = noise, torch.Generator().manual_seed(0)

    def __iter__(self):
        for rows in torch.randperm(N).split(25):
            yield X[rows] + self.noise * torch.randn(25, D, generator=self.generator), Y[rows]


@pytest.mark.parametrize(
    ("data", "options", "noise"),
    [
        (Epochs(0), {}, 0),
        (Epochs(1), {}, 1),
        (Epochs(0), {"prepare": lambda b: (b[0] + torch.randn_like(b[0]), b[1])}, 1),
        (DataLoader(Ready(), batch_size=None), {}, 1),
    ],
    ids=["shuffled", "its own generator", "prepared", "ready batches"],
)
def test_an_epoch_is_exact_only_if_the_next_has_the_same_examples(data, options, noise):
    callbacks = [sgd.callbacks.HessianEigenvalues(1)]
    with sgd.track(
        nn.Linear(D, 1, False), None, F.mse_loss, data, callbacks=callbacks, **options
    ) as tracker:
        record = tracker.measure()
    right = 2 * float(torch.linalg.eigvalsh(MOMENT)[-1] + noise)
    error = record.get("hessian/lambda_1_stderr", 0)
    assert (error > 0) == noise
    assert abs(record["hessian/lambda_1"] - right) < max(3 * error, 2e-3 * right)


class Corrupted(Dataset):
    """One reading in a hundred has a far larger target."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return X[index] + 1e-3 * torch.randn(D), Y[index] + 20 * (random.random() < 0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_augmented_set_is_read_often_enough_to_show_a_rare_draw(seed):
    model = nn.Linear(D, 1, bias=False)
    nn.init.ones_(model.weight)
    loader = DataLoader(Corrupted(), 16, shuffle=True)
    record = sgd.track(model, None, F.mse_loss, loader, callbacks=[], seed=seed).measure()
    assert abs(record["probe/loss"] - 0.01 * 20**2) < 3 * record["probe/loss_stderr"] < 6

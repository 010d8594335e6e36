"""Every way to pass data gives the loss over the examples that it covers."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data as td

import sgd_dynamics as sgd

N = 23


@pytest.fixture
def problem():
    return nn.Linear(4, 3), torch.randn(N, 4), torch.randint(3, (N,))


class Pairs(td.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index].numpy().astype(np.float64), int(self.y[index])


class Stream(td.IterableDataset):
    def __init__(self, x, y):
        self.pairs = list(zip(x, y, strict=True))

    def __len__(self):
        return len(self.pairs)

    def __iter__(self):
        while self.pairs:
            yield self.pairs.pop()


def loader(x, y, **options):
    return td.DataLoader(td.TensorDataset(x, y), **{"batch_size": 5, **options})


WHOLE = {
    "tuple": lambda x, y: (x, y),
    "a loader's batch": lambda x, y: [x, y],
    "list of batches": lambda x, y: list(loader(x, y)),
    "tensor data set": td.TensorDataset,
    "data set of arrays": Pairs,
    "shuffling loader": lambda x, y: td.DataLoader(Pairs(x, y), 4, shuffle=True, drop_last=True),
    "our sampler": lambda x, y: loader(x, y, sampler=sgd.WithReplacement(N)),
    "one rank's loader": lambda x, y: loader(x, y, sampler=td.DistributedSampler(range(N), 2, 1)),
    "own batches": lambda x, y: loader(x, y, batch_size=1, batch_sampler=[[0, 1], [*range(2, N)]]),
    "ready batches": lambda x, y: td.DataLoader(list(loader(x, y)), batch_size=None),
    "stream": lambda x, y: td.DataLoader(Stream(x, y), 4),
}


@pytest.mark.parametrize("kind", WHOLE)
def test_all_the_data_counts_once(problem, kind):
    model, x, y = problem
    data = WHOLE[kind](x, y)
    for _ in range(2):
        objective = sgd.Objective(model, F.cross_entropy, data)
        assert objective.n == N
        torch.testing.assert_close(objective.loss(), F.cross_entropy(model(x), y))


@pytest.mark.parametrize("sampler", [td.SubsetRandomSampler, list])
def test_only_what_the_sampler_covers_counts(problem, sampler):
    model, x, y = problem
    chosen = [3, 20, 7, 8, 9, 0]
    objective = sgd.Objective(model, F.cross_entropy, loader(x, y, sampler=sampler(chosen)))
    torch.testing.assert_close(objective.loss(), F.cross_entropy(model(x[chosen]), y[chosen]))


def test_reading_moves_no_random_stream_and_freezes_augmentation(problem):
    model, x, y = problem

    class Augmented(Pairs):
        own = None

        def __getitem__(self, index):
            noise = random.random() + np.random.rand() + torch.rand(()) + self.own[0].random()
            return self.x[index] + noise, self.y[index]

    dataset, generator = Augmented(x, y), torch.Generator().manual_seed(1)
    dataset.own = [np.random.default_rng(0)]
    sampler = td.WeightedRandomSampler(torch.rand(N), N, generator=generator)

    def states():
        torch_states = [torch.get_rng_state().tolist(), generator.get_state().tolist()]
        numpy_states = [np.random.get_state()[1].tolist(), dataset.own[0].bit_generator.state]
        return random.getstate(), np.random.get_state()[2], torch_states, numpy_states

    before = states()
    objective = sgd.Objective(model, F.cross_entropy, td.DataLoader(dataset, 4, sampler=sampler))
    assert objective.at(objective.theta).loss() == objective.loss()
    assert states() == before


def test_time_first_batches_stay_whole():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    rows = list(torch.randint(5, (7, 4)))

    def collate(samples):
        return (ids := torch.stack(samples, dim=1)), ids

    def loss_fn(logits, ids):
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    objective = sgd.Objective(model, loss_fn, td.DataLoader(rows, 4, collate_fn=collate))
    losses = [loss_fn(model(row[:, None]), row) for row in rows]
    parts = [torch.autograd.grad(loss, model.parameters()) for loss in losses]
    norms = torch.stack([sum(g.square().sum() for g in gradient) for gradient in parts])
    torch.testing.assert_close(objective.gradient_norms().sum(1), norms)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no examples"),
        ((torch.zeros(0, 4), torch.zeros(0)), "no examples"),
        ((torch.zeros(6, 4), torch.zeros(6), torch.zeros(6)), "forward="),
        ((np.zeros((6, 4)), np.zeros(6)), "batches of tensors"),
        (3.5, "Pass a Dataset"),
        ([torch.zeros(6, 4), torch.zeros(6, 4)], "one batch or two"),
        ([(torch.zeros(4), 1)] * 6, "list of examples"),
        ([(torch.zeros(4), torch.ones(4), 1)] * 6, "list of examples"),
    ],
)
def test_bad_data_is_named(problem, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sgd.Objective(problem[0], F.cross_entropy, data)

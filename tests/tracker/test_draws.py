"""Loops that cut their own batches from tensors: fair orders, and ones that are not."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd
from tests.tracker.training import dataset, network

N, B, ODD = 650, 12, 24
ROWS = torch.arange(N)
BLOCKS = ROWS.split(B)
X, Y = dataset(N).tensors
X = torch.cat([4 * X[:ODD], X[ODD:]])


def shuffled(rows):
    return rows[torch.randperm(len(rows))].split(B)


FAIR = {
    "shuffled": lambda: shuffled(ROWS),
    "shuffled, in whole batches": lambda: shuffled(ROWS)[:-1],
    "stored": lambda: BLOCKS,
    "back and forth": lambda: BLOCKS + ROWS.flip(0).split(B),
    "each batch three times": lambda: [rows for rows in BLOCKS for _ in range(3)],
    "with replacement": lambda: [torch.randint(N, (B,))],
    "windows": lambda: [(ROWS[:B] + torch.randint(N, ())) % N],
    "fixed batches at random": lambda: [BLOCKS[torch.randint(len(BLOCKS), ())]],
}
UNFAIR = {
    "held out": (lambda: shuffled(ROWS[ODD:]), "leaves out the same"),
    "first batch skipped": (lambda: BLOCKS[1:], "leaves out the same"),
    "minority repeated": (lambda: shuffled(torch.cat([ROWS, ROWS[:B], ROWS[:B]])), "more often"),
}


def test_a_generators_step_through_the_critic_is_no_second_draw():
    critic, maker = network(), torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(critic.parameters(), 0.02)
    loader = DataLoader(TensorDataset(X, Y), B, shuffle=True)
    with sgd.track(critic, optimizer, F.cross_entropy, loader, callbacks=[]) as tracker:
        for index, (x, y) in enumerate(loader):
            optimizer.zero_grad()
            F.cross_entropy(critic(x), y).backward()
            optimizer.step()
            if index % 3 == 0:
                critic(maker(torch.randn(B, 4))).mean().backward()
    assert not tracker.run.doubts


def marks(epoch, message=None, accumulate=1, pause=None):
    """Whether each record is marked. The run is resumed in a new tracker at step `pause`."""
    torch.manual_seed(0)
    model, state, steps = network(), None, 3 * len(BLOCKS) // accumulate
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    batches = (rows for _ in itertools.count() for rows in epoch())
    options = {"batch_size": B, "callbacks": [], "every": 80}
    with pytest.warns(RuntimeWarning, match=message) if message else nullcontext():
        for count in [pause, steps - pause] if pause else [steps]:
            with sgd.track(model, optimizer, F.cross_entropy, (X, Y), **options) as tracker:
                if state:
                    tracker.load_state_dict(state)
                for _ in range(count):
                    optimizer.zero_grad()
                    for rows in itertools.islice(batches, accumulate):
                        F.cross_entropy(model(X[rows]), Y[rows]).backward()
                    optimizer.step()
                state = tracker.state_dict()
    return {bool(record.get("loop/differs")) for record in tracker.records}


@pytest.mark.parametrize("order", FAIR)
def test_an_order_that_gives_every_example_its_turn_raises_no_alarm(order):
    assert marks(FAIR[order]) == {False}


@pytest.mark.parametrize("order", UNFAIR)
def test_a_few_examples_that_are_left_out_or_repeated_mark_every_record(order):
    assert marks(*UNFAIR[order]) == {True}


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"pause": 40}])
def test_they_also_do_under_accumulation_and_across_a_resume(options):
    assert marks(*UNFAIR["held out"], **options) == {True}

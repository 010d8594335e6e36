"""Measuring leaves the user's objects alone, and they cannot change a measurement."""

import functools
import pickle
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.objective import untouched
from tests.curvature.models import mlp, two_layers
from tests.objective.test_objective import assert_hessian, dense_hessian
from tests.tracker.training import loader, train

LOGGED = []
STRENGTH = 0.5


@pytest.fixture
def data():
    return torch.randn(12, 4), torch.randint(3, (12,))


class Schedule:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def next(self):
        self.calls += 1
        return 1 + self.calls / 10


def scheduled():
    torch.manual_seed(0)
    return two_layers(lambda m, x: m.b(m.a(x * m.schedule.next()).tanh()), schedule=Schedule())


def test_a_helper_object_and_the_weights_end_as_without_us():
    plain, model = scheduled(), scheduled()
    train(plain, torch.optim.SGD(plain.parameters(), 0.1), loader())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, loader(), every=2):
        train(model, optimizer, loader())
    assert model.schedule.calls == plain.schedule.calls == 6
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


class WarmUp(nn.Module):
    calls = 0

    def forward(self, f, y):
        global STRENGTH
        STRENGTH += 1
        WarmUp.calls += 1
        return self.weight() * F.cross_entropy(f, y)

    def weight(self):
        LOGGED.append(1)
        return STRENGTH + self.calls


def test_what_a_class_holds_or_names_is_frozen_too(data, monkeypatch):
    model = mlp()
    objective = sgd.Objective(model, WarmUp(), data, memory=2000)
    monkeypatch.setitem(globals(), "STRENGTH", 9.0)
    assert_hessian(objective, dense_hessian(model, 2.5 * F.cross_entropy(model(data[0]), data[1])))
    assert (STRENGTH, WarmUp.calls, LOGGED) == (9.0, 0, [])


def test_what_a_method_closes_over_is_left_alone(data):
    sizes = []

    class Counting(nn.Linear):
        def forward(self, x):
            sizes.append(len(x))
            return super().forward(x) * len(sizes)

    model = Counting(4, 3)
    objective = sgd.Objective(model, F.cross_entropy, data, memory=2000)
    assert_hessian(objective, dense_hessian(model, F.cross_entropy(model(data[0]), data[1])))
    assert sizes == [12]


def test_every_pass_sees_the_same_state(data):
    model = scheduled()
    objective = sgd.Objective(model, F.cross_entropy, data, memory=2000)
    assert_hessian(objective, dense_hessian(model, F.cross_entropy(model(data[0]), data[1])))


def test_hooks_count_but_do_not_log(data):
    model, seen, box, count = mlp(), [], SimpleNamespace(calls=0), 0

    def log(*_):
        nonlocal count
        count += 1
        box.calls += 1
        LOGGED.append(1)

    model[0].register_forward_hook(log)
    model[0].register_forward_hook(lambda *_, add=seen.append: add(1))
    model[1].register_forward_hook(lambda module, x, y: 3 * y)
    objective = sgd.Objective(model, F.cross_entropy, data)
    sgd.Hessian(objective).top(1)
    assert (count, box.calls, seen, LOGGED) == (0, 0, [], [])
    assert_hessian(objective, dense_hessian(model, F.cross_entropy(model(data[0]), data[1])))
    LOGGED.clear()


def test_a_loss_reads_what_a_hook_kept(data):
    model, kept = mlp(), {}
    model[1].register_forward_hook(lambda module, x, y: kept.update(hidden=y))

    def loss_fn(f, y):
        return F.cross_entropy(f, y) + kept["hidden"].square().mean()

    expected = dense_hessian(model, loss_fn(model(data[0]), data[1]))
    before = kept["hidden"]
    assert_hessian(sgd.Objective(model, loss_fn, data, memory=2000), expected)
    assert kept["hidden"] is before


def test_an_objective_is_frozen_whole(data, monkeypatch):
    model, weight = two_layers(lambda m, x: m.b(m.a(x).tanh()) / m.heat[0], heat=[1.0]), 2.0

    def loss_fn(f, y):
        return weight * STRENGTH * F.cross_entropy(f, y)

    expected = dense_hessian(model, loss_fn(model(data[0]), data[1]))
    objective = sgd.Objective(model, loss_fn, data)
    model.heat[0], model.a, weight = 0.3, nn.Identity(), 7.0
    monkeypatch.setitem(globals(), "STRENGTH", 9.0)
    assert_hessian(objective, expected)


def test_a_used_objective_on_some_parameters_can_be_pickled(data):
    model = mlp()

    def loss_fn(f, y):
        return F.cross_entropy(f, y) + model[2].weight.pow(4).sum()

    expected = dense_hessian(model, loss_fn(model(data[0]), data[1]))[20:, 20:]
    objective = sgd.Objective(model, loss_fn, data, parameters="2")
    sgd.Hessian(objective).top(1)
    nn.init.zeros_(model[0].weight)
    assert_hessian(pickle.loads(pickle.dumps(objective)), expected)


def test_a_value_from_the_users_own_pass_is_refused(data):
    model = mlp()
    penalty = model[0].weight.square().sum()
    with pytest.raises(ValueError, match="your own loop computed"):
        sgd.Objective(model, lambda f, y: F.cross_entropy(f, y) + penalty, data)


def draws():
    return random.random(), np.random.rand(), float(torch.rand((), dtype=torch.float64))


def seed():
    random.seed(3), np.random.seed(3), torch.manual_seed(3)


def test_another_threads_streams_are_never_rewound(data):
    asked, answered, seen = threading.Semaphore(0), threading.Semaphore(0), []

    def other_thread():
        while asked.acquire() and not done:
            seen.append(draws())
            answered.release()

    def forward(m, x):
        asked.release(), answered.acquire()  # the other thread draws in the middle of each pass
        return m.b(F.dropout(m.a(x + sum(draws()) * torch.randn_like(x))))

    model, done = two_layers(forward), False
    seed()
    (thread := threading.Thread(target=other_thread)).start()
    try:
        objective = sgd.Objective(model, F.cross_entropy, data, dropout=True)
        first, second = (objective.at(objective.theta).gradient() for _ in range(2))
        with untouched():
            with torch.random.fork_rng(devices=[]):
                seed()
                seeded = draws()
            assert draws()[2] != seeded[2]
    finally:
        done = True
        asked.release(), thread.join()
    seen.append(draws())
    seed()
    assert len(seen) > 4 and seen == [draws() for _ in seen]
    assert first.equal(second) and seeded == seen[0]


def frozen_below(forward=lambda m, x: m.b(m.a(x).tanh())):
    torch.manual_seed(0)
    model = two_layers(forward)
    model.a.requires_grad_(False)
    return model, torch.optim.SGD(model.b.parameters(), 0.1)


def test_a_run_copies_frozen_weights_once():
    seen = set()

    def forward(m, x):
        note(m.a.weight)
        return m.b(m.a(x).tanh())

    class Note:  # It has a finalizer, and so is shared.
        __call__, __del__ = staticmethod(seen.add), staticmethod(lambda: None)

    note = Note()
    model, optimizer = frozen_below(forward)
    with sgd.track(model, optimizer, F.cross_entropy, loader(), every=2) as tracker:
        train(model, optimizer, loader())
    assert len(tracker.records) == 4
    assert len({weight.data_ptr() for weight in seen if weight.dtype == torch.float32}) == 2


def test_a_refresh_sees_a_hidden_write_and_leaves_earlier_objectives_alone(data):
    (model, _), objectives, expected = frozen_below(), [], []
    keep = [lambda context: objectives.append(context.objective) or {}]
    with sgd.track(model, None, F.cross_entropy, data, batch_size=12, callbacks=keep) as tracker:
        for _ in range(3):
            model.a.weight.data.mul_(2)
            expected.append(F.cross_entropy(model(data[0]), data[1]).detach())
            tracker.measure()
        tracker.close(measure=False)
    torch.testing.assert_close([one.rescaled(1).loss() for one in objectives], expected)


def test_a_pass_that_starts_to_write_to_a_frozen_weight_spoils_no_objective(data):
    def forward(m, x):
        m.a.weight.data.mul_(decay[0])
        return m.b(m.a(x).tanh())

    (model, _), objectives, decay = frozen_below(forward), [], [1.0]
    keep = [lambda context: objectives.append(context.objective) or {}]
    with sgd.track(model, None, F.cross_entropy, data, batch_size=12, callbacks=keep) as tracker:
        for decay[0] in (1.0, 0.5):
            tracker.measure()
        tracker.close(measure=False)
    found, expected = [one.rescaled(1).loss() for one in objectives], []
    for decay[0] in (1.0, 0.5):
        expected.append(F.cross_entropy(model(data[0]), data[1]).detach())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize("place", ["closure", "static method"])
def test_a_cache_of_noise_is_read_and_never_filled(place, size):
    def build():
        @functools.lru_cache(size)
        def projection(rows, *, columns):
            return torch.randn(rows, columns)

        class Projecting(nn.Linear):
            noise = staticmethod(projection)

            def forward(self, x):
                return super().forward(x @ self.noise(4, columns=4))

        torch.manual_seed(0)
        model = Projecting(4, 3)
        if place == "closure":
            model = two_layers(lambda m, x: m.b(m.a(x @ projection(4, columns=4)).tanh()))
        return model, torch.optim.SGD(model.parameters(), 0.1)

    batches = loader()
    plain, optimizer = build()
    train(plain, optimizer, loader())
    model, optimizer = build()
    with sgd.track(model, optimizer, F.cross_entropy, batches, every=3) as tracker:
        train(model, optimizer, batches)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    x, y = batches.dataset.tensors
    expected = F.cross_entropy(plain(x), y).item()
    assert tracker.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-5)


@functools.cache
def fixed_noise():
    return torch.randn(4)


def test_an_objective_with_a_cache_can_be_pickled(data):
    model = two_layers(lambda m, x: m.b(m.a(x + fixed_noise()).tanh()))
    expected = F.cross_entropy(model(data[0]), data[1]).detach()
    objective = pickle.loads(pickle.dumps(sgd.Objective(model, F.cross_entropy, data)))
    torch.testing.assert_close(objective.loss(), expected)


def test_a_data_set_that_caches_its_draws_is_measured_on_those():
    class Cached(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        @functools.cache  # noqa: B019
        def __getitem__(self, index):
            return torch.randn(4), index % 3

    model, batches = nn.Linear(4, 3), torch.utils.data.DataLoader(Cached(), 8, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[], every=4) as tracker:
        train(model, optimizer, batches, 4)
    x, y = torch.utils.data.default_collate([batches.dataset[index] for index in range(32)])
    expected = F.cross_entropy(model(x), y).item()
    assert tracker.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-5)

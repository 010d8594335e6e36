import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

import sgd_dynamics as sgd
from sgd_dynamics.samplers import EpochSampler
from sgd_dynamics.theory import measure_drift, replicas
from tests.theory.quadratics import Quadratics, all_orders, digits_network, relative_error

PROBLEM = Quadratics.random([1.0, 4.0, 9.0], n=4, spread=2.0, slope=1.0)


def two_epochs(name):
    """Every equally likely pair of epochs of four examples."""
    once = all_orders(4)
    if name == "with-replacement":
        return torch.tensor(list(itertools.product(range(4), repeat=8)))
    if name == "random-reshuffle":
        return torch.cat([once.repeat(24, 1), once.repeat_interleave(24, 0)], 1)
    return torch.cat([once, once.flip(1) if name.startswith("flip-flop") else once], 1)


@pytest.mark.parametrize("name", [name for name in sgd.samplers.SAMPLERS if name != "incremental"])
def test_mean_and_spread_match_an_enumeration_of_two_epochs(name):
    ends = PROBLEM.deviations(two_epochs(name), 0.1, 1)
    measured = measure_drift(
        PROBLEM.objective(), lr=0.1, batch_size=1, sampler=name, epochs=2, replicas=4000
    )
    spread = float(ends.var(0, correction=0).sum().sqrt())
    assert (measured.value - ends.mean(0)).norm() < 3 * measured.stderr < 0.1 * spread
    assert measured.spread == pytest.approx(spread, rel=0.05)
    assert measured.paired == (name != "with-replacement")


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 3), (True, 2)])
def test_a_short_last_batch_does_not_bury_the_drift(drop_last, steps):
    problem = Quadratics.random([1.0, 2.0, 3.0], n=5, spread=2.0)
    truth = problem.mean_deviation(1e-4, 2, steps)
    measured = measure_drift(problem.objective(), lr=1e-4, batch_size=2, drop_last=drop_last)
    assert (measured.value - truth).norm() < 3 * measured.stderr < 0.6 * truth.norm()
    assert measured.spread > 1000 * truth.norm()


def test_against_replacement_subtracts_its_mean_which_is_gd_on_a_quadratic():
    measured = measure_drift(
        PROBLEM.objective(), lr=0.1, batch_size=1, against=sgd.WithReplacement, replicas=30000
    )
    truth = PROBLEM.mean_deviation(0.1, 1)
    assert (measured.value - truth).norm() < 3 * measured.stderr < 0.5 * truth.norm()
    assert measured.baseline_spread > measured.spread


def test_a_users_order_is_not_paired_with_its_reverse():
    class FirstStaysFirst(EpochSampler):
        def order(self, epoch):
            generator = torch.Generator().manual_seed(self.seed + epoch)
            return torch.cat([torch.tensor([0]), 1 + torch.randperm(3, generator=generator)])

    measured = measure_drift(PROBLEM.objective(), lr=0.1, batch_size=1, sampler=FirstStaysFirst)
    truth = PROBLEM.deviations(all_orders(4)[:6], 0.1, 1).mean(0)
    assert not measured.paired
    assert (measured.value - truth).norm() < 3 * measured.stderr < 0.2 * truth.norm()


def test_stored_order_equals_the_real_optimizer_in_float64_and_leaves_all_as_it_was():
    model, (x, y) = digits_network(n=50)

    def trained(batches):
        twin = copy.deepcopy(model).double()
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
        for batch in batches * 20:
            optimizer.zero_grad()
            F.cross_entropy(twin(x[batch].double()), y[batch]).backward()
            optimizer.step()
        return parameters_to_vector(twin.parameters()).detach()

    expected = trained(torch.arange(50).split(16)) - trained([torch.arange(50)] * 4)
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    objective = sgd.Objective(model, F.cross_entropy, (x, y))
    with torch.inference_mode():
        measured = measure_drift(objective, lr=0.1, batch_size=16, sampler="incremental", epochs=20)
    assert relative_error(measured.value, expected) < 1e-11
    assert measured.stderr == 0 == measured.spread
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters()) and model.training
    assert torch.equal(torch.get_rng_state(), stream)


def test_blocks_bound_the_replicas_in_memory_and_all_are_counted(monkeypatch):
    sizes, original = [], replicas.Stepper.sgd_epoch

    def recording(stepper, thetas, *rest):
        sizes.append(len(thetas))
        original(stepper, thetas, *rest)

    monkeypatch.setattr(replicas, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(replicas.Stepper, "sgd_epoch", recording)
    measured = measure_drift(PROBLEM.objective(), lr=0.1, batch_size=2, replicas=999)
    assert max(sizes) < 200 and sum(sizes) == measured.replicas == 1000
    assert (measured.value - PROBLEM.mean_deviation(0.1, 2)).norm() < 3 * measured.stderr


def test_the_seed_fixes_the_result():
    first, again, other = (
        measure_drift(PROBLEM.objective(), lr=0.1, batch_size=1, replicas=20, seed=seed).value
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    measure_drift(PROBLEM.objective(), lr=0.1, batch_size=1, replicas=4)
    assert "Replicas" in capsys.readouterr().err
    measure_drift(PROBLEM.objective(), lr=0.1, batch_size=1, replicas=4, progress=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 1}, "replicas"),
        ({"epochs": 0}, "epochs"),
        ({"sampler": "shuffle"}, "random-reshuffle"),
        ({"sampler": 4}, "Expected a sampler"),
        ({"lr": 1e100}, "diverged"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        measure_drift(PROBLEM.objective(), **{"lr": 0.1, "batch_size": 1, **options})


@pytest.mark.parametrize("pair", [True, False])
def test_the_spread_does_not_depend_on_how_far_away_the_baseline_ends(pair, monkeypatch):
    monkeypatch.setattr(replicas, "BLOCK_BYTES", 20_000)
    spread = float(PROBLEM.deviations(all_orders(4), 1e-4, 1).var(0, correction=0).sum().sqrt())
    measured = measure_drift(
        PROBLEM.objective(), lr=1e-4, batch_size=1, against=sgd.WithReplacement, pair=pair
    )
    assert measured.spread == pytest.approx(spread, rel=0.05)


def test_one_replica_is_enough_for_the_stored_order():
    measured = measure_drift(
        PROBLEM.objective(), lr=0.1, batch_size=1, sampler=sgd.Incremental, replicas=1
    )
    assert relative_error(measured.value, PROBLEM.deviations(all_orders(4)[:1], 0.1, 1)[0]) < 1e-12

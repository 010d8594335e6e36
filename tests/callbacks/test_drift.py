import pytest
import torch
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import DriftSize, Regularizer, SaddleOverlap
from tests.theory.quadratics import Point, Quadratics

PROBLEM = Quadratics.random([-2.0, 0.5, 1.0, 3.0], n=40, spread=1.0, slope=0.3)
CALLBACKS = [Regularizer(), DriftSize(), SaddleOverlap()]


def first_record(
    problem,
    batch_size=8,
    examples=None,
    sampler=sgd.RandomReshuffle,
    callbacks=CALLBACKS,
    **options,
):
    model, data = Point(problem.gradients.shape[1]), (problem.hessians, problem.gradients)
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.02, **options})
    tracker = sgd.track(
        model,
        optimizer,
        lambda losses, target: losses.mean(),
        data,
        batch_size=batch_size,
        examples=examples,
        sampler=sampler(len(problem.gradients)),
        forward=lambda model, batch: (model(*batch), batch[1]),
        callbacks=callbacks,
    )
    return tracker.measure()


def assert_within(record, key, expected, precision):
    stderr = record[f"{key}_stderr"]
    assert abs(record[key] - expected) < 3 * stderr + 1e-3 * expected
    assert stderr < precision * expected


@pytest.mark.parametrize("weight_decay", [0.0, 5.0])
def test_values_match_dense_references_with_the_optimizers_weight_decay(weight_decay):
    record = first_record(PROBLEM, weight_decay=weight_decay)
    decayed = Quadratics(PROBLEM.hessians + weight_decay * torch.eye(4), PROBLEM.gradients)
    drift, gd = decayed.formula(0.02, 5), float(decayed.gd(5, 0.02).norm())
    covariance = PROBLEM.gradients.T.cov(correction=0)
    decay = torch.eye(4) - 0.02 * decayed.hessians.mean(0)
    weight = sum((4 - q) * decay.matrix_power(q) for q in range(4)) * 0.02 / 10
    v = torch.linalg.eigh(PROBLEM.hessians.mean(0)).eigenvectors[:, 0]

    assert_within(record, "drift/regularizer", float((weight @ covariance).trace()), 0.05)
    assert_within(record, "drift/length", float(drift.norm()), 0.15)
    assert_within(record, "drift/ratio", float(drift.norm()) / gd, 0.15)
    assert_within(record, "saddle/speed", abs(float(drift @ v)), 0.3)
    assert record["drift/regularizer_small_c"] == pytest.approx(0.02 * float(covariance.trace()))
    assert record["drift/gd_length"] == pytest.approx(gd, rel=1e-3)
    assert record["drift/locality"] == pytest.approx(0.1 * float(PROBLEM.gradients.mean(0).norm()))
    assert record["saddle/eigenvalue"] == pytest.approx(-2)
    u = (PROBLEM.hessians @ v * PROBLEM.gradients).sum(1).mean()
    assert record["saddle/u"] == pytest.approx(abs(float(u)))
    assert not record["drift/outside_theory"]


def test_a_subset_stands_for_the_whole_set_and_its_error_is_counted():
    problem = Quadratics.random([-2.0, 0.5], n=2000, spread=0.0)
    problem.hessians += problem.gradients[:, :1, None] * torch.eye(2)
    record = first_record(problem, batch_size=400, examples=200, lr=0.002)
    length = float(problem.formula(0.002, 5).norm())
    assert_within(record, "drift/length", length, 0.15)
    assert record["drift/length_stderr"] > 0.05 * length


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"momentum": 0.9}, "no momentum"),
        ({"batch_size": 40}, "two or more batches"),
        ({"sampler": sgd.WithReplacement}, "without replacement"),
        ({"sampler": sgd.Incremental}, "shuffled"),
        ({"lr": 0.0}, "rate is 0"),
    ],
)
def test_a_run_that_the_theory_does_not_describe_gets_the_reason(options, reason):
    record = first_record(PROBLEM, **options)
    assert reason in record["drift/note"]
    assert "saddle/u" in record
    assert not {"drift/length", "drift/regularizer", "saddle/speed"} & set(record)


def test_a_relu_network_is_flagged_and_trains_as_it_would_have():
    ends = []
    for callbacks in ([], [DriftSize(max_probes=2)]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 1))
        x, y, loss = torch.randn(8, 3), torch.randn(8, 1), nn.MSELoss()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with sgd.track(
            model, optimizer, loss, (x, y), batch_size=4, callbacks=callbacks
        ) as tracker:
            for batch in torch.randperm(8).split(4):
                optimizer.zero_grad()
                loss(model(x[batch]), y[batch]).backward()
                optimizer.step()
        ends.append(nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(*ends)
    assert [record["drift/outside_theory"] for record in tracker.records] == [1, 1]


def test_the_noise_of_a_subset_does_not_lengthen_the_drift_or_gds_step():
    problem = Quadratics.random(torch.linspace(0.5, 9, 48).tolist(), 1600, spread=0.02, slope=0.1)
    problem.hessians += 0.15 * problem.gradients[:, :1, None] * torch.eye(48)
    problem.hessians += 0.15 * problem.gradients[:, 1:2, None] * torch.eye(48).flip(0)
    length, gd = float(problem.formula(0.02, 5).norm()), float(problem.gd(5, 0.02).norm())
    orders = [torch.randperm(1600) for _ in range(8)]
    shuffled = (Quadratics(problem.hessians[order], problem.gradients[order]) for order in orders)
    records = [first_record(each, 320, 100, callbacks=[DriftSize()]) for each in shuffled]
    # Left in, the noise makes both about a third too long.
    for key, expected in (("drift/length", length), ("drift/gd_length", gd)):
        assert sum(record[key] for record in records) / 8 == pytest.approx(expected, rel=0.15)
        for record in records:
            assert_within(record, key, expected, 0.5)


def test_a_subsets_errors_cover_its_eigenvalue_its_gradient_and_its_vectors_turning():
    problem = Quadratics.random([-1.0, -0.6, 0.5, 3.0], 1600, spread=0.5, slope=3.0)
    values, vectors = torch.linalg.eigh(problem.hessians.mean(0))
    truth = {
        "saddle/eigenvalue": values[0],
        "saddle/u": (problem.hessians @ vectors[:, 0] * problem.gradients).sum(1).mean().abs(),
        "saddle/speed": (problem.formula(0.02, 5) @ vectors[:, 0]).abs(),
        "drift/locality": 0.1 * problem.gradients.mean(0).norm(),
    }
    orders = [torch.randperm(1600) for _ in range(8)]
    shuffled = (Quadratics(problem.hessians[order], problem.gradients[order]) for order in orders)
    records = [first_record(each, 320, 320, callbacks=CALLBACKS[1:]) for each in shuffled]
    for key, value in truth.items():
        scores = torch.tensor([(r[key] - value) / r[f"{key}_stderr"] for r in records])
        assert 0.1 < scores.square().mean().sqrt() < 2, key


def test_the_error_of_gds_step_includes_that_of_the_subsets_hessian():
    """The gradients hardly vary, and the steps end near the minimum at H⁻¹g."""
    problem = Quadratics.random([20.0, 30.0], 1600, spread=10.0, slope=300.0)
    gd, orders = float(problem.gd(5, 0.02).norm()), [torch.randperm(1600) for _ in range(8)]
    for order in orders:
        shuffled = Quadratics(problem.hessians[order], problem.gradients[order])
        record = first_record(shuffled, 320, 100, callbacks=[DriftSize()])
        assert_within(record, "drift/gd_length", gd, 0.1)

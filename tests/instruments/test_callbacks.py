"""The instruments as callbacks, in a real training loop."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.utils import parameters_to_vector

import sgd_dynamics as sgd
from sgd_dynamics import callbacks
from sgd_dynamics.instruments import plot_density_history
from tests.instruments import problem

BATCH = 8


def every_instrument():
    return [
        callbacks.HessianTrace(),
        callbacks.BottomEigenvalue(),
        callbacks.SpectralDensity(),
        callbacks.Diagonal("fisher"),
        callbacks.PerLayer(),
        callbacks.NoiseGeometry(k=2),
        callbacks.GradientTests(),
        callbacks.SignalToNoise(),
        callbacks.TIC(),
        callbacks.Distance(),
        callbacks.Landscape(points=3),
        callbacks.Landscape("update", points=3),
        callbacks.PyHessianEigenvalues(),
    ]


def step(model, optimizer, x, y):
    batch = torch.randperm(len(x))[:BATCH]
    optimizer.zero_grad()
    F.cross_entropy(model(x[batch]), y[batch]).backward()
    optimizer.step()


def attach(model, data, chosen, loss_fn=F.cross_entropy, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"every": 1, "batch_size": BATCH, "callbacks": chosen, **options}
    return optimizer, sgd.track(model, optimizer, loss_fn, data, **options)


def logged(record, key):
    return sgd.Estimate(record[key], record.get(f"{key}_stderr", 0.0))


def test_records_and_pictures(tmp_path):
    model, examples = problem.network(), problem.data(40)
    start = parameters_to_vector(model.parameters()).detach().clone()
    optimizer, tracker = attach(model, examples, every_instrument(), log_dir=tmp_path)
    with tracker:
        step(model, optimizer, *examples)
    record, dense = tracker.records[1], problem.reference(model, *examples)
    update = (parameters_to_vector(model.parameters()).detach() - start).double()
    values = torch.linalg.eigvalsh(dense.Hessian)
    expected = {
        **{f"noise/{name}": value for name, value in problem.noise_values(dense, BATCH, 2).items()},
        "hessian/trace": values.sum(),
        "hessian/lambda_min": values[0],
        "fisher/diagonal_max": dense.Fisher.diagonal().max(),
        "layer_fisher_trace/0": dense.Fisher.diagonal()[:56].sum(),
        "layer_lambda_1/2": torch.linalg.eigvalsh(dense.Hessian[56:, 56:])[-1],
        "distance/from_start": update.norm(),
        "distance/update": update.norm(),
        "landscape/update_slope": dense.gradient @ update,
        "landscape/update_curvature": update @ dense.Hessian @ update,
    }
    for key, value in expected.items():
        problem.assert_within(logged(record, key), float(value))
    assert record["pyhessian/lambda_1"] == pytest.approx(float(values[-1]), rel=0.2)
    assert record["pyhessian/difference"] == pytest.approx(
        record["pyhessian/lambda_1"] / float(values[-1]) - 1, abs=2e-3
    )
    assert max(record["hessian/density_nodes"]) == pytest.approx(float(values[-1]), rel=1e-3)
    assert "distance/update" not in tracker.records[0]

    assert set(EventAccumulator(str(tmp_path)).Reload().Tags()["images"]) == {
        "hessian/density",
        "hessian/density_history",
        "fisher/diagonal",
        "layers/bars",
        "landscape/eigenvector",
        "landscape/update",
    }
    (mesh,) = plot_density_history(sgd.load_run(tmp_path).records).axes[0].collections
    assert mesh.get_array().sum(0).tolist() == pytest.approx([len(values)] * 2, rel=0.01)


def test_training_is_untouched_bit_for_bit():
    first = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3))
    examples, ends = problem.data(48), []
    for chosen in (None, every_instrument()):
        model = copy.deepcopy(first)
        torch.manual_seed(1)
        optimizer, tracker = attach(model, examples, chosen or [], examples=32, every=[])
        if chosen is None:
            tracker.close("interrupted")
        for _ in range(3):
            step(model, optimizer, *examples)
        tracker.close("interrupted")
        ends.append([model.state_dict(), [p.grad for p in model.parameters()], torch.rand(1)])
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert tracker.records[0]["hessian/trace_stderr"] > 0


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_subsets_error_is_honest(reduction):
    model, examples = nn.Linear(6, 3), problem.data(300)
    scale = BATCH if reduction == "sum" else 1
    expected = scale * float(problem.reference(model, *examples).Hessian.trace())
    loss_fn, scores = nn.CrossEntropyLoss(reduction=reduction), []
    for seed in range(12):
        _, tracker = attach(
            model, examples, [callbacks.HessianTrace()], loss_fn, examples=64, seed=seed
        )
        trace = logged(tracker.measure(), "hessian/trace")
        tracker.close("interrupted")
        scores.append((trace.value - expected) / trace.stderr)
    assert 0.5 < torch.tensor(scores).square().mean().sqrt() < 2


def test_too_few_examples_give_an_unknown_error():
    chosen = [callbacks.HessianTrace()]
    _, tracker = attach(problem.network(), problem.data(40), chosen, examples=5, batch_size=5)
    assert math.isnan(tracker.measure()["hessian/trace_stderr"])


def test_distance_survives_a_resume_and_a_thaw():
    model, examples = problem.network(), problem.data(16)
    start = parameters_to_vector(model.parameters()).detach().clone()
    model[0].requires_grad_(False)
    optimizer, tracker = attach(model, examples, [callbacks.Distance()])
    step(model, optimizer, *examples)
    state = tracker.state_dict()
    tracker.close("interrupted")
    optimizer, tracker = attach(model, examples, [callbacks.Distance()])
    tracker.load_state_dict(state)
    model[0].requires_grad_(True)
    tracker.measure()
    step(model, optimizer, *examples)
    moved = (parameters_to_vector(model.parameters()).detach() - start).norm()
    assert tracker.records[-1]["distance/from_start"] == pytest.approx(float(moved))


def test_bad_options_are_refused_at_once():
    with pytest.raises(ValueError, match="'fisher'"):
        callbacks.SpectralDensity("fischer")
    with pytest.raises(ValueError, match="'update'"):
        callbacks.Landscape("gradient")
    with pytest.raises(ValueError, match="SpectralDensity"):
        plot_density_history([{"step": 0}])

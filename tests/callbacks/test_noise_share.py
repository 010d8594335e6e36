"""The noise share on a valley, where the noise lowers each curvature by half a known variance."""

import pytest
import torch
import torch.nn.functional as F

import sgd_dynamics as sgd
from tests.theory.networks import Valley, mean_loss, signs
from tests.tracker.training import dataset, network

LR, CURVATURE = 0.1, 5.0
VARIANCE = LR / (2 * CURVATURE * (2 - LR * CURVATURE))


def records(model, probes=2, steps=0, sampler=sgd.WithReplacement, **options):
    optimizer, data = torch.optim.SGD(model.parameters(), lr=LR, **options), signs(8)
    options = {"batch_size": 2, "sampler": sampler(8), "every": 2, "examples": None}
    callbacks = [sgd.callbacks.NoiseShare(probes)]
    with sgd.track(model, optimizer, mean_loss, data, callbacks=callbacks, **options) as tracker:
        for _ in range(steps):
            optimizer.zero_grad()
            model(data[0][:2]).mean().backward()
            optimizer.step()
    return tracker.records


def test_it_sees_through_the_rattle_and_averages_equal_eigenvalues():
    model = Valley([CURVATURE, CURVATURE, 1.0], [0.001, 0.003, 0.1])
    model.x.data[:2] = 0.004**0.5  # At these very weights the gradient shows no sharpening.
    (record,) = records(model, probes=100)
    assert record["flow/sharpening"] == pytest.approx(LR * 0.002 / CURVATURE, rel=0.01)
    share, error = record["flow/noise_share"], record["flow/noise_share_stderr"]
    assert abs(share - VARIANCE / 2 / 0.002) < 3 * error < share / 2


def test_the_total_adds_up_the_flattening_and_a_falling_sharpness_has_no_share():
    first, second, third = records(Valley([CURVATURE], [-0.01]), steps=4)
    rates = [record["flow/flattening"] for record in (first, second, third)]
    assert first["flow/flattened"] == 0 and "flow/noise_share" not in first
    assert third["flow/flattened"] == pytest.approx(rates[0] + 2 * rates[1] + rates[2])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"momentum": 0.9}, "no momentum"),
        ({"weight_decay": 0.1}, "weight decay"),
        ({"sampler": sgd.ShuffleBuffer}, "uniform shuffle"),
    ],
)
def test_a_run_outside_the_theory_gets_the_reason_and_no_number(options, reason):
    (record,) = records(Valley([CURVATURE], [0.01]), **options)
    assert reason in record["flow/note"] and "flow/flattening" not in record


def test_a_subsets_error_covers_the_slope_of_its_own_eigenvalue():
    model, data = network(), dataset(2048).tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    options = {"batch_size": 32, "sampler": sgd.RandomReshuffle(2048)}
    options["callbacks"] = [sgd.callbacks.NoiseShare(probes=2, settle=2)]
    whole, *subsets = (
        sgd.track(
            model, optimizer, F.cross_entropy, data, examples=m, seed=seed, **options
        ).measure()
        for seed, m in enumerate([None, *[512] * 8])
    )
    key = "flow/sharpening"
    scores = torch.tensor([(r[key] - whole[key]) / r[f"{key}_stderr"] for r in subsets])
    assert 0.3 < scores.square().mean().sqrt() < 2

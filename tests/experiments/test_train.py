from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import sgd_dynamics as sgd
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.checkpoint import load_checkpoint
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.models import build_model
from sgd_dynamics.experiments.train import train
from tests.experiments.runs import NOISY_MODEL, TINY, contents, recorded_steps


@pytest.fixture
def config(tmp_path):
    return TrainConfig(**TINY, width=4, out=tmp_path / "run")


def test_a_run_logs_its_setting_curvature_and_accuracy(config):
    outcome = train(replace(config, sampler="flip-flop-single-shuffle"))

    run = sgd.load_run(config.out)
    assert (outcome.status, outcome.step, run.outcome) == ("finished", 12, "finished")
    assert recorded_steps(config.out) == [0, 5, 10, 12]
    assert (run.setting.n, run.setting.batch_size, run.setting.steps_per_epoch) == (30, 8, 4)
    assert run.setting.scheme == "flip-flop-single-shuffle"
    assert run.config["lr"] == 0.1
    assert all(record["stability/ratio"] > 0 for record in run.records)
    assert run.records[0]["train/loss_stderr"] > 0

    model, data = build_model("mlp", (1, 8, 8), 10, width=4), load_data(config)
    model.load_state_dict(load_checkpoint(config.out)["model"])
    for name, (x, y) in (("train", data.train), ("test", data.test)):
        for scores in (outcome.metrics, run.records[-1]):
            assert scores[f"{name}/loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
            assert scores[f"{name}/accuracy"] == (model(x).argmax(1) == y).sum().item() / 30


def test_by_default_it_measures_at_the_milestones(config):
    train(replace(config, every=None, epochs=5, batch_size=2), callbacks=[])
    steps = recorded_steps(config.out)
    assert len(steps) == 51
    assert {0, 15, 30, 45, 60, 75} <= set(steps)


def test_auto_leaves_the_steps_to_the_tracker(config):
    train(replace(config, every="auto", epochs=7), callbacks=[])
    assert recorded_steps(config.out) == [0, 8, 24, 28]


def test_a_full_batch_run_measures_on_all_examples(config):
    train(replace(config, batch_size="full", sampler="with-replacement"), callbacks=[])
    setting = sgd.load_run(config.out).setting
    assert (setting.scheme, setting.examples, setting.steps_per_epoch) == ("full-batch", 30, 1)


def test_measuring_changes_neither_the_weights_nor_the_callers_random_stream(config, tmp_path):
    config, state = replace(config, model=NOISY_MODEL, width=None), torch.get_rng_state()
    measured = train(config)
    plain = train(replace(config, every="never", out=tmp_path / "plain"))

    torch.testing.assert_close(
        load_checkpoint(measured.out)["model"], load_checkpoint(plain.out)["model"], rtol=0, atol=0
    )
    assert plain.summary is None
    assert plain.metrics == measured.metrics
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("every", [5, "never"])
def test_divergence_stops_the_run_and_is_reported(config, every):
    config = replace(config, lr=1e6, loss="mse", epochs=100, every=every)
    outcome = train(config)
    assert outcome.status == "diverged"
    assert outcome.step < 20
    assert train(replace(config, resume=True)).status == "diverged"
    if every != "never":
        assert sgd.load_run(config.out).outcome == "diverged"


def test_a_loss_that_blows_up_but_stays_finite_is_divergence_too(config):
    outcome = train(replace(config, lr=1e4), callbacks=[])
    assert (outcome.status, outcome.step) == ("diverged", 12)
    assert sgd.load_run(config.out).outcome == "diverged"


@pytest.mark.parametrize("every", [5, "never"])
def test_a_run_is_never_overwritten(config, every):
    train(replace(config, every=every), callbacks=[])
    before = contents(config.out)
    with pytest.raises(FileExistsError, match="--resume"):
        train(config)
    assert contents(config.out) == before


def test_a_failed_set_up_does_not_use_up_the_folder(config):
    with pytest.raises(ZeroDivisionError):
        train(config, callbacks=[lambda context: 1 / 0])
    assert train(config, callbacks=[]).status == "finished"


def test_a_run_without_a_checkpoint_is_not_resumed_over(config):
    train(config, callbacks=[])
    (config.out / "checkpoint.pt").unlink()
    with pytest.raises(FileExistsError, match="no checkpoint"):
        train(replace(config, resume=True))


def test_without_out_each_run_gets_a_new_folder(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [train(replace(config, out=None, every="never")).out for _ in range(2)]
    assert folders == [Path("runs/digits-mlp-1"), Path("runs/digits-mlp-2")]


def test_the_tracker_is_given_each_steps_loss_and_batch(config):
    data, config = load_data(config), replace(config, examples="auto")
    losses = [float(loss) for loss in build_loop(config, data).run(12)]
    train(config, callbacks=[sgd.callbacks.StepProbe()])
    run = sgd.load_run(config.out)
    assert max(run.series("steps/loss_max")[1]) == pytest.approx(max(losses))
    assert run.series("update/batch_ratio")[0]


def test_a_short_run_is_measured_as_often_as_it_announces(config, caplog):
    caplog.set_level("INFO")
    config = replace(config, every=None, examples="auto", epochs=10, batch_size=5)
    train(config, callbacks=[], progress=True)
    steps = recorded_steps(config.out)
    assert len(steps) >= 25
    assert set(range(0, 61, 6)) <= set(steps)
    assert f"Expect {len(steps)} measurements" in caplog.text


@pytest.mark.parametrize("batch_size", [8, "full"])
def test_a_batch_in_parts_is_watched_and_measured_as_a_whole_one(config, batch_size, monkeypatch):
    config = replace(config, batch_size=batch_size, clip=0.1)
    callbacks = [sgd.callbacks.HessianEigenvalues(k=1), sgd.callbacks.BreakEvenDetector()]
    whole = sgd.load_run(train(config, callbacks=callbacks).out)
    monkeypatch.setattr("sgd_dynamics.experiments.train._CHUNK_VALUES", 3 * 64)
    cut = sgd.load_run(train(replace(config, out=config.out / "cut"), callbacks=callbacks).out)
    assert (cut.setting, cut.notes) == (whole.setting, whole.notes)
    assert max(whole.series("steps/clip_factor")[1]) < 1
    for key in ("steps/loss", "steps/clip_factor", "hessian/lambda_1", "stability/threshold"):
        assert cut.series(key)[1] == pytest.approx(whole.series(key)[1], rel=2e-3)

"""Checkpoints of plain loops, against dense matrices and against tracking the same training."""

import argparse
import copy
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file, save_model
from torch import nn

import sgd_dynamics as sgd
from sgd_dynamics.callbacks import BreakEvenDetector, HessianEigenvalues
from sgd_dynamics.checkpoints import finding
from sgd_dynamics.cli import main
from tests.tracker.training import board_steps, dataset, network, steps, train

X, Y = dataset().tensors
BATCHES = list(zip(X.split(8), Y.split(8), strict=True))
EXACT = {"batch_size": 8, "examples": None}
EXACT["callbacks"] = [HessianEigenvalues(k=1), BreakEvenDetector()]


def dense_sharpness(model):
    def loss(flat):
        first, bias, last, shift = flat.split([20, 5, 15, 3])
        hidden = (X.double() @ first.view(5, 4).T + bias).tanh()
        return F.cross_entropy(hidden @ last.view(3, 5).T + shift, Y)

    theta = nn.utils.parameters_to_vector(model.parameters()).detach().double()
    return float(torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, theta))[-1])


def saved_by(save):
    """Train, call `save(model, step)` after three epochs, and return the true values there."""
    model, truth = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in (6, 12, 18):
        train(model, optimizer, BATCHES)
        save(model, step)
        truth.append(dense_sharpness(model))
    return pytest.approx(truth, rel=2e-3)


def plain(folder):
    return lambda model, step: torch.save(model.state_dict(), folder / f"model_{step}.pt")


def measured(sources, model=None, **options):
    model = model or network()
    return sgd.measure_checkpoints(model, F.cross_entropy, (X, Y), sources, **EXACT | options)


def sharpness(run):
    return run.series("hessian/lambda_1")[1]


LAYOUTS = {
    "state dict": lambda m, s, f: torch.save(m.state_dict(), f / f"resnet18_{s}.pth"),
    "by epoch": lambda m, s, f: torch.save(m.state_dict(), f / f"epoch{s // 6}-loss0.25.pt"),
    "safetensors": lambda m, s, f: save_file(m.state_dict(), f / f"step{s}.safetensors"),
    "wrapped": lambda m, s, f: torch.save(
        {
            "model_state_dict": nn.DataParallel(torch.compile(m)).state_dict(),
            "global_step": s,
            "args": argparse.Namespace(out=Path("a"), best=np.float64(1), state=np.arange(3)),
        },
        f / f"{100 - s}.pt",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_dense_values_in_step_order(layout, tmp_path):
    truth = saved_by(lambda model, step: LAYOUTS[layout](model, step, tmp_path))
    model = network()
    before = copy.deepcopy(model.state_dict())
    run = measured(tmp_path, model)
    assert (steps(run), sharpness(run), run.outcome) == ([6, 12, 18], truth, "finished")
    assert "η unknown" in str(run.summary())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def adamw_as_nanogpt_builds_it(model):
    matrices, others = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    return [torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.95))]


def muon_and_adamw(model):
    first, *others = model.parameters()
    return [torch.optim.Muon([first], 0.02), torch.optim.AdamW(others, 0.01)]


@pytest.mark.parametrize("build", [adamw_as_nanogpt_builds_it, muon_and_adamw])
def test_saved_optimizers_give_the_ratio_that_tracking_gave(build, tmp_path):
    model = network()
    optimizers = build(model)
    torch.save({"model": model.state_dict(), "iter_num": 0}, tmp_path / "start.pt")
    with sgd.track(model, optimizers, F.cross_entropy, (X, Y), every=3, **EXACT) as tracker:
        for step, (x, y) in enumerate(BATCHES, start=1):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
            if step % 3 == 0:
                states = [optimizer.state_dict() for optimizer in optimizers]
                saved = {"model": model.state_dict(), "iter_num": step, "optimizer": states}
                torch.save(saved, tmp_path / f"ckpt-{'ab'[step // 6]}.pt")
    torch.save({"model": model.state_dict(), "iter_num": 7}, tmp_path / "weights-only.pt")
    run, (live_steps, live) = measured(tmp_path), tracker.run.series("stability/ratio")
    assert steps(run) == [0, 3, 6, 7] and run.setting.update == "adaptive"
    assert run.series("stability/ratio") == (live_steps, pytest.approx(live, rel=5e-3))


def test_a_given_optimizer_stands_in_only_if_its_limit_needs_no_state(tmp_path):
    truth, model = saved_by(plain(tmp_path)), network()
    run = measured(tmp_path, model, optimizer=torch.optim.SGD(model.parameters(), 2.0))
    assert run.series("stability/ratio")[1] == truth
    adam = torch.optim.Adam(model.parameters())
    train(model, adam, BATCHES)
    assert measured(tmp_path, model, optimizer=adam).series("stability/ratio") == ([], [])


def test_what_is_measured_is_skipped_and_a_late_one_takes_its_place(tmp_path):
    truth, seen = saved_by(plain(tmp_path)), []
    options = {"log_dir": tmp_path / "run", "loggers": [lambda record: seen.append(record["step"])]}
    measured([tmp_path / "model_18.pt", tmp_path / "model_6.pt"], **options)
    (tmp_path / "model_6.pt").unlink()
    (tmp_path / "step18-copy.pt").write_bytes((tmp_path / "model_18.pt").read_bytes())
    measured(tmp_path, **options)
    measured(tmp_path, **options)
    run = sgd.load_run(tmp_path / "run")
    assert (seen, sharpness(run), run.outcome) == ([6, 18, 12], truth, "finished")
    assert board_steps(tmp_path / "run") == [6, 12, 18]
    with pytest.raises(ValueError, match="Step 6 has been measured with other weights"):
        measured({6: tmp_path / "model_12.pt"}, **options)
    assert sharpness(sgd.load_run(tmp_path / "run")) == truth


def test_following_measures_a_file_that_training_overwrites(tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "POLL_SECONDS", 0.01)
    files = []
    truth = saved_by(lambda m, s: files.append({"model": copy.deepcopy(m.state_dict()), "step": s}))

    def write_next(*_, **__):
        if not files:
            raise KeyboardInterrupt
        torch.save(files.pop(0), tmp_path / "ckpt.pt")

    (tmp_path / "ckpt.pt").write_bytes(b"PK half written")
    monkeypatch.setattr("sgd_dynamics.checkpoints.measuring.warnings", Mock(warn=write_next))
    run = measured(tmp_path, follow=True, loggers=[write_next])
    assert sharpness(run) == truth and "skipped" not in str(run.summary())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickled_code_runs_and_what_is_skipped_is_named(tmp_path):
    torch.save({"model": network().state_dict(), "x": Trap(tmp_path / "ran")}, tmp_path / "1.pt")
    torch.save(network(), tmp_path / "2.pt")
    torch.save(Trap(tmp_path / "ran"), tmp_path / "3.pt", _use_new_zipfile_serialization=False)
    torch.save(network().state_dict(), tmp_path / "best.pt")
    with pytest.warns(RuntimeWarning, match="skipped"):
        run = measured(tmp_path)
    assert steps(run) == [1] and not (tmp_path / "ran").exists()
    assert all(name in str(run.summary()) for name in ("2.pt", "3.pt", "best.pt"))


def test_mistakes_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoints in"):
        measured(tmp_path)
    with pytest.raises(FileNotFoundError, match="no checkpoints in"):
        measured(tmp_path / "later", follow=0.01)
    torch.save(network(nn.Linear(5, 5)).state_dict(), tmp_path / "1.pt")
    with pytest.raises(ValueError, match=r"does not fit the model: it lacks 2\.weight"):
        measured(tmp_path)
    torch.save(nn.ModuleDict({"a": network(), "ema": network()}).state_dict(), tmp_path / "1.pt")
    with pytest.raises(ValueError, match="twice"):
        measured(tmp_path)


def test_a_tied_weight_is_saved_once(tmp_path):
    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    save_model(tied(0), str(tmp_path / "model.safetensors"))
    loss = measured(tmp_path, tied(1)).records[0]["probe/loss"]
    assert loss == pytest.approx(F.cross_entropy(tied(0)(X), Y).item())


def test_the_command_repeats_what_train_measured(tmp_path, capsys):
    small = ["--width=3", "--train-size=64", "--epochs=1", "--optimizer=muon", "--examples=all"]
    assert main(["train", *small, "--keep-checkpoints", f"--out={tmp_path}"]) == 0
    assert main(["measure", str(tmp_path)]) == 0
    live, later = sgd.load_run(tmp_path), sgd.load_run(tmp_path / "measured")
    assert steps(later) == [0, 1, 2] and str(later.summary()) in capsys.readouterr().out
    for key in ("hessian/lambda_1", "stability/ratio", "test/accuracy"):
        assert later.series(key)[1] == pytest.approx(live.series(key)[1], rel=5e-3) != []

    file = tmp_path / "checkpoint.pt"
    saved = torch.load(file)
    torch.save(saved | {"options": saved["options"] | {"model": "theirs.py:build"}}, file)
    assert main(["measure", str(file)]) == 2
    assert "if you trust it" in capsys.readouterr().err


def set_up():
    return {"model": network(), "loss_fn": F.cross_entropy, "data": (X, Y), **EXACT}


def test_the_command_takes_a_users_set_up(tmp_path, capsys):
    truth = saved_by(plain(tmp_path))
    assert main(["measure", str(tmp_path)]) == 2
    assert "--setup" in capsys.readouterr().err
    waiting = ["--follow", "--patience=0.01"]
    assert main(["measure", str(tmp_path), f"--setup={__file__}:set_up", *waiting]) == 0
    assert sharpness(sgd.load_run(tmp_path / "measured")) == truth

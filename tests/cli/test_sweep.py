import os
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sgd_dynamics as sgd
from sgd_dynamics.cli import main
from sgd_dynamics.experiments.analysis.groups import find_runs, group_runs
from sgd_dynamics.experiments.checkpoint import load_checkpoint, save_checkpoint
from sgd_dynamics.experiments.sweep import launch
from tests.experiments.runs import contents

TINY = shlex.split("--train-size 16 --batch-size 8 --epochs 1 --every epoch --out grid")
MODELS = """
from torch import nn

def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcomes(folder):
    runs = [sgd.load_run(header.parent) for header in folder.glob("*/run.json")]
    return sorted((run.config["model"], run.config["lr"], run.outcome) for run in runs)


def test_flags_replace_keys_and_a_second_call_retries_only_failures(tmp_path, capsys):
    (tmp_path / "grid.toml").write_text('lr = 5\nmodel = ["later.py:linear", "shallow"]')
    command = ["sweep", "grid.toml", *TINY, "--lr", "0.1", "--jobs", "1"]
    assert main(command) == 3
    assert "1 failed, 1 finished, 0 skipped" in capsys.readouterr().out
    (error,) = tmp_path.glob("grid/*/error.txt")
    assert "later.py" in error.read_text()
    (finished,) = tmp_path.glob("grid/*model=shallow*")
    before = contents(finished)

    (tmp_path / "later.py").write_text(MODELS)
    assert main(command) == 0
    assert "1 finished, 1 skipped" in capsys.readouterr().out
    assert contents(finished) == before
    assert not error.exists()
    expected = [("later.py:linear", 0.1, "finished"), ("shallow", 0.1, "finished")]
    assert outcomes(tmp_path / "grid") == expected


@pytest.fixture
def swept(tmp_path, capsys):
    """A finished sweep of one run on a file: its command, its folder and the file's arrays."""
    x, y = np.random.default_rng(0).normal(size=(16, 2)), np.arange(16) % 2
    arrays = {"x": x, "y": y, "x_test": x, "y_test": y}
    np.savez("a.npz", **arrays)
    command = ["sweep", *TINY, "--data", "a.npz", "--width", "2", "--jobs", "1"]
    assert main(command) == 0
    assert "2 classes: 0, 1" in capsys.readouterr().err
    return command, next(tmp_path.glob("grid/*seed=0")), arrays


def test_a_run_on_other_data_is_neither_reused_nor_pooled(swept, capsys, tmp_path):
    command, run, arrays = swept
    before = contents(run)
    for changed in ("y_test", "x"):
        np.savez("a.npz", **arrays | {changed: arrays[changed][::-1]})
        assert main([*command, "--seed", "0", "1"]) == 2
        assert "have changed" in capsys.readouterr().err
    assert contents(run) == before
    assert main([*command, "--seed", "1"]) == 0
    assert len(group_runs(find_runs(tmp_path / "grid"))) == 2


def test_a_run_is_reused_only_if_it_is_whole(swept, capsys, tmp_path):
    command, run, _ = swept
    file, whole = run / "checkpoint.pt", load_checkpoint(run)
    weight = whole["model"]["1.weight"].numpy().tobytes()
    damages = [
        lambda: file.write_bytes(file.read_bytes()[:-100]),
        lambda: file.write_bytes(file.read_bytes().replace(weight, weight[::-1])),
        file.unlink,
        (run / "records.jsonl").unlink,
    ]
    for number, damage in enumerate(damages, start=1):
        damage()
        assert main(command) == 0
        assert "1 finished, 0 skipped" in capsys.readouterr().out
        torch.testing.assert_close(load_checkpoint(run)["model"], whole["model"])
        assert len(list(tmp_path.glob("grid/.damaged/*/run.json"))) == number
    assert len(find_runs(tmp_path / "grid")) == 1


def test_a_kill_during_the_last_checkpoint_is_made_up_for(tmp_path, monkeypatch, capsys):
    command = ["sweep", *TINY, "--width", "2", "--jobs", "1", "--sort-by-class"]
    with monkeypatch.context() as patch:
        patch.setattr(
            "sgd_dynamics.experiments.train.save_checkpoint",
            lambda out, state: state["status"] == "running" and save_checkpoint(out, state),
        )
        main(command)
    capsys.readouterr()
    assert main(command) == 0
    assert "1 finished, 0 skipped" in capsys.readouterr().out
    assert load_checkpoint(next(tmp_path.glob("grid/*by_class=True*")))["status"] == "finished"


def test_a_killed_worker_loses_no_other_run(tmp_path, capsys, monkeypatch):
    def stand_in(config):
        """Spares each worker the import of torch."""
        if config.seed == 1:
            os._exit(9)
        return SimpleNamespace(out=config.out, status="finished", cause="")

    monkeypatch.setattr(launch, "run_one", stand_in)
    assert main(["sweep", "--seed", "0", "1", "2", "3", "--jobs", "2", "--out", "grid"]) == 3
    printed = capsys.readouterr().out
    assert "seed=1: failed (TerminatedWorkerError" in printed
    assert all(printed.count(f"seed={seed}: finished") == 1 for seed in (0, 2, 3))
    assert (tmp_path / "grid/seed=1/error.txt").exists()


@pytest.mark.skipif(os.name != "posix", reason="submitit needs POSIX signals")
def test_submitit_runs_a_job_with_the_users_parameters(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    setup = ["--executor", "local", "--submitit", "timeout_min=3", "slurm_partition=short"]
    assert main(["sweep", *TINY, "--model", "shallow", *setup]) == 0
    assert outcomes(tmp_path / "grid") == [("shallow", 0.1, "finished")]
    assert list(tmp_path.glob("grid/submitit/*log.out"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to sweep"),
        ("missing.toml", "missing.toml"),
        ("--lr 0.1 -1", "--lr must be a positive number"),
        ("--sampler random-reshuffle shuffle", "sampler 'shuffle'"),
        ("--data digits minst", "Unknown --data 'minst'"),
        ("--lr 0.1 --jobs 0", "--jobs"),
        ("--lr 0.1 --submitit mem_gb=4", "needs --executor"),
        ("--lr 0.1 --executor local --submitit gpu", "KEY=VALUE"),
        ("--lr 0.1 --executor local --submitit partion=a", "partion"),
        ("--lr 0.1 --executor local --submitit nodes=2", "must be 1"),
        ("--lr 0.1 --executor local --submitit slurm_use_srun=maybe", "true or false"),
        ("--lr 0.1 --lr 0.2", "given twice"),
        ("--preset imagenet", "cifar10-resnet"),
        ("--lr 0.1 --device abacus", "Cannot use --device"),
    ],
)
def test_bad_input_is_refused_before_any_run(arguments, message, capsys, tmp_path):
    assert main(["sweep", *arguments.split()]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.rglob("*.pt"))


def test_a_missing_submitit_is_named_with_its_cure(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "submitit", None)
    assert main(["sweep", "--lr", "0.1", "--executor", "slurm"]) == 2
    assert "sgd_dynamics[slurm]" in capsys.readouterr().err

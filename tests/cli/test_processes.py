"""What only a new process can show: quick help, a real kill, and torchrun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sgd_dynamics as sgd
from sgd_dynamics.cli import main
from sgd_dynamics.experiments.checkpoint import load_checkpoint
from sgd_dynamics.run import hold_folder
from tests.experiments.runs import NOISY_MODEL, contents, recorded_steps, steps_in_tensorboard

ROOT = Path(__file__).parents[2]

HELP = """
import contextlib, sys
from sgd_dynamics.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert not {"torch", "matplotlib", "pandas", "sklearn"} & set(sys.modules)
"""

KILLED_AT_STEP_56 = """
import os, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from sgd_dynamics.cli import main
steps = iter(range(1, 57))
register_optimizer_step_post_hook(
    lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 56 else None
)
main(sys.argv[1:])
"""

LEAVES_NO_GROUP = """
import sys, weakref
import torch.distributed as dist
from sgd_dynamics.cli import main
groups, destroy = [], dist.destroy_process_group
dist.destroy_process_group = lambda: (groups.append(weakref.ref(dist.group.WORLD)), destroy())
assert main(sys.argv[1:]) == 0
assert [group() for group in groups] == [None], "its threads would race with the exit"
"""


def python(*arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )


def test_help_loads_nothing_slow():
    result = python("-c", HELP)
    assert result.returncode == 0, result.stderr
    assert "--batch-size" in result.stdout


@pytest.mark.parametrize(
    "start", [["-m", "sgd_dynamics", "train"], ["scripts/train.py"], ["scripts/reproduce.py"]]
)
def test_other_ways_to_start_pass_on_the_exit_code(start):
    result = python(*start, "--no-such-option")
    assert result.returncode == 2
    assert "--no-such-option" in result.stderr


def test_a_folder_that_another_process_holds_is_refused(tmp_path):
    with hold_folder(tmp_path):
        before = contents(tmp_path)
        result = python("-m", "sgd_dynamics", "train", "--resume", "--out", tmp_path)
        assert contents(tmp_path) == before
    (line,) = result.stderr.splitlines()
    assert (result.returncode, str(tmp_path) in line) == (2, True)


def test_resume_after_kill_9_in_mid_epoch(tmp_path):
    # Checkpoints fall on steps 54 and 57, so the record of step 55 is written twice.
    options = "train --train-size 120 --batch-size 4 --epochs 5 --every 55 --examples 16"
    arguments = [*options.split(), "--model", NOISY_MODEL, "--optimizer", "adam", "--out"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert main([*arguments, str(whole)]) == 0

    result = python("-c", KILLED_AT_STEP_56, *arguments, killed)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert (load_checkpoint(killed)["step"], recorded_steps(killed)) == (54, [0, 55])
    assert main([*arguments, str(killed), "--resume"]) == 0

    torch.testing.assert_close(
        load_checkpoint(killed)["model"], load_checkpoint(whole)["model"], rtol=0, atol=0
    )
    assert contents(killed)["records.jsonl"] == contents(whole)["records.jsonl"]
    assert steps_in_tensorboard(killed) == [0, 55, 110, 150]


def test_torchrun_gives_the_numbers_of_one_process(tmp_path):
    # Each epoch ends on a batch of one, which leaves the second process nothing to do.
    options = "train --train-size 33 --batch-size 8 --epochs 2 --every epoch --width 4"
    arguments = [*options.split(), "--optimizer", "momentum", "--out"]
    assert main([*arguments, str(tmp_path / "one")]) == 0

    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launch = f"{torchrun} {rendezvous} --no-python".split()
    result = python(*launch, sys.executable, "-c", LEAVES_NO_GROUP, *arguments, tmp_path / "two")

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("tensorboard --logdir") == 1
    torch.testing.assert_close(
        load_checkpoint(tmp_path / "two")["model"], load_checkpoint(tmp_path / "one")["model"]
    )
    one, two = sgd.load_run(tmp_path / "one"), sgd.load_run(tmp_path / "two")
    assert two.setting == one.setting
    assert steps_in_tensorboard(two.path) == [0, 5, 10]
    measured = ("hessian/lambda_1", "covariance/trace", "stability/break_even", "test/loss")
    for key in (*measured, "steps/loss", "steps/clip_factor"):
        assert two.series(key)[1] == pytest.approx(one.series(key)[1], rel=2e-3)

import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sgd_dynamics.cli import COMMANDS, main
from sgd_dynamics.experiments import reproductions
from sgd_dynamics.experiments.checkpoint import load_checkpoint

TINY = shlex.split("--train-size 30 --batch-size 8 --epochs 2 --every epoch --width 4")
FAILING_MODEL = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        if len(x) > 2:
            {}
        return super().forward(x.flatten(1))
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_overview_lists_every_command(capsys):
    assert main([]) == 0
    overview = capsys.readouterr().out
    assert all(f"\n  {name} " in overview for name in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Choose from: train"),
        ("train --data minst", "Choose from: digits, mnist, fashion-mnist, cifar10, cifar100"),
        ("train --sampler shuffle", "flip-flop-single-shuffle"),
        ("train --model mpl", "Choose from: shallow, mlp"),
        ("train --loss l1", "'mse'"),
        ("train --optimizer lion", "'adamw'"),
        ("train --lr -1", "error: --lr must be a positive number"),
        ("train --batch-size half", "--batch-size"),
        ("train --learning-rate 1", "--learning-rate"),
        ("train --device abacus", "Cannot use --device abacus"),
        ("train --train-size 5000", "only 1,797"),
        ("train --model squeezenet1_0", "--image-size"),
        ("train --model torch.nn:PReLU", "must return a tensor of shape (2, 10)"),
        ("train --weight-decay 1e300", "--weight-decay must be"),
        ("train --width 99999999999999999999", "--width can be at most"),
        ("train --width 1000000", "Lower --width"),
        ("train --epochs 99999999999", "--epochs can be at most"),
        ("train --image-size 16000", "Lower --train-size or --image-size"),
        ("train --clip nan", "--clip must be above 0"),
        ("train --warmup 500", "--warmup counts epochs"),
        ("train --augment crop --padding 8", "--padding 8"),
        ("train --sampler shuffle-buffer-0", "buffer"),
        ("train --sampler block-shuffle-99999999999999999999", "can be at most"),
        ("train --test-data nowhere", "two image folders"),
        ("compare --seeds 1000000000", "--seeds can be at most 1,000"),
        ("compare --augment flip", "--augment"),
        ("reproduce nothing", "Unknown reproduction 'nothing'. Choose from: "),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, capsys, tmp_path):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_train_ends_with_the_verdict_and_a_command_that_can_be_pasted(capsys):
    assert main(["train", *TINY, "--out", "my [b]run's"]) == 0
    printed = capsys.readouterr()
    assert "Proposition 8" in printed.out
    assert "Accuracy: train" in printed.out
    assert shlex.split(printed.out.splitlines()[-1]) == ["tensorboard", "--logdir", "my [b]run's"]
    assert "stability ratio" in printed.err

    assert main(["train", "--resume", "--out", "my [b]run's"]) == 0
    assert capsys.readouterr().out == printed.out


def test_resume_takes_the_saved_options_unless_others_are_given(capsys):
    assert main(["train", *TINY, "--every", "never", "--out", "run"]) == 0
    assert main(["train", "--resume", "--out", "run", "--epochs", "3"]) == 0
    assert "Resuming at step 8 of 12" in capsys.readouterr().err
    assert main(["train", "--resume", "--out", "run", "--batch-size", "32"]) == 2
    assert "--batch-size 8 (now 32)" in capsys.readouterr().err


def test_a_diverged_run_exits_with_1(capsys):
    assert main(["train", *TINY, "--loss", "mse", "--lr", "1e9"]) == 1
    assert "Training diverged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("raise RuntimeError('two\\nlines')", "RuntimeError: two lines"),
        ("raise SystemExit(1)", "called sys.exit(1)"),
        ("torch.empty(2**60, dtype=torch.uint8)", "Out of memory"),
    ],
)
def test_a_failure_in_training_is_one_line_and_not_divergence(statement, message, capsys, tmp_path):
    (tmp_path / "net.py").write_text(FAILING_MODEL.format(statement))
    assert main(["train", "--model", "net.py:Net", "--every", "never"]) == 3
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named_and_loses_nothing(capsys, tmp_path):
    command = ["train", *TINY, "--every", "never", "--resume", "--out", "run"]
    assert main(command) == 0
    (tmp_path / "run/checkpoint.pt.partial").symlink_to("/dev/full")
    assert main([*command, "--epochs", "3"]) == 3
    assert "checkpoint.pt'. Make room on the disk" in capsys.readouterr().err.splitlines()[-1]
    assert main([*command, "--epochs", "3"]) == 0
    assert "Resuming at step 8" in capsys.readouterr().err


def test_flags_replace_a_presets_values(capsys):
    small = "--data digits --train-size 8 --width 1 --epochs 1 --every never --device cpu --out run"
    assert main(["train", "--preset", "cifar10-resnet", *small.split()]) == 0
    assert "10 classes: 0, 1, 2" in capsys.readouterr().err
    options = load_checkpoint("run")["options"]
    expected = {"model": "resnet20", "augment": "crop-flip", "momentum": 0.9, "epochs": 1}
    assert expected.items() <= options.items()


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A package of reproductions that holds one, and a helper."""
    (tmp_path / "my_example.py").write_text('"""One line.\n\nAnd more."""')
    (tmp_path / "_helper.py").touch()
    claim = reproductions.Claim("x[i] grows", "it shrank", np.False_)
    module = SimpleNamespace(run=lambda settings: [claim])
    monkeypatch.setattr(reproductions, "__path__", [str(tmp_path)])
    monkeypatch.setattr(reproductions, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setitem(sys.modules, f"{reproductions.__name__}.my_example", module)


def test_reproduce_lists_prints_and_saves(example, capsys, tmp_path):
    assert main(["reproduce"]) == 0
    assert capsys.readouterr().out == "my-example  One line.\n"

    assert main(["reproduce", "my-example", "--seed", "3"]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "x[i] grows" in line)
    assert "it shrank" in row
    assert "disagrees" in row
    (file,) = tmp_path.glob("runs/reproductions/my-example-*/claims.json")
    saved = json.loads(file.read_text())
    assert saved["claims"][0]["agrees"] is False
    assert saved["settings"]["seed"] == 3

    assert main(["reproduce", "my-example", "--out", str(file.parent)]) == 2
    assert "already holds results" in capsys.readouterr().err

"""What a user gets from the wheel: types for every public name, and a quick `--help`."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_type_hints

import pytest

import sgd_dynamics as sgd
from sgd_dynamics.tracker.options import TrackOptions

ROOT = Path(__file__).parent.parent
MISTAKES = {
    "sgd.Hesian": 'has no attribute "Hesian"',
    "sgd.callbacks.StepProb": 'has no attribute "StepProb"',
    "sgd.track(x, x, x, x, evry=5)": 'Unexpected keyword argument "evry"',
    "sgd.track(x, x, x, x, accuracy='high')": 'Argument "accuracy"',
    "sgd.track(x, x, x, x).summary().evnts": 'has no attribute "evnts"',
    "sgd.measure_checkpoints(x, x, x, x, every=5)": 'Unexpected keyword argument "every"',
    "lightning.DynamicsCallback(x, evry=5)": 'Unexpected keyword argument "evry"',
    "huggingface.DynamicsCallback(evry=5)": 'Unexpected keyword argument "evry"',
    "huggingface.DynamicsCallback(every=5, seed='one')": 'Argument "seed"',
    "sgd.Hessian(x).top(5).valeus": 'has no attribute "valeus"',
}
# Checking the libraries too would take minutes.
MYPY_CONFIG = """
[mypy]
follow_imports = skip
ignore_missing_imports = True
[mypy-sgd_dynamics.*]
follow_imports = silent
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python in a folder of its own, with the installed wheel first on its path."""
    folder = tmp_path_factory.mktemp("wheel")
    source, installed = folder / "source", folder / "installed"
    shutil.copytree(ROOT / "sgd_dynamics", source / "sgd_dynamics")
    for name in ("README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, source)
    (folder / "mypy.ini").write_text(MYPY_CONFIG)

    def run(*arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(installed)},
            capture_output=True,
            text=True,
        )

    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    done = run("-m", "pip", "install", *offline, "--target", installed, source)
    assert done.returncode == 0, done.stderr
    assert str(installed) in run("-c", "import sgd_dynamics; print(sgd_dynamics)").stdout
    return run


def test_mypy_knows_every_name_and_rejects_mistakes(python):
    modules = {"sgd": sgd} | {
        f"sgd.{name}": getattr(sgd, name)
        for name in ("callbacks", "instruments", "stability", "theory")
    }
    names = [f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__]
    lines = [*MISTAKES, "sgd.track(x, x, x, x, every=5)", *(f"reveal_type({n})" for n in names)]
    header = "import typing, sgd_dynamics as sgd; x: typing.Any"
    header += "; from sgd_dynamics import huggingface, lightning"
    report = python("-m", "mypy", "-c", "\n".join([header, *lines])).stdout

    found = re.findall(r"^<string>:(\d+): error: (.*)", report, re.M)
    errors = {lines[int(number) - 2]: message for number, message in found}
    assert errors.keys() == MISTAKES.keys()
    assert [line for line, message in MISTAKES.items() if message not in errors[line]] == []
    types = dict(zip(names, re.findall(r'Revealed type is "(.*)"', report), strict=True))
    assert [name for name in names if types[name] == "Any"] == []
    assert "every:" in types["sgd.track"]


def test_the_options_that_are_passed_on_have_the_types_of_tracks_own():
    own, names = get_type_hints(sgd.track.__init__), inspect.getfullargspec(sgd.track).kwonlyargs
    assert get_type_hints(TrackOptions) == {name: own[name] for name in names}


def test_help_does_not_import_torch(python):
    done = python("-X", "importtime", "-m", "sgd_dynamics", "--help")
    assert done.returncode == 0 and "train" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "sgd_dynamics" in imported and "torch" not in imported

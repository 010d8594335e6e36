"""Runs that release 0.1.0 stored open whole, report and resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import sgd_dynamics as sgd
from sgd_dynamics.cli import main
from tests.run.format_1.make import LAST, SAVED_AT, Job

STORED = Path(__file__).parent / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
KEYS = ("step", "probe/loss", "hessian/lambda_1", "stability/ratio", "covariance/trace")


def copied(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def lines(name):
    return [json.loads(line) for line in (STORED / name / "records.jsonl").read_text().splitlines()]


def values(*records):
    return [record[key] for record in records for key in KEYS]


@pytest.mark.parametrize("name", ["tracked", "trained"])
def test_it_opens_whole_and_keeps_its_events(name, tmp_path, capsys):
    folder = copied(name, tmp_path)
    run, header = sgd.load_run(folder), json.loads((folder / "run.json").read_text())
    assert run.records == lines(name)
    assert (run.config, run.notes, run.outcome) == (header["config"], header["notes"], "finished")
    assert header["setting"].items() <= vars(run.setting).items()
    assert [run.summary().events, run.summary().status] == EXPECTED[name]
    assert main(["report", str(folder)]) == 0
    assert str(run.summary()) in capsys.readouterr().out


def test_a_saved_tracker_goes_on_measuring_what_it_began_with(tmp_path):
    folder = copied("tracked", tmp_path)
    job = Job(folder)
    for part, state in zip(job.parts, torch.load(folder / "state.pt"), strict=True):
        part.load_state_dict(state)
    job.train_to(LAST)
    job.tracker.close()
    run, released = sgd.load_run(folder), lines("tracked")
    kept = sum(record["step"] <= SAVED_AT for record in released)
    assert run.records[:kept] == released[:kept]
    assert values(*run.records) == pytest.approx(values(*released), rel=5e-3)
    assert run.summary().events == EXPECTED["tracked"][0]


def test_train_resumes_from_its_checkpoint(tmp_path):
    folder = copied("trained", tmp_path)
    assert main(["train", "--resume", "--epochs=3", f"--out={folder}"]) == 0
    *earlier, last = sgd.load_run(folder).records
    assert earlier == lines("trained")
    assert values(last) == pytest.approx(values(EXPECTED["after a third epoch"]), rel=5e-3)

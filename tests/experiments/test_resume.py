import re
import shutil
from dataclasses import replace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import sgd_dynamics as sgd
from sgd_dynamics.experiments.checkpoint import load_checkpoint, save_checkpoint
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import load_data
from sgd_dynamics.experiments.train import train
from tests.experiments.runs import (
    NOISY_MODEL,
    TINY,
    contents,
    recorded_steps,
    steps_in_tensorboard,
)

CONFIG = TrainConfig(**TINY, model=NOISY_MODEL, optimizer="momentum", schedule="cosine")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A whole run, and its folder as a kill just before each checkpoint would leave it."""
    root, snapshots = tmp_path_factory.mktemp("unbroken"), []

    def snapshot_and_save(folder, state):
        snapshots.append(shutil.copytree(folder, root / f"killed-{len(snapshots)}"))
        save_checkpoint(folder, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sgd_dynamics.experiments.train.save_checkpoint", snapshot_and_save)
        outcome = train(replace(CONFIG, out=root / "whole"))
    return outcome, snapshots


def assert_same_run(resumed, whole):
    assert (resumed.status, resumed.metrics) == ("finished", whole.metrics)
    torch.testing.assert_close(
        load_checkpoint(resumed.out)["model"], load_checkpoint(whole.out)["model"], rtol=0, atol=0
    )
    assert contents(resumed.out)["records.jsonl"] == contents(whole.out)["records.jsonl"]
    assert steps_in_tensorboard(resumed.out) == [0, 5, 10, 12]
    verdicts = (re.sub(r"\d+%\s+of\s+the\s+time", "", str(o.summary)) for o in (resumed, whole))
    assert len(set(verdicts)) == 1
    assert sgd.load_run(resumed.out).outcome == "finished"


@pytest.mark.parametrize("step", [0, 1, 5, 7, 12])
def test_resuming_after_a_kill_gives_the_unbroken_run(unbroken, step):
    whole, snapshots = unbroken
    (snapshots[step] / "checkpoint.pt.partial").write_bytes(b"half a checkpoint")
    if step:
        with (snapshots[step] / "records.jsonl").open("a") as records:
            records.write('{"step": 9')
    assert_same_run(train(replace(CONFIG, out=snapshots[step], resume=True)), whole)


def test_ctrl_c_keeps_the_records_and_can_be_resumed(unbroken, tmp_path):
    steps = iter(range(1, 100))

    def press_ctrl_c(*_):
        if next(steps) == 7:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(press_ctrl_c):
        outcome = train(replace(CONFIG, out=tmp_path))

    assert outcome.status == sgd.load_run(tmp_path).outcome == "interrupted"
    assert recorded_steps(tmp_path) == [0, 5]
    assert_same_run(train(replace(CONFIG, out=tmp_path, resume=True)), unbroken[0])


def test_resuming_a_finished_run_changes_nothing(unbroken):
    whole, _ = unbroken
    before = contents(whole.out)
    assert_same_run(train(replace(CONFIG, out=whole.out, resume=True)), whole)
    assert contents(whole.out) == before


def test_a_run_at_a_constant_rate_can_be_lengthened(tmp_path):
    config = TrainConfig(**TINY, width=4, resume=True, out=tmp_path / "long")
    whole = train(config, callbacks=[])
    train(replace(config, epochs=2, out=tmp_path / "short"), callbacks=[])
    assert_same_run(train(replace(config, out=tmp_path / "short"), callbacks=[]), whole)


def test_other_options_or_data_are_refused(unbroken):
    config = replace(CONFIG, out=unbroken[0].out, resume=True)
    with pytest.raises(ValueError, match=r"--epochs 3 \(now 4\), --lr 0.01 \(now 0.5\)"):
        train(replace(config, lr=0.5, epochs=4))
    with pytest.raises(ValueError, match="have changed"):
        train(config, data=load_data(replace(config, subset="first")))


def test_an_edited_model_is_refused_and_a_comment_is_no_edit(tmp_path):
    source = "from torch.nn import *\nnet = lambda: Sequential(Flatten(), Tanh(), LazyLinear(10))"
    (file := tmp_path / "mine.py").write_text(source)
    options = TINY | {"every": "never", "epochs": 1}
    config = TrainConfig(**options, model=f"{file}:net", out=tmp_path / "run", resume=True)
    train(config)
    file.write_text(f"# A comment\n{source}")
    assert train(config).status == "finished"
    file.write_text(source.replace("Tanh", "ReLU"))
    with pytest.raises(ValueError, match="net has changed"):
        train(config)


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path):
    save_checkpoint(tmp_path, {"step": 1})
    with pytest.raises(TypeError, match="pickle"):
        save_checkpoint(tmp_path, {"step": 2, "unsavable": (step for step in ())})
    assert load_checkpoint(tmp_path)["step"] == 1


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_checkpoints_that_hold_code_or_are_damaged_are_refused(tmp_path):
    save_checkpoint(tmp_path, {"model": RunsCode(str(tmp_path / "ran"))})
    (tmp_path / "cut.pt").write_bytes((tmp_path / "checkpoint.pt").read_bytes()[:300])
    (tmp_path / "empty.pt").touch()
    torch.save({"weight": torch.ones(1)}, tmp_path / "foreign.pt")
    for name in ("checkpoint.pt", "cut.pt", "empty.pt", "foreign.pt"):
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            load_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()

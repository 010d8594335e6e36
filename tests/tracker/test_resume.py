import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.tensorboard import SummaryWriter

import sgd_dynamics as sgd
from tests.tracker.training import board, board_steps, loader, network, steps, tracked, train

BATCHES = [batch for _ in range(2) for batch in loader()]


class Job:
    def __init__(self, log_dir, kind=torch.optim.SGD, **options):
        self.model = network()
        self.optimizer = kind(self.model.parameters(), 1.0)
        options = {"every": 4, "examples": 16, "log_dir": log_dir, **options}
        self.tracker = sgd.track(self.model, self.optimizer, F.cross_entropy, loader(), **options)
        self.parts = self.model, self.optimizer, self.tracker

    def train_to(self, last):
        for step in range(self.tracker.step, last):
            # NumPy's floats, which schedules often give, are not among those of weights_only.
            self.optimizer.param_groups[0]["lr"] = np.float64(1 / (1 + step / 10))
            train(self.model, self.optimizer, [BATCHES[step]])
            self.optimizer.param_groups[0]["lr"] = 0.0
        return self

    def save(self):
        file = io.BytesIO()
        torch.save([part.state_dict() for part in self.parts], file)
        return file.getvalue()

    def load(self, saved):
        states = torch.load(io.BytesIO(saved), weights_only=True)
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)
        return self


@pytest.mark.parametrize(
    ("saved_at", "kind"),
    [(0, torch.optim.SGD), (4, torch.optim.SGD), (6, torch.optim.Adam), (11, torch.optim.SGD)],
)
def test_a_resumed_run_equals_an_unbroken_one(saved_at, kind, tmp_path):
    unbroken = Job(None, kind).train_to(11).tracker
    unbroken.close()
    killed = Job(tmp_path, kind).train_to(saved_at)
    saved = killed.save()
    killed.train_to(12)
    with (tmp_path / "records.jsonl").open("a") as file:
        file.write('{"step": 1')

    resumed = Job(tmp_path, kind).load(saved).train_to(11).tracker
    resumed.close()
    assert resumed.records == sgd.load_run(tmp_path).records == unbroken.records
    assert resumed.run.watched == sgd.load_run(tmp_path).watched == unbroken.run.watched
    resumed.run.seconds = unbroken.run.seconds
    assert str(resumed.summary()) == str(unbroken.summary())
    assert board_steps(tmp_path) == [0, 4, 8, 11]
    assert len(board(tmp_path)["custom_scalars__config__"]) == 1


def test_a_closed_run_goes_on_as_if_it_had_never_closed(tmp_path):
    first = Job(tmp_path / "a", callbacks=[]).train_to(6)
    first.tracker.close()
    saved = first.save()
    for folder in (tmp_path / "a", tmp_path / "b"):
        Job(folder, callbacks=[]).load(saved).train_to(9).tracker.close()
        assert steps(sgd.load_run(folder)) == board_steps(folder) == [0, 4, 8, 9]
        assert board_steps(folder, "verdict/text_summary") == [9]


def test_a_folder_that_holds_a_run_is_refused_and_kept(tmp_path):
    tracked(log_dir=tmp_path / "closed", callbacks=[])
    saved = Job(tmp_path / "other", callbacks=[]).train_to(2).save()
    Job(tmp_path / "resumable", callbacks=[]).train_to(2).save()
    before = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    with pytest.raises(FileExistsError, match="already holds a run"):
        Job(tmp_path / "closed")
    with pytest.raises(FileExistsError):
        tracked(log_dir=tmp_path / "resumable")
    with pytest.raises(FileExistsError):
        Job(tmp_path / "resumable").load(saved)
    assert {file: file.read_bytes() for file in tmp_path.glob("*/*")} == before


def test_a_state_must_fit_and_come_first():
    saved = Job(None, callbacks=[]).train_to(1).save()
    with pytest.raises(ValueError, match="examples = 16, but this tracker has 24"):
        Job(None, examples=24).load(saved)
    with pytest.raises(RuntimeError, match="before the first step"):
        Job(None, callbacks=[]).train_to(1).load(saved)


def test_the_users_own_scalars_in_the_folder_survive_a_resume(tmp_path):
    killed = Job(tmp_path, callbacks=[]).train_to(2)
    saved = killed.save()
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("mine", 1.0, 7)
    killed.train_to(9)
    Job(tmp_path, callbacks=[]).load(saved).train_to(5).tracker.close()
    assert board_steps(tmp_path, "mine") == [7]
    assert board_steps(tmp_path / "dynamics") == [0, 4, 5]
    seconds = {file.name.split(".")[3] for file in (tmp_path / "dynamics").iterdir()}
    assert len(seconds) == 2, "TensorBoard reads the files in the order of their names."


def test_measuring_twice_at_one_step_keeps_the_later_values(tmp_path):
    job = Job(tmp_path, callbacks=[]).train_to(4)
    earlier = job.tracker.records[-1]
    job.model[-1].weight.data.zero_()
    later = job.tracker.measure()
    assert later != earlier and sgd.load_run(tmp_path).records[-1] == later
    assert steps(sgd.load_run(tmp_path)) == board_steps(tmp_path) == [0, 4]

"""A mistake in the set-up fails early with its cause; a later failure never stops training."""

import errno
import math
from argparse import Namespace
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, WeightedRandomSampler

import sgd_dynamics as sgd
from sgd_dynamics.run import folder
from tests.tracker.training import board_steps, dataset, loader, network, steps, tracked, train


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"every": 2.5}, "every must be"),
        ({"every": "step"}, "every must be"),
        ({"every": [-1]}, "every must be"),
        ({"examples": 0}, "number of examples"),
        ({"config": 3}, "dict of hyperparameters"),
        ({"accumulate": 0}, "accumulate"),
        ({"callbacks": [sgd.callbacks.FisherTrace]}, "an instance"),
        ({"callbacks": sgd.callbacks.FisherTrace()}, "must be a list"),
        ({"callbacks": [lambda context: 3]}, "dict of values"),
        ({"callbacks": [lambda context: {"step": 3}]}, "other than"),
        ({"callbacks": [lambda context: {"a": {}}]}, "Cannot record 'a'"),
        ({"batches": dataset()}, "Pass batch_size="),
        ({"parameters": "missing"}, "matches no trainable parameter"),
        ({"forward": lambda model, batch: model(batch[0])}, "must return a pair"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        tracked(log_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_arguments_of_the_wrong_kind_are_named_at_once(tmp_path):
    model, file = network(), tmp_path / "notes.txt"
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(TypeError, match=r"not SGD\. The order is"):
        sgd.track(optimizer, model, F.cross_entropy, loader())
    with pytest.raises(TypeError, match=r"not DataLoader\. The order is"):
        sgd.track(model, optimizer, loader(), F.cross_entropy)
    with pytest.raises(TypeError, match=r"instance: CrossEntropyLoss\(\)"):
        sgd.track(model, optimizer, torch.nn.CrossEntropyLoss, loader())
    file.touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        sgd.track(model, optimizer, F.cross_entropy, loader(), log_dir=file)


@pytest.mark.parametrize("config", [Namespace(width=5), make_dataclass("Options", ["width"])(5)])
def test_options_come_in_the_forms_that_scripts_have_them(config):
    run = tracked(callbacks=[], config=config, examples=np.int64(16), batch_size=np.int64(8)).run
    assert (run.config, run.setting.examples, run.notes) == ({"width": 5}, 16, [])


@pytest.mark.parametrize(
    ("options", "caveat"),
    [
        ({"epochs": 0}, "The optimizer took no step"),
        ({"batch_size": 4}, "k steps of b examples make 24, not the n"),
        (
            {"batches": DataLoader(dataset(), 8, sampler=WeightedRandomSampler([1] * 48, 48))},
            "independent draws from the sampler",
        ),
    ],
)
def test_a_doubtful_set_up_shows_in_the_verdict(options, caveat):
    assert caveat in str(tracked(callbacks=[], **options).summary())
    assert caveat not in str(tracked(callbacks=[], batches=loader(batch_size=10)).summary())


def test_the_optimizer_of_another_model_is_refused():
    optimizer = torch.optim.SGD(network().parameters())
    with pytest.raises(ValueError, match="none of the measured parameters"):
        sgd.track(network(), optimizer, F.cross_entropy, loader()).measure()


@pytest.mark.parametrize(
    ("wrapper", "name"), [("FullyShardedDataParallel", "FSDP"), ("DeepSpeedEngine", "DeepSpeed")]
)
def test_sharded_models_are_refused_by_name(wrapper, name):
    model = type(wrapper, (torch.nn.Sequential,), {})(network())
    with pytest.raises(ValueError, match=name):
        sgd.track(model, torch.optim.SGD(model.parameters()), F.cross_entropy, loader())


def test_a_later_failure_is_recorded_and_the_other_callbacks_go_on(tmp_path):
    def hungry(context):
        if context.step in (2, 4):
            raise torch.OutOfMemoryError("no room\nfor this")
        return {"fed": True}

    with pytest.warns(RuntimeWarning, match="hungry failed"):
        tracker = tracked(every=2, log_dir=tmp_path, callbacks=[hungry, lambda _: {"other": 1}])
    run = sgd.load_run(tmp_path)
    assert run.records == tracker.records
    assert run.series("fed")[0] == [0, 6] and run.series("other")[0] == [0, 2, 4, 6]
    assert "1 later measurement, hungry failed: OutOfMemoryError: no room" in str(run.summary())


def test_a_later_failure_of_the_whole_measurement_is_recorded():
    model, broken = network(), []

    def loss_fn(output, target):
        if broken:
            raise MemoryError
        return F.cross_entropy(output, target)

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = sgd.track(model, optimizer, loss_fn, loader(), every=6, callbacks=[])
    train(model, optimizer, loader())
    broken.append(True)
    with pytest.warns(RuntimeWarning):
        train(model, optimizer, loader())
    assert tracker.records[-1]["error/measurement"].startswith("MemoryError")


def test_a_diverged_run_is_reported_as_diverged(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, loader(), every=6, log_dir=tmp_path):
        train(model, optimizer, loader())
        train(model, optimizer, loader(), loss_fn=lambda output, _: output.sum() * math.inf)
    run = sgd.load_run(tmp_path)
    assert run.outcome == "diverged" and "DIVERGED" in str(run.summary())
    assert math.isnan(run.records[-1]["probe/loss"])
    assert "NaN" not in (tmp_path / "records.jsonl").read_text()


def test_an_interrupt_inside_a_measurement_keeps_the_records_before_it(tmp_path):
    def impatient(context):
        if context.step == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tracked(every=2, log_dir=tmp_path, callbacks=[impatient])
    run = sgd.load_run(tmp_path)
    assert (run.outcome, steps(run)) == ("interrupted", [0, 2])


def test_what_a_full_disk_lost_is_written_once_there_is_room(tmp_path, monkeypatch):
    append = folder.append_record

    def full_at_step_2(path, record):
        if record["step"] != 2:
            return append(path, record)
        with (path / folder.RECORDS).open("a") as file:
            file.write('{"step": 2, "ep')
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "append_record", full_at_step_2)
    with pytest.warns(RuntimeWarning, match="No space left"):
        tracker = tracked(every=2, log_dir=tmp_path, callbacks=[])
    run = sgd.load_run(tmp_path)
    assert run.records == tracker.records
    assert steps(run) == board_steps(tmp_path) == [0, 2, 4, 6]
    assert "No space left on device" in str(run.summary())


def test_a_log_dir_that_cannot_be_made_fails_at_the_first_measurement(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        tracked(log_dir=tmp_path / "file" / "run", callbacks=[])

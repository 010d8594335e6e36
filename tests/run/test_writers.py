"""One writer to a folder, and all that it stores beside the records."""

import json
import math
import subprocess
import sys
from argparse import Namespace
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import sgd_dynamics as sgd
from sgd_dynamics.run import FolderInUse, Run, Spike
from sgd_dynamics.run.writer import RunWriter
from sgd_dynamics.stability import Setting
from tests.tracker.training import board, board_steps, loader, network, steps, tracked, train

# It loads the one file, since importing the package would take seconds.
HOLDER = """
import runpy, sys
with runpy.run_path(sys.argv[1])["hold_folder"](sys.argv[2]):
    print("held", flush=True)
    sys.stdin.read()
"""


def holder(folder):
    command = [sys.executable, "-c", HOLDER, sgd.run.lock.__file__, str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes)


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    with holder(tmp_path) as first:
        assert first.stdout.readline() == "held\n"
        with pytest.raises(FolderInUse, match="Another process is writing"):
            tracked(log_dir=tmp_path, callbacks=[])
        assert not sgd.run.holds_run(tmp_path)
        first.kill()
    assert steps(tracked(log_dir=tmp_path, every=6, callbacks=[]).run) == [0, 6]


def test_a_tracker_holds_its_folder_until_it_closes(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(
        model, optimizer, F.cross_entropy, loader(), log_dir=tmp_path, callbacks=[]
    ) as t:
        train(model, optimizer, loader())
        assert "Another process is writing" in holder(tmp_path).communicate("")[1]
    t.state_dict()
    assert holder(tmp_path).communicate("")[0] == "held\n"


@dataclass
class Options:
    clip: float = math.inf


def test_any_config_is_stored_as_valid_json(tmp_path):
    config = {(1, 2): math.nan, np.int64(3): np.float32(0.5), "3": Options(), "a": Namespace(b={1})}
    config["itself"] = config
    tracked(log_dir=tmp_path, callbacks=[], config=config)
    stored = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)["config"]
    assert stored == {
        "[1, 2]": "nan",
        "3": 0.5,
        "3'": {"clip": "inf"},
        "a": {"b": "{1}"},
        "itself": "...",
    }


def made_up(path, rates):
    setting = Setting(100, 10, 10, 100, "random-reshuffle", False, "SGD", "plain")
    run, writer = Run(setting, path=path), RunWriter(path)
    for index, lr in enumerate(rates):
        run.watched += [{"step": 10 * index - 5, "steps/lr_max": lr}] * bool(index)
        values = {"lr": lr, "probe/loss": 1.0, "hessian/lambda_1": 2.0}
        run.records.append({"step": 10 * index, "epoch": index, **values})
        writer.write(run, {}, "id", True)
    return run, writer


@pytest.mark.parametrize(("rates", "closed"), [([0, 0.1, 0.3, 0.2], False), ([0, 0.3], True)])
def test_hyperparameters_have_the_rate_after_a_warm_up(rates, closed, tmp_path):
    run, writer = made_up(tmp_path, rates)
    writer.finish(run, 10) if closed else writer.release()
    content = EventAccumulator(str(tmp_path)).Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert start.hparams["lr"].number_value == 0.3
    assert ("overview/sharpness" in board(tmp_path)) == closed


def test_what_was_watched_is_stored_and_cut_back_on_resuming(tmp_path):
    run, first = made_up(tmp_path, [0.1] * 4)
    spikes = [Spike(3, "loss", 1.0, math.inf, 0.1, 0.1)]
    state = run.state_dict() | {"records": run.records[:2], "watched": run.watched[:2]}
    resumed = run.restored(state | {"alerts": {"order": "Shuffle."}, "doubts": ["Hm."]})
    resumed.spikes, second = spikes, RunWriter(tmp_path)
    second.claim("id", resumed)
    second.write(resumed, {}, "id", True)
    second.release()
    with pytest.raises(FolderInUse, match="newer tracker"):
        first.write(run, {}, "id", True)
    assert sgd.load_run(tmp_path) == resumed
    assert board_steps(tmp_path, "steps/lr_max") == [5, 15]
    json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata
from torch.utils.tensorboard import SummaryWriter

import sgd_dynamics as sgd
from sgd_dynamics import plotting
from tests.tracker.training import board, board_steps, loader, network, steps, tracked, train


def every_kind_of_value(context):
    return {
        "mine/flag": np.bool_(True),
        "mine/tensor": torch.ones(1),
        "mine/estimate": sgd.Estimate(2, 0.5),
        "mine/array": np.array([[1, np.inf], [3, 4]]),
        "mine/text": "*plain* <b>",
        "mine/nothing": None,
        "mine/picture": plotting.figure(panel=(1, 1))[0] if context.step else None,
    }


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    return tracked(
        every=3,
        lr=2.0,
        examples=32,
        log_dir=tmp_path_factory.mktemp("run"),
        config={"model": {"widths": (5, 3)}, "data": Path("here"), "seed": None},
        callbacks=[*sgd.callbacks.defaults(), every_kind_of_value],
    )


def test_a_loaded_run_is_the_trackers(tracker):
    run = sgd.load_run(tracker.run.path)
    assert run == tracker.run and run.outcome == "finished"
    assert str(run.summary()) == str(tracker.summary())
    assert {key: value for key, value in run.records[-1].items() if "mine/" in key} == {
        "mine/flag": 1.0,
        "mine/tensor": 1.0,
        "mine/estimate": 2.0,
        "mine/estimate_stderr": 0.5,
        "mine/array": [[1.0, math.nan], [3.0, 4.0]],
        "mine/text": "*plain* <b>",
    }


def test_tensorboard_has_every_number_the_picture_and_the_verdict(tracker):
    events = board(tracker.run.path)
    for key in tracker.records[-1].keys() - {"mine/array", "mine/text", "step"}:
        shown = (
            [event.step for event in events[key]],
            [event.tensor_proto.float_val[0] for event in events[key]],
        )
        measured_steps, values = tracker.run.series(key)
        assert shown == (measured_steps, pytest.approx(values))
    assert [event.step for event in events["mine/picture"]] == [3, 6]
    (verdict,) = events["verdict/text_summary"]
    lines = verdict.tensor_proto.string_val[0].decode().splitlines()
    assert lines == [f"    {line}" for line in str(tracker.summary()).splitlines()]
    assert not [path for path in tracker.run.path.iterdir() if path.is_dir()]


def test_the_first_chart_draws_the_eigenvalues_against_the_thresholds(tracker):
    events = board(tracker.run.path)
    layout = Layout.FromString(events["custom_scalars__config__"][0].tensor_proto.string_val[0])
    charts = [chart.multiline.tag for category in layout.category for chart in category.chart]
    drawn = [[[tag for tag in events if re.match(p, tag)] for p in chart] for chart in charts]
    assert drawn[0] == [
        ["hessian/lambda_1"],
        ["hessian/lambda_2"],
        ["stability/inverse_lr"],
        ["prop8/threshold"],
        ["stability/threshold"],
    ]
    assert all(tags for chart in drawn for tags in chart)


def test_hyperparameters(tracker):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    content = EventAccumulator(str(tracker.run.path)).Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert start.hparams["batch_size"].number_value == 8
    assert start.hparams["lr"].number_value == 2
    assert start.hparams["model.widths"].string_value == "[5, 3]"


def test_every_default_key_is_in_the_docs(tracker):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with sgd.track(model, optimizer, F.cross_entropy, loader()) as adaptive:
        train(model, optimizer, loader())
    page = (Path(__file__).parents[2] / "docs" / "logged-keys.md").read_text(encoding="utf-8")
    first_cells = "".join(line.split("|")[1] for line in page.splitlines() if line.startswith("|"))
    logged = {
        re.sub(r"lambda_\d+", "lambda_i", key.removeprefix("verified/").removesuffix("_stderr"))
        for record in tracker.records + adaptive.records
        for key in record
        if not key.startswith("mine/") and key != "verified/examples"
    }
    assert logged <= set(re.findall("`(.+?)`", first_cells))


def test_a_run_can_be_read_while_it_goes_and_when_cut_anywhere(tmp_path):
    seen = []

    def peek(context):
        if context.step:
            run = sgd.load_run(tmp_path)
            seen.append((run.outcome, steps(run), board_steps(tmp_path)))

    tracker = tracked(every=3, log_dir=tmp_path, callbacks=[peek])
    assert seen == [("running", [0], [0]), ("running", [0, 3], [0, 3])]
    whole = (tmp_path / "records.jsonl").read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / "records.jsonl").write_bytes(whole[:length])
        run = sgd.load_run(tmp_path)
        assert run.records == tracker.records[: whole[:length].count(b"\n")]
        assert str(run.summary())


def test_what_is_not_a_readable_run_is_named(tmp_path):
    folder = tracked(every=3, log_dir=tmp_path / "run", callbacks=[]).run.path
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*run"):
        sgd.load_run(tmp_path)
    (folder / "records.jsonl").write_text('{"step": 0}\noops\n{"step": 2}\n')
    with pytest.raises(ValueError, match=r"Line 2 of .*records\.jsonl"):
        sgd.load_run(folder)
    (folder / "run.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        sgd.load_run(folder)


def test_a_folder_with_the_users_own_events_gets_a_sub_run(tmp_path):
    with SummaryWriter(tmp_path, purge_step=0) as writer:
        writer.add_scalar("mine", 1.0, 3)
    tracked(every=3, log_dir=tmp_path, callbacks=[])
    assert board_steps(tmp_path, "mine") == [3]
    assert board_steps(tmp_path / "dynamics") == steps(sgd.load_run(tmp_path)) == [0, 3, 6]

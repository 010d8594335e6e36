"""The real clients of W&B and MLflow, offline and with their telemetry off."""

import json
import struct

import pytest

from sgd_dynamics.run import scalars
from tests.tracker.training import tracked


def awkward_values(context):
    return {"mine/list": [1.0, 2.0], "mine/text": "words", "mine/missing": float("nan")}


def wandb_history(file):
    """The rows in an offline run's log, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            items, pending = Record.FromString(pending).history.item, b""
            if items:
                yield {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}


def test_wandb(tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    wandb.teardown()  # An earlier test may have made it read the environment.
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    settings = wandb.Settings(mode="offline", silent=True, console="off", disable_git=True, **quiet)
    try:
        with wandb.init(settings=settings):
            tracker = tracked(every=4, callbacks=[awkward_values], loggers=[wandb.log])
    finally:
        wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = [row for row in wandb_history(file) if "probe/loss" in row]
    assert [row["step"] for row in rows] == [0, 4, 6]
    assert [row["probe/loss"] for row in rows] == tracker.run.series("probe/loss")[1]
    assert "failed" not in str(tracker.summary())


def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    with mlflow.start_run() as active:
        loggers = [lambda record: mlflow.log_metrics(scalars(record), step=record["step"])]
        tracker = tracked(every=4, callbacks=[awkward_values], loggers=loggers)
    history = mlflow.MlflowClient().get_metric_history(active.info.run_id, "probe/loss")
    assert ([m.step for m in history], [m.value for m in history]) == tracker.run.series(
        "probe/loss"
    )
    assert "failed" not in str(tracker.summary())

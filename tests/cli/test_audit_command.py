import json

from sgd_dynamics.cli import main

SETUP = """
import torch
from tests.audit.problem import clusters, loader, network

def mine():
    return network(), torch.nn.functional.cross_entropy, loader(clusters(128), shuffle=True)

def wrong():
    return network()
"""


def test_a_named_order_gives_a_verdict_numbers_and_a_figure(tmp_path, capsys):
    arguments = ["audit", "--sort-by-class", "--sampler", "shuffle-buffer-50-shard-40"]
    arguments += ["--windows", "1", "3", "--out", str(tmp_path)]
    assert main(arguments) == 0
    assert "poorly mixed" in capsys.readouterr().out
    saved = json.loads((tmp_path / "audit.json").read_text())
    assert list(saved["variance_ratio"]) == ["1", "3"]
    assert saved["effective_batch_size"]["value"] < 16
    assert (tmp_path / "audit.png").exists()
    assert main(arguments) == 2
    assert "already holds" in capsys.readouterr().err


def test_your_own_loader(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "setup.py").write_text(SETUP)
    assert main(["audit", "--setup", "setup.py:wrong"]) == 2
    assert "must return (model, loss_fn, loader)" in capsys.readouterr().err
    assert main(["audit", "--setup", "setup.py:mine"]) == 0
    assert "well mixed" in capsys.readouterr().out
    assert json.loads((tmp_path / "runs/audit-1/audit.json").read_text())["examples"] == 128

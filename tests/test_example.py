"""The example script runs, and its injected spike is caught."""

import runpy
from pathlib import Path

import sgd_dynamics as sgd

SCRIPT = Path(__file__).parent.parent / "examples" / "nanogpt_muon.py"


def test_the_small_gpt_has_its_spike_caught(tmp_path, capsys):
    runpy.run_path(str(SCRIPT))["main"](steps=55, spike_at=42, out=tmp_path)
    run = sgd.load_run(tmp_path)
    (spike,) = run.spikes
    assert spike.quantity == "loss" and 43 <= spike.step <= 47 and spike.lr_peak == 0.8
    assert any(spike.step < record["step"] < 55 for record in run.records)
    assert run.setting.optimizer == "Muon + AdamW" and run.doubts == []
    assert len(run.series("stability/ratio")[0]) >= 3
    assert "SPIKE" in capsys.readouterr().out

"""Where there is no GPU, a few of its tests run on the simulated device."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the real one")
def test_tracking_keeps_to_the_device_and_leaves_it_usable():
    """In a process of its own, since a device cannot be taken away again."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.gpu.simulated", "--tb=short"]
    chosen = ["tests/gpu/test_loops.py", "-k", "stays_usable"]
    done = subprocess.run([*command, *chosen], cwd=Path(__file__).parents[2], capture_output=True)
    assert b"2 passed" in done.stdout, done.stdout.decode()

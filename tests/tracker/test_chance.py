"""How often the loop check takes chance for a difference."""

import torch

from sgd_dynamics.tracker.loop_check.findings import Findings
from sgd_dynamics.tracker.loop_check.resemblance import Resemblance, _differences


def is_unlike(rows, shift, generator):
    seen = Resemblance()
    for _ in range(12):
        theirs, ours = torch.randn(2, rows, generator=generator).exp()
        differences, noise = _differences([theirs + shift], [ours]).tolist()
        seen.see(Findings(differences=differences, noise=noise), examples=10**6)
    return seen.unlike


def test_single_values_that_fall_on_one_side_a_few_times_are_no_difference():
    generator = torch.Generator().manual_seed(0)
    assert not any(is_unlike(1, 0, generator) for _ in range(300))
    assert is_unlike(64, 2, generator)

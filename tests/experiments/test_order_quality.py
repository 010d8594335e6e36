"""The judgements of `reproduce order-quality`, on planted outcomes."""

import numpy as np
import pytest

from sgd_dynamics.experiments.reproductions import _staircase, order_quality
from sgd_dynamics.experiments.reproductions._staircase import PARTS, SCHEMES, Stairs
from sgd_dynamics.experiments.reproductions.order_quality import STRATIFIED, UNIFORM, Outcome
from sgd_dynamics.samplers import SAMPLERS


def outcomes(costs, gains=(0.1, -0.1, 0.0), advised=150):
    """Buffers of 100, 200 and 300, with ratios of 32, 8 and 2, that cost these points."""

    def outcome(accuracy, ratio, buffer=None):
        return Outcome(list(accuracy), [ratio] * 3, [1.0] * 3, [advised] * 3, buffer)

    rows = zip((100, 200, 300), costs, (32, 8, 2), strict=True)
    found = {str(size): outcome(90 - np.ones(3) * cost, ratio, size) for size, cost, ratio in rows}
    return found | {UNIFORM: outcome([90] * 3, 1), STRATIFIED: outcome(np.add(90, gains), 0.9)}


@pytest.mark.parametrize(
    ("costs", "verdict"),
    [((9, 2, 0.5), True), ((9, 2, 2), False), ((9, 0.5, 0.5), False), ((0, 0, 0), None)],
)
def test_the_level_of_one_data_set_is_tested_on_the_other(costs, verdict):
    found = {"one": outcomes((20, 3, 0)), "other": outcomes(costs)}
    assert order_quality.warning_level(found["one"]) == pytest.approx(4)
    assert order_quality._level_transfers(found, "one", "other").agrees is verdict


def test_advice_and_gains_are_judged_by_their_costs():
    assert order_quality._advice(outcomes((9, 2, 0))).agrees is True
    assert order_quality._advice(outcomes((9, 2, 0), advised=50)).agrees is False
    assert order_quality._advice(outcomes((9, 2, [5, -1, 2]))).agrees is None
    for gains, verdict in [((1, 1.1, 0.9), True), ((-1, -1.1, -0.9), False), ((1, 0.1, 0), None)]:
        assert order_quality._stratify(outcomes((0, 0, 0), gains)).agrees is verdict


def remembering(name, n=20_000):
    """The gap of a model that forgets an example at a fixed rate, from the sampler's real ages."""
    sampler = SAMPLERS[name](n)
    visits = [epoch + sampler.order(epoch).argsort().numpy() / n for epoch in (1, 2, 3)]
    gaps = [
        -np.exp(-2 * age)[sampler.order(2 + i)] for i, age in enumerate(np.diff(visits, axis=0))
    ]
    gap = np.reshape(gaps, (1, 2, PARTS, -1)).mean(-1).repeat(2, 0)
    return Stairs(gap, np.array([[20.0, 1.0]] * 2))


def test_pure_memory_has_the_predicted_shapes_and_other_staircases_do_not():
    stairs = {name: remembering(name) for name in SCHEMES}
    for name, shape in _staircase.predicted(stairs).items():
        assert shape == pytest.approx(_staircase._centred(stairs[name].gap[0]), abs=0.02)
    assert [claim.agrees for claim in _staircase.claims(stairs)] == [True] * 3
    alike = Stairs(stairs["random-reshuffle"].gap, np.array([[20.0, 19.0]] * 2))
    assert [c.agrees for c in _staircase.claims(dict.fromkeys(SCHEMES, alike))] == [False] * 3

import math
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgd_dynamics.stability import EVENTS, Finding, Setting, Watch, find_event, find_plateau

EXACT = Setting(1000, 10, 100, 1000, "random-reshuffle", False, "SGD", "plain")
SUBSET = replace(EXACT, examples=100)
EDGE = "edge_of_stability"


def records(ratios, gap=10):
    return [{"step": gap * i, "stability/ratio": ratio} for i, ratio in enumerate(ratios)]


@pytest.mark.parametrize(
    ("ratios", "status", "step", "after"),
    [
        ([0.5, 0.94, 0.95, 1, 1, 0.2], "seen", 20, 10),
        ([0.5, 1, 1, 0.9, 1, 1, 1], "seen", 40, 30),
        ([1, 1, 1], "true from the start", 0, None),
        ([0.5, 1, 1, 0.9], "not seen", None, None),
        ([0.5, 0.5, 1, 1], "undetermined", None, None),
        ([0.5, 3, math.nan], "undetermined", None, None),
        ([], "undetermined", None, None),
    ],
)
def test_an_event_takes_three_measurements_in_a_row(ratios, status, step, after):
    finding = find_event(EDGE, EXACT, records(ratios))
    assert (finding.status, finding.step, finding.after) == (status, step, after)


@given(st.lists(st.booleans(), max_size=12))
def test_the_step_is_that_of_the_first_such_streak(flags):
    index = "".join("01"[flag] for flag in flags).find("111")
    step = find_event(EDGE, EXACT, records(map(float, flags))).step
    assert step == (None if index < 0 else 10 * index)


def test_an_adaptive_optimizer_has_no_event_in_its_first_ten_steps():
    adam = replace(EXACT, update="adaptive")
    assert find_event(EDGE, adam, records([9, 9, 9, 0.1], gap=5)).status == "not seen"
    assert find_event(EDGE, adam, records([9] * 6, gap=5)) == Finding("seen", 15, 0)


@pytest.mark.parametrize(
    ("changes", "applicable"),
    [
        ({}, set(EVENTS)),
        ({"update": "momentum"}, {"proposition_8", "break_even", EDGE}),
        ({"update": "momentum", "edition": 1}, {"proposition_8", EDGE}),
        ({"uniform": False}, {EDGE}),
        ({"update": "adaptive"}, {EDGE}),
        ({"update": "unknown"}, set()),
        ({"replacement": True}, set(EVENTS) - {"proposition_8"}),
        ({"batch_size": 1000, "steps_per_epoch": 1}, set(EVENTS) - {"proposition_8"}),
    ],
)
def test_which_events_apply(changes, applicable):
    setting = replace(EXACT, **changes)
    found = {event for event in EVENTS if find_event(event, setting, []).status != "not applicable"}
    assert found == applicable


def test_an_inequality_that_hangs_on_u_is_undetermined():
    readings = [(0.5, 0), (1.1, 1), (0.99, 1), (1.1, 0), (0.5, 0)]
    run = [
        {"step": step, "prop8/ratio": ratio, "prop8/undetermined": doubt}
        for step, (ratio, doubt) in enumerate(readings)
    ]
    finding = find_event("proposition_8", EXACT, run)
    assert finding.status == "undetermined"
    assert "from step 1" in finding.reason and "hangs on u" in finding.reason


def follow(subset, truth, stderr=0.0):
    """The finding and the confirmed steps, for a detector that does as the watch asks."""
    run = []
    for record, true_ratio in zip(records(subset), truth, strict=True):
        record["stability/ratio_stderr"] = stderr
        if Watch(EDGE, SUBSET, run).wants_confirmation(record):
            record["verified/stability/ratio"] = true_ratio
        run.append(record)
    confirmed = [record["step"] for record in run if "verified/stability/ratio" in record]
    return find_event(EDGE, SUBSET, run), confirmed


def test_an_event_on_a_subset_is_not_reported_without_more_data():
    finding = find_event(EDGE, SUBSET, records([0.5, 1, 1, 1, 0.5]))
    assert finding.status == "undetermined" and "more data" in finding.reason


def test_a_true_event_costs_one_solve_on_more_data():
    curve = [0.5, 0.7, 1, 1, 1, 1, 1]
    assert follow(curve, curve) == (Finding("seen", 20, 10), [20])


def test_a_subset_that_reads_high_is_refuted_with_few_solves():
    finding, confirmed = follow([1.1] * 100, [0.8] * 100)
    assert finding.status == "not seen" and "0.8" in finding.reason
    assert len(confirmed) <= math.log2(100)


def test_an_event_is_dated_by_the_larger_set():
    truth = [0.5 + 0.02 * i for i in range(30)]
    finding, _ = follow([ratio + 0.3 for ratio in truth], truth)
    assert finding == find_event(EDGE, EXACT, records(truth))


def test_a_subset_that_reads_low_within_its_error_does_not_hide_an_event():
    finding, _ = follow([0.5, 0.87, 0.87, 0.87], [0.6, 1, 1, 1], stderr=0.05)
    assert finding == Finding("seen", 10, 0)


def test_a_watch_that_is_kept_reads_each_record_once_and_answers_alike():
    run, state = records([0.5, 1.1, 0.9, 1.1, 1.1, 1.1, 0.2]), {}
    for index in (1, 3):
        run[index]["verified/stability/ratio"] = 1.0
    for count in range(len(run) + 1):
        forgotten = [None] * (count - 1) + run[count - 1 : count]
        kept, anew = Watch.kept_in(state, EDGE, SUBSET, forgotten), Watch(EDGE, SUBSET, run[:count])
        assert kept.finding() == anew.finding()
    assert kept.finding().step == 30


def test_a_solve_that_did_not_converge_calls_no_event_unless_the_release_called_it():
    run = [record | {"stability/converged": 0.0} for record in records([1, 1, 1])]
    finding = find_event(EDGE, EXACT, [*run, {"step": 30, "stability/ratio": 0.1}])
    assert finding.status == "undetermined" and "not converged" in finding.reason
    assert find_event(EDGE, replace(EXACT, edition=1), run).step == 0


@pytest.mark.parametrize(
    ("truth", "stderr", "least", "most"),
    [(1, 0.05, 0.99, 1), (0.85, 0.05, 0, 0.01), (0.5, 0.3, 0, 0.03)],
)
def test_how_often_fresh_samples_call_an_event_in_thirty_measurements(truth, stderr, least, most):
    generator, fresh, called = random.Random(0), replace(SUBSET, fresh=True), 0
    for _ in range(300):
        run = records(generator.gauss(truth, stderr) for _ in range(30))
        run = [record | {"stability/ratio_stderr": stderr} for record in run]
        called += find_event(EDGE, fresh, run).step is not None
        assert not Watch(EDGE, fresh, run[:1]).wants_confirmation(run[1])
    assert least <= called / 300 <= most


def test_an_error_that_repeats_does_not_average_out():
    fresh = replace(SUBSET, fresh=True)
    run = [record | {"stability/ratio_stderr": 0.1} for record in records([1] * 20)]
    assert find_event(EDGE, fresh, run).step == 0
    finding = find_event(EDGE, fresh, [record | {"stability/fixed_subset": 1} for record in run])
    assert finding.status == "undetermined" and "too large" in finding.reason


def test_a_plateau_has_the_subsets_error_and_the_threshold_of_its_own_steps():
    thresholds = [5.0] * 6 + [500.0] * 2
    run = [
        {"step": i, "x": 5, "x_stderr": 0.5, "stability/threshold": t, "stability/ratio": 5 / t}
        for i, t in enumerate(thresholds)
    ]
    plateau = find_plateau(run, "x")
    assert (plateau.low, plateau.high, plateau.stderr) == (4, 6, 0.5)
    assert (plateau.first_ratio.value, plateau.ratio) == (1, 0.01)


def plateau_of(values):
    return find_plateau([{"step": 10 * i, "x": value} for i, value in enumerate(values)], "x")


def test_measurements_that_spikes_have_caused_widen_a_plateau_but_do_not_end_it():
    run = [{"step": 100 * i, "x": 5.0} for i in range(8)]
    run += [{"step": step, "x": 8.0, "probe/after_spike": 1.0} for step in (620, 650)]
    plateau = find_plateau(sorted(run, key=lambda record: record["step"]), "x")
    assert (plateau.start, plateau.sharpness, plateau.high) == (0, 5, 8)


def test_a_plateau_starts_where_the_rise_ends_and_survives_a_spike():
    values = [1, 2, 3, 4, *[5.05, 4.95] * 4, 7, *[5.0] * 6]
    plateau = plateau_of(values)
    assert (plateau.start, plateau.sharpness, plateau.low, plateau.high) == (40, 5, 4.95, 7)


@pytest.mark.parametrize(
    "values",
    [
        [1 + 0.01 * i for i in range(40)],
        [5 * 0.97**i for i in range(40)],
        [*range(1, 30), 30, 30, 30, 30],
        [1, 1, 1],
    ],
)
def test_a_curve_that_still_moves_or_is_too_short_has_no_plateau(values):
    assert plateau_of(values) is None

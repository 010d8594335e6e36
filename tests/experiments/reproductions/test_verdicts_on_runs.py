"""The reproductions' judgements, on planted curves for which a claim is true or false."""

from dataclasses import replace

import pytest

from sgd_dynamics.experiments.reproductions import (
    break_even,
    convolutional,
    edge_of_stability,
    epoch_curvature,
    fisher_traces,
    predictors,
    proposition_8,
)
from sgd_dynamics.experiments.reproductions._grid import Cell
from tests.experiments.analysis.made_up import made_up

# With η = 0.1 and k = 8, |ln η|/c is 2.9: between one and two measurements of this rise.
DESCENT = [6, 8, 10, 12, 14, 16, 18, 20]


def cell(gaps, onset):
    """SGD lies `gaps` below GD, and the inequality holds from the measurement `onset`."""
    values = [value - gap for value, gap in zip(DESCENT, gaps, strict=True)]
    runs = [made_up(values, seed=seed) for seed in range(2)]
    for run in runs:
        for index, record in enumerate(run.records):
            record["prop8/ratio"] = float(index >= onset)
    return Cell(0.1, 8, runs, made_up(DESCENT))


def test_a_sudden_parting_at_the_inequality_would_agree_and_a_steady_drift_would_not():
    sudden = cell([0, 0.001, 0.005, 0.05, 0.2, 0.8, 2, 3], onset=5)
    steady = cell([0, 0.9, 1.2, 1.5, 1.8, 2.1, 2.4, 2.7], onset=5)
    assert proposition_8._growths(sudden) == pytest.approx([0.8 / 0.05] * 2)
    assert proposition_8._growths(steady) == pytest.approx([2.1 / 1.5] * 2)
    for claim in (proposition_8._tracks, proposition_8._transition):
        assert (claim([sudden]).agrees, claim([steady]).agrees) == (True, False)


@pytest.mark.parametrize(
    ("ranges", "verdict"),
    [([(5, 6), (3, 4), (1, 2)], True), ([(5, 6), (1, 2), (3, 4)], False), ([(3, 6), (2, 4)], None)],
)
def test_a_fall_needs_ranges_that_do_not_overlap(ranges, verdict):
    assert break_even._falls(ranges) is verdict


def planted(series, sharpness=None, **options):
    """A run whose records also hold these series."""
    count = len(next(iter(series.values())))
    run = made_up(sharpness or [1] * count, **options)
    for key, values in series.items():
        for record, value in zip(run.records, values, strict=True):
            record[key] = value
    return run


def parting_at(index, onset=99, batch_size=8, **extras):
    """SGD is a fifth below GD from the measurement `index` on."""
    one = cell([0.2 * value * (i >= index) for i, value in enumerate(DESCENT)], onset)
    return replace(one, batch_size=batch_size, extras=extras)


def verdicts(claims):
    return [claim.agrees for claim in claims]


@pytest.mark.parametrize(("small", "large", "verdict"), [(2, 4, True), (4, 2, False), (3, 3, None)])
def test_the_inequality_must_come_earlier_at_the_smaller_batch(small, large, verdict):
    cells = {"data": [parting_at(2, small, batch_size=4), parting_at(3, large)]}
    assert proposition_8._order(cells).agrees is verdict


@pytest.mark.parametrize(
    ("power", "expected"), [(-1, [True, True]), (-0.5, [True, False]), (0.2, [False, False])]
)
def test_alpha_must_fall_and_with_the_inverse(power, expected):
    runs = {b: [planted({"prop8/alpha": [(0.1 / b) ** power] * 3})] for b in (4, 8, 16)}
    cells = {"data": [Cell(0.1, b, group, group[0]) for b, group in runs.items()]}
    assert verdicts(proposition_8._alpha(cells)) == expected


@pytest.mark.parametrize(
    ("holds", "verdict"), [([0, 1, 0], True), ([1, 1, 0], False), ([0, 0, 0], None)]
)
def test_the_conclusion_is_judged_by_the_exact_kernel_where_the_inequality_holds(holds, verdict):
    ratios = {"prop8/log_ratio_exact": [-1, 1, -1], "prop8/log_ratio_paper": [5, -5, 5]}
    assert proposition_8._conclusion([planted({"prop8/holds": holds, **ratios})]).agrees is verdict


def test_a_break_even_point_is_earlier_in_time_and_not_just_in_steps():
    gentle, noisy = parting_at(4), parting_at(2)
    assert break_even._earlier("", {"a": gentle, "b": noisy}, 0.1).agrees is True
    assert break_even._earlier("", {"a": gentle, "b": replace(noisy, lr=1)}, 0.1).agrees is False
    assert break_even._earlier("", {"a": gentle, "b": parting_at(99)}, 0.1).agrees is None


def test_peaks_must_fall_along_a_series():
    high, low = parting_at(99), parting_at(2)
    assert break_even._lower("", {"a": high, "b": low}, "fisher/trace").agrees is True
    assert break_even._lower("", {"a": low, "b": high}, "fisher/trace").agrees is False


@pytest.mark.parametrize(("onset", "verdict"), [(3, True), (4, False)])
def test_the_break_even_ratio_must_be_at_its_edge_where_the_paths_part(onset, verdict):
    one = parting_at(3, onset)
    for record in (record for run in one.runs for record in run.records):
        record["stability/break_even"] = record["prop8/ratio"]
    assert break_even._criterion([one]).agrees is verdict


@pytest.mark.parametrize(
    ("values", "steps", "expected"),
    [
        ([78, 70, 190, 201, 212], [0, 100, 4300, 4400, 5000], [True, True, True]),
        ([78, 60, 190, 201, 212], [0, 100, 3000, 3100, 5000], [False, False, True]),
        ([90, 70, 190, 201, 240], [0, 100, 4300, 4400, 5000], [False, True, False]),
        ([78, 70, 190, 212, 150], [0, 100, 4300, 4400, 5000], [True, True, False]),
        ([78, 70, 100, 150, 199], [0, 100, 4300, 4400, 5000], [True, False]),
    ],
)
def test_the_edge_of_stability_must_match_the_published_curve(values, steps, expected):
    assert verdicts(edge_of_stability._claims(planted({"step": steps}, values), 200)) == expected


@pytest.mark.parametrize(
    ("start", "ends", "expected"),
    [
        (500, [150, 250, 437], [True, True, True, True]),
        (500, [90, 250, 700], [False, False, True, True]),
        (2, [150, 500, 437], [True, True, False, False]),
    ],
)
def test_the_epochs_curvature_is_judged_at_the_end_and_at_its_lowest(start, ends, expected):
    pairs = zip((128, 64, 32), ends, strict=True)
    runs = {b: [planted({epoch_curvature.NORM: [start, end]})] for b, end in pairs}
    assert verdicts(epoch_curvature._claims(runs)) == expected


@pytest.mark.parametrize(
    ("accuracy", "fisher", "power", "expected"),
    [(1, 0.4, 1, [True, False, True]), (1, 1, 2, [False, True, False]), (0.99, 1, 1, [None])],
)
def test_the_traces_are_compared_once_all_examples_are_right(accuracy, fisher, power, expected):
    losses = [0.5, 0.25, 0.125]
    series = {
        "train/accuracy": [0.5] + [accuracy] * 3,
        "probe/loss": [2, *losses],
        "hessian/trace": [50, *losses],
        "fisher/trace": [1, *(fisher * loss for loss in losses)],
        "empirical_fisher/trace": [1, *(0.5 * (2 * loss) ** power for loss in losses)],
    }
    assert verdicts(fisher_traces._claims([planted(series)])) == expected


@pytest.mark.parametrize(
    ("step", "verdict"), [(20, True), (45, True), (19, False), (46, False), (None, False)]
)
def test_a_predicted_step_must_be_within_the_factor_of_the_parting(step, verdict):
    assert predictors.timing("", lambda _: step, [parting_at(3)]).agrees is verdict


def test_silence_is_a_hit_where_nothing_parts_and_an_alarm_is_not():
    cells = [parting_at(3), parting_at(99)]
    assert predictors.timing("", lambda one: one.parting().step, cells).agrees is True
    assert predictors.timing("", lambda _: 30, cells).agrees is False
    assert predictors.timing("", lambda _: None, cells[1:]).agrees is None


def test_each_predictor_reads_its_own_run():
    extras = {
        "noise-flow": made_up([*DESCENT[:2], *[1] * 6]),
        "regularizer": made_up([*DESCENT[:4], *[1] * 4]),
        "noise-share": planted(
            {"step": [0, 70], "flow/noise_share": [0, 0.6], "flow/flattened": [0, 1]}
        ),
    }
    one = parting_at(3, onset=5, **extras)
    steps = [predictor(one) for predictor in predictors.PREDICTORS.values()]
    assert steps == [50, None, None, 60, 10, 40, 20]


@pytest.mark.parametrize(
    ("parts", "share", "verdict"),
    [(3, 0.95, True), (3, 0.85, False), (3, 1.2, False), (99, 1, None)],
)
def test_a_path_must_explain_the_gap_without_overshooting_it(parts, share, verdict):
    path = made_up([value * (1 - 0.2 * share) for value in DESCENT])
    assert (
        predictors._gap("noise-flow", [parting_at(parts, **{"noise-flow": path})]).agrees is verdict
    )


@pytest.mark.parametrize(
    ("reshuffled", "other", "verdict"),
    [((6, 6.2), 7, True), ((6, 6.2), 8.5, False), ((6, 6.2), 3, False), ((6, 9), 7.5, None)],
)
def test_schemes_must_lie_nearer_to_each_other_than_to_gd(reshuffled, other, verdict):
    levels = {"random-reshuffle": reshuffled, "single-shuffle": (other, other)}
    runs = {name: [made_up([1, 1, level]) for level in pair] for name, pair in levels.items()}
    assert convolutional._schemes("", runs, made_up([1, 1, 10])).agrees is verdict

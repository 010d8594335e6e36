"""The words of the verdict and the contents of the figure, for records written by hand."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgd_dynamics.run import Run, Spike
from sgd_dynamics.run.history import SCOPE
from sgd_dynamics.run.plot import run_charts
from sgd_dynamics.run.verdict.judgement import Judgement
from sgd_dynamics.stability import Setting
from sgd_dynamics.stability.readings import plus_minus
from sgd_dynamics.tracker.recorder import REREAD
from sgd_dynamics.tracker.watch.rows import Step
from sgd_dynamics.tracker.watch.spikes import SpikeFinder

SETTING = Setting(1000, 10, 100, 1000, "single-shuffle", False, "SGD", "plain")
TO_THE_NOISY_EDGE = [4, 8, 12, 17, 17.2, 17, 16.9, 17, 17]


def records(sharpness):
    return [
        {
            "step": 200 * index,
            "epoch": 2.0 * index,
            "lr": 0.1,
            "probe/loss": 2 / (1 + index),
            "stability/sharpness": value,
            "stability/threshold": 20,
            "stability/ratio": value / 20,
            "stability/break_even": value / 17,
            "stability/batch_sharpness_ratio": float(index == 8),
            "prop8/ratio": value / 11,
            "prop8/locality": 3.4,
            "prop8/log_ratio_paper": 5.23,
            "prop8/log_ratio_exact": -2.0,
        }
        for index, value in enumerate(sharpness)
    ]


def run_of(sharpness, setting=SETTING, **fields):
    return Run(setting, records(sharpness), outcome="finished", **fields)


def with_losses(run, losses):
    for record, loss in zip(run.records, losses, strict=True):
        record["probe/loss"] = loss
    return run


def opening(run):
    return "\n".join(run.summary().verdict.opening)


def test_a_whole_verdict():
    seconds = {"measuring": 1.0, "total": 8.0}
    summary = run_of(TO_THE_NOISY_EDGE, notes=["A note."], seconds=seconds).summary()
    assert str(summary).splitlines() == [
        "At the edge of stability once the batches' noise is counted, reached by step 600 (epoch "
        "6): sharpness and the batches' noise together were 1.00 times the limit for this learning "
        "rate (the median of three measurements, steps 1,200 to 1,600). Sharpness alone (the "
        "steepest curvature of the loss) was 0.850 times the limit.",
        "The loss fell from 2.00 to 0.222 in 1,600 steps. Training at or near the edge is normal, "
        "as are bumps in the loss there. It needs no action while the loss falls overall.",
        "",
        "Edge of stability: not reached when measured (measurements peaked at 0.860 times the "
        "limit, at step 800). This line counts sharpness alone, without the batches' noise.",
        "Proposition 8 (research; needs no action): shuffled batches make the weights drift from "
        "the path of full-batch training. Its condition for that drift to outweigh the gradient "
        "was met by step 400 (epoch 4). That is neither good nor bad.",
        "",
        "Details:",
        "  n = 1000, b = 10, k = 100, single-shuffle; SGD, η = 0.1.",
        "  (n examples, b in a step, k steps in an epoch, learning rate η; single-shuffle is one "
        "shuffle for all epochs; ± is a standard error.)",
        "  Finished at step 1,600 (epoch 16); 9 measurements on all examples.",
        "  Measuring took 12% of the time.",
        "  Sharpness levelled off from step 600 (epoch 6), at 17.0 (range 16.9 to 17.2). That is "
        "0.850 times the limit.",
        "  Break-even point: first met between steps 400 and 600 (epochs 4 and 6). The term means "
        "that sharpness and the batches' noise together reach the limit.",
        "  Stochastic edge: undetermined (met from step 1,600, but not yet three times in a row). "
        "The term means that each batch's own curvature reaches the limit.",
        "  Met first: Proposition 8's inequality.",
        "  For readers of Beneventano's paper on shuffling:",
        "    Proposition 8's inequality: first met between steps 200 and 400 (epochs 2 and 4).",
        "    The proof is for weights that move far less than 1 in an epoch. At step 400 their "
        "pace was 3.40 an epoch, so the proof does not cover this run, which is common and no "
        "fault of the run.",
        "    The prediction is that shuffling then moves the weights further than the gradient "
        "does. That was so in 0 of 7 measurements by the exact formula, and in 7 by the paper's "
        "simpler one.",
        "  A note.",
    ]
    assert list(summary.events.values()) == [400, None, 600, None]


@pytest.mark.parametrize(
    ("sharpness", "begins", "ends"),
    [
        ([2, 3, 4, 4], "Stable: ", "that rate can tell."),
        ([5, 20, 20, 21, 20], "At the edge of stability, reached by step 200", "falls overall."),
        (
            [50, 60, 70],
            "Past the edge of stability, reached at the start",
            "a lower rate is safer.",
        ),
        ([5, 5, 20, 20], "Possibly at the edge", "falls overall."),
        (
            [5, 5, 5, 16.5],
            "Possibly at the edge of stability once the batches' noise",
            "falls overall.",
        ),
        ([5, 20, 20, 20, 4, 4, 4], "Stable now: ", "that rate can tell."),
        ([5], "CAUTION: The optimizer took no step", "learning rate."),
    ],
)
def test_the_regime_comes_first(sharpness, begins, ends):
    text = opening(run_of(sharpness))
    assert text.startswith(begins) and text.endswith(ends)


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        (
            [2, 1, 0.5, 1e12],
            "DIVERGED: by step 600 (epoch 6) the loss had grown from 2.00 to 1.00e",
        ),
        ([2, 1, 0.5, math.nan], "the loss was no longer a finite number"),
        ([2, 2, 2, 3], "The loss rose from 2.00 to 3.00 in 600 steps. Try a lower"),
        ([2, 2, 2, 2.01], "did not clearly fall: it went from 2.00 to 2.01 in 600 steps."),
        ([2, math.inf, math.nan, math.nan], "by step 200 (epoch 2) the loss was no longer"),
        ([2, math.inf, 1, math.nan], "by step 600 (epoch 6) the loss was no longer"),
        ([2, 1, 0.1, 1.5], "but was lower around step 400 (0.100). Try a lower"),
        ([2, 7, 3, 1], "but only after it had reached 7.00 by step 200. Try a lower"),
        ([-1, -2, -3, -4], "The loss fell from -1.00 to -4.00"),
    ],
)
def test_what_the_loss_did(losses, words):
    run = with_losses(run_of([20, 22, 21, 20]), losses)
    assert words in opening(run)
    assert run.diverged == ("DIVERGED" in opening(run)) == (not losses[-1] < 100)


def test_a_spike_between_measurements_is_told_with_the_true_range_of_rates():
    watched = [{"step": 305, "steps/lr_min": 0.01, "steps/lr_max": 4.0}]
    spikes = [Spike(300, "loss", 2.54, 4.7, 0.1, 4.0, recovered=340)]
    run = run_of([2, 3, 4, 4], watched=watched, spikes=spikes)
    assert run.summary().verdict.opening[0] == (
        "SPIKE at step 300 (epoch 3): a batch's loss rose from 2.54 to 4.70, as the learning "
        "rate went from 0.1 to 4. That cut the stability limit to 0.500, below the sharpness "
        "measured earlier (3.00 at step 200). The loss was back at its earlier level by step 340. "
        "Nothing needs doing about it now."
    )
    assert opening(run).endswith(
        "to prevent another, avoid the leap in the learning rate's schedule."
    )
    assert "probably crossed when the learning rate leapt" in run.summary().verdict.criteria[0]
    verdict = str(run.summary())
    assert "η between 0.01 and 4." in verdict and "Nothing here needs action" not in verdict
    assert "was 0.150 at step 200 and 0.200 at step 400" in verdict
    spikes[0].recovered = None
    assert "back at its earlier level by step 400." in opening(run)
    assert "checkpoint" not in opening(run) and "Not healthy" not in opening(run)
    run.records[-1]["probe/loss"], spikes[0].before = 0.7, 0.45
    assert "The loss was still above its earlier level at step 600." in opening(run)
    assert "Go back to a checkpoint" in opening(run) and "lower" not in opening(run)


def test_the_charted_limit_follows_the_rate_between_measurements():
    rates = {100: 0.1, 296: 0.1, 304: 4.0, 312: 0.1}
    watched = [{"step": step, "steps/lr_max": rate} for step, rate in rates.items()]
    run = run_of([2, 3, 4, 4], watched=watched, spikes=[Spike(300, "loss", 2, 5, 0.1, 4.0, 340)])
    series = {one.label: one for one in run_charts(Judgement(run))["sharpness"].series}
    limit = dict(zip(series["stability limit 2/η"].x, series["stability limit 2/η"].y, strict=True))
    assert [limit[step] for step in rates] == pytest.approx([2 / rate for rate in rates.values()])
    sharpness = next(iter(series.values()))
    assert [x for x, y in zip(sharpness.x, sharpness.y, strict=True) if math.isnan(y)] == [299.5]


def test_a_ratio_that_stays_just_under_the_edge_is_no_open_question():
    run = run_of([18.2] * 4)
    for record in run.records:
        record["stability/break_even"] = record["stability/ratio"]
    assert opening(run).startswith("Near the edge of stability: ")


def test_a_network_that_a_surge_has_left_dead_is_said_to_have_collapsed():
    spikes = [Spike(150, "loss", 2, 900, 0.1, 0.1, recovered=152)]
    lines = opening(with_losses(run_of([9, 30, 0.1, 0.1], spikes=spikes), [2.3, 2.4, 2.3, 2.3]))
    assert lines.startswith("COLLAPSED: the loss surged at step 150") and "a tenth of" in lines
    assert "COLLAPSED" not in opening(run_of([9, 30, 0.1, 0.1], spikes=spikes))


@pytest.mark.parametrize("end", [2.4, 1e30])
def test_a_surge_before_the_second_measurement_is_told(end):
    watched = [{"step": 8 * row, "steps/loss": 9.0 if row == 1 else end} for row in range(1, 6)]
    lines = opening(with_losses(run_of([4, 3, 3, 3], watched=watched), [2.3, end, end, end]))
    assert ("by step 8 " if end < 3 else "between steps 0 and 8.") in lines
    assert "a tenth" in lines and "At step 400" not in lines
    assert lines.startswith("COLLAPSED" if end < 3 else "DIVERGED")


def test_one_early_batch_far_above_the_start_is_a_surge():
    watched = [{"step": 8 * row, "steps/loss_max": 4.6 if row == 1 else 2.4} for row in range(1, 6)]
    lines = opening(with_losses(run_of([4, 3, 3, 3], watched=watched), [2.3, 2.4, 2.4, 2.4]))
    assert lines.startswith("COLLAPSED: the loss surged by step 8 ")
    assert "lower learning rate" in opening(with_losses(run_of([4, 3, 3, 3]), [2.3, 2.4, 2.4, 2.4]))


def test_an_edge_at_which_the_loss_is_stuck_is_not_called_normal():
    lines = opening(with_losses(run_of([20] * 5), [2.3, 1.6, 1.6, 1.6, 1.6]))
    assert lines.startswith("Stalled") and "try a lower learning rate" in lines
    assert opening(with_losses(run_of([20] * 5), [2.3, 1.6, 1.2, 0.8, 0.5])).startswith("At the")


def test_a_high_batch_in_a_run_that_hardly_moves_is_no_collapse():
    watched = [{"step": 8 * row, "steps/loss_max": 4.6 if row == 1 else 2.4} for row in range(1, 6)]
    run = with_losses(run_of([4, 4, 4, 4], watched=watched), [2.3, 2.3, 2.3, 2.3])
    assert "COLLAPSED" not in opening(run)


def test_a_collapse_after_a_leap_of_the_rate_blames_the_leap():
    spikes = [Spike(150, "loss", 1, 900, 0.1, 2.0)]
    lines = opening(with_losses(run_of([9, 30, 0.1, 0.1], spikes=spikes), [2.3, 2.4, 2.3, 2.3]))
    assert "went from 0.1 to 2, and ends" in lines and lines.endswith("rate's schedule.")


def test_a_blow_up_during_a_warm_up_names_the_rate_and_the_step():
    watched = [{"step": 72, "steps/count": 8, "steps/loss": 9.0}, {"step": 80, "steps/count": 8}]
    run = run_of([9, 9], spikes=[Spike(67, "loss", 1, math.inf, 3.0, 3.5)], watched=watched)
    lines = opening(with_losses(run, [2, math.nan]))
    assert "by step 73 " in lines and "well below 3.5, its value then" in lines


def test_a_spike_that_took_long_to_make_up_for_gets_advice():
    lines = opening(run_of([2, 3, 4, 4], spikes=[Spike(300, "loss", 1, 9, 0.1, 0.1, 520)]))
    assert "level by step 520" in lines and "bad batch near step 300" in lines


def test_a_small_fall_is_not_dated_from_the_start():
    lines = opening(with_losses(run_of([2, 3, 4, 4]), [2, 1.9, 1.8, 1.75]))
    assert "which is little" in lines and "since step" not in lines


@pytest.mark.parametrize("probe", [0.3, 1.0])
def test_a_loss_that_stalls_gets_no_all_clear(probe):
    watched = [{"step": 500, "update/ratio": probe, "update/ratio_stderr": 0.05}]
    run = with_losses(run_of([2, 3, 4, 4], watched=watched), [2, 0.5, 0.5, 0.48])
    assert "little since step 200" in opening(run) and "needs action" not in opening(run)
    assert ("lower learning rate" in opening(run)) == (probe == 1)
    assert "still falls" not in opening(run)


@pytest.mark.parametrize("n", [992, 1000])
def test_a_short_last_batch_that_threw_the_loss_up_is_named(n):
    run = run_of([2, 3, 4, 4], replace(SETTING, n=n), watched=[{"step": 600, "steps/loss": 0.1}])
    assert ("on only 2 examples, raised the loss from about 0.100," in opening(run)) == (n == 992)


@pytest.mark.parametrize(
    ("n", "step", "named"),
    [(992, 301, True), (992, 304, True), (992, 320, False), (1000, 301, False)],
)
def test_a_spike_just_after_a_short_last_batch_names_it(n, step, named):
    spikes = [Spike(step, "loss", 1, 9, 0.1, 0.1, step + 5)]
    lines = opening(run_of([2, 3, 4, 4], replace(SETTING, n=n), spikes=spikes))
    assert ("of only 2 examples" in lines) == ("drop_last=True" in lines) == named
    assert ("bad batch" in lines) != named


@pytest.mark.parametrize(
    ("sharpness", "peak", "steps", "begins"),
    [
        (4, 100, 5, ["SPIKE at", "Stable otherwise"]),
        (4, 1.5, 100, ["SPIKE at", "Stable otherwise"]),
        (4, 1.5, 5, ["Stable: ", "A brief spike"]),
        (20, 5, 5, ["At the edge", "A brief spike"]),
        (20, 100, 5, ["SPIKE at", "At the edge"]),
    ],
)
def test_a_spike_leads_exactly_if_it_is_serious(sharpness, peak, steps, begins):
    run = run_of([sharpness] * 4, spikes=[Spike(320, "loss", 1, peak, 0.1, 0.1, 320 + steps)])
    lines = opening(run).splitlines()[:-1]
    assert [line[: len(start)] for line, start in zip(lines, begins, strict=True)] == begins
    assert ("Optional: to prevent another" in opening(run)) == lines[0].startswith("SPIKE")


@pytest.mark.parametrize(("recovered", "end"), [(None, 1.5), (325, 1.5), (325, 0.5)])
def test_prevention_is_not_optional_without_an_all_clear(recovered, end):
    run = run_of([4] * 4, spikes=[Spike(320, "loss", 0.5, 9, 0.1, 0.1, recovered)])
    lines = opening(with_losses(run, [2, 0.5, 0.5, end]))
    assert "To prevent another spike" in lines and "Nothing needs doing" not in lines


@pytest.mark.parametrize(
    ("sharpness", "words"), [(30, "exceeded at step 0."), (4, "first 200 steps with every=25.")]
)
def test_after_a_blow_up_no_criterion_is_left_open(sharpness, words):
    run = run_of([sharpness])
    run.records.append({"step": 200, "lr": 0.1, "probe/loss": math.nan})
    edge, proposition = run.summary().verdict.criteria
    assert words in edge and "does not apply" in proposition
    assert "undetermined" not in str(run.summary()) and "not seen" not in str(run.summary())
    assert [event.x for event in run_charts(run.summary())["loss"].events] == [200]


def test_the_figure_opens_with_the_loss_and_explains_its_symbols():
    run = run_of([2, 3])
    for record in run.records:
        record["prop8/threshold"] = 12.0
    loss, sharpness, *_ = run.plot().axes
    (note,) = (" ".join(text.get_text().split()) for text in sharpness.texts)
    assert loss.get_label() == "Loss" and "η is" in note and "α is" in note
    assert not run.plot(["sharpness"], size=(4, 3)).axes[0].texts


def test_what_needs_action_comes_first_and_is_not_called_stable():
    spiked = run_of([2, 3, 4], spikes=[Spike(300, "loss", 0.2, 9, 0.1, 0.1)])
    mixed = run_of([2, 3, 4], alerts={"stairs": "Stairs.", "order": "Badly mixed."})
    assert [line[:6] for line in opening(spiked).splitlines()] == ["SPIKE ", "Not he", "The lo"]
    assert [line[:6] for line in opening(mixed).splitlines()] == ["Badly ", "Not he", "The lo"]
    assert "is safe" not in opening(spiked) + opening(mixed)
    dead = with_losses(run_of([90, 0.1, 0.1, 0.1]), [2, 80, 50, 40])
    assert "Stable" not in opening(spiked) + opening(mixed) + opening(dead)
    assert "rose from 2.00 to 40.0 in 600 steps, and it had reached 80.0 by step 200." in opening(
        dead
    )


@pytest.mark.parametrize("losses", [[2, 7, 3, 1], [2, 2, 2, 3], [2, 1, 0.5, math.nan]])
@pytest.mark.parametrize("spikes", [[], [Spike(300, "loss", 1, 9, 0.1, 0.1)]])
def test_no_advice_on_the_rate_is_given_over_a_bad_order(losses, spikes):
    run = with_losses(run_of([5, 30, 20, 20], spikes=spikes), losses)
    assert "lower learning rate" in opening(run) or "a tenth of the" in opening(run)
    run.alerts["order"] = "Badly mixed."
    assert opening(run).startswith("Badly mixed.") and "lower learning" not in opening(run)
    assert opening(run).endswith("Fix the data's order before you change anything else.")


@pytest.mark.parametrize(
    ("spike", "words"),
    [
        (Spike(300, "loss", 7e8, math.inf, 0.1, 0.1), "finite number.\nAt step 0"),
        (Spike(300, "loss", 1, math.inf, 0.1, 0.1), "The climb began at step 300.\n"),
        (Spike(300, "loss", 1, math.inf, 0.1, 4), "300, as the learning rate went from 0.1 to 4."),
    ],
)
def test_a_divergence_is_not_also_a_spike(spike, words):
    run = with_losses(run_of([30, 30, 30], spikes=[spike]), [2, 1, math.nan])
    assert words in opening(run) and "spike" not in str(run.summary()).lower()
    run.spikes.insert(0, Spike(100, "loss", 1, 3, 0.1, 0.1, recovered=120))
    assert "SPIKE at step 100 (epoch 1):" in opening(run)


@pytest.mark.parametrize(
    ("before", "end", "marks"),
    [
        (7e8, math.nan, []),
        (1, math.nan, ["The loss begins to climb"]),
        (1, 2.4, ["Collapse: the loss surges"]),
    ],
)
def test_the_figure_of_a_wreck_names_what_the_verdict_does(before, end, marks):
    run = run_of([4, 4, 4], spikes=[Spike(300, "loss", before, 9e9, 0.1, 0.1)])
    events = run_charts(with_losses(run, [2, 1, end]).summary())["loss"].events
    assert [event.label for event in events if event.x == 300] == marks


@pytest.mark.parametrize(("sharpness", "words"), [(240, "exceeded at"), (20, "met from the start")])
def test_a_run_that_began_far_past_the_edge_is_not_said_to_have_been_at_it(sharpness, words):
    verdict = with_losses(run_of([sharpness, 20, 20, 20]), [2, 1, 9, 1e9]).summary().verdict
    assert verdict.criteria[0].startswith(f"Edge of stability: {words}")
    assert "a lower curvature is no sign of improvement" in " ".join(verdict.details)


def test_an_unconfirmed_edge_says_how_to_confirm_it():
    sparse, dense = opening(run_of([5, 5, 5, 5, 20])), opening(run_of([5] * 40 + [20]))
    assert "measure more often: pass every=40." in sparse
    assert "train for longer." in dense and "every=" not in dense


def test_a_last_ratio_far_from_the_median_is_given_too():
    assert "steps 400 to 800; the last was 0.600)" in opening(run_of([2, 2, 2, 3, 12]))


@pytest.mark.parametrize("change", ["none", "far back", "spike", "lasting spike", "rate"])
def test_the_regime_is_read_from_measurements_that_tell_of_the_present(change):
    run = run_of([2, 2, 9, 9, 4][2 * (change == "far back") :])
    if "spike" in change:
        run.spikes.append(Spike(320, "loss", 0.2, 9, 0.1, 0.1, 450 if change == "spike" else None))
    if change == "rate":
        run.records[-1]["lr"] = 0.04
    assert f"was {'0.450' if change == 'none' else '0.200'} times the limit for" in opening(run)


@pytest.mark.parametrize(
    ("sharpness", "regime", "edge"),
    [
        ([5, 22, 18, 18, 18], "Near the edge", "met, but not three times in a row"),
        ([5, 5, 20, 20, 18], "Near the edge", "met, but not three times in a row"),
        ([5, 5, 18, 18, 18], "Near the edge", "not reached"),
        ([5, 5, 5, 5, 20], "Possibly at the edge", "undetermined"),
        (
            [20, 20, 20, 9, 9],
            "From step 0 to step 400, sharpness was at the limit.",
            "left after step 400.",
        ),
        ([20, 20, 40, 10, 20, 9, 9], "was between 0.500 and 2.00 times the limit.", "with a dip"),
        ([20, 20, 20, 17.5, 17.5], "Just under the edge now", "left after step 400."),
    ],
)
def test_the_regime_and_the_line_on_the_edge_agree(sharpness, regime, edge):
    run = run_of(sharpness)
    for record in run.records:
        record["stability/break_even"] = record["stability/ratio"]
    verdict = run.summary().verdict
    assert regime in verdict.opening[0] and edge in verdict.criteria[0]


def test_a_damaged_run_is_not_said_to_be_at_the_edge():
    run = run_of([5, 20, 20, 20], spikes=[Spike(320, "loss", 0.3, 9, 0.1, 2.0)])
    assert "\nNot healthy: the loss is still far above" in opening(run)
    assert "edge" not in opening(run)


@pytest.mark.parametrize("n", [992, 1000])
@pytest.mark.parametrize("end", [2.4, math.nan])
def test_a_wreck_is_dated_by_the_lasting_spike_and_a_short_batch_is_cured_first(n, end):
    spikes = [Spike(150, "loss", 2, 9, 0.1, 0.1, 152), Spike(301, "loss", 1, 14, 0.1, 0.1)]
    run = run_of([4, 4, 4, 4], replace(SETTING, n=n), spikes=spikes)
    first, *_, last = opening(with_losses(run, [2.3, 1, end, end])).splitlines()
    assert "at step 301" in first and "a tenth" in last
    assert ("only 2 examples" in first) == ("First pass drop_last=True" in last) == (n == 992)


def test_a_surge_that_the_run_outlived_does_not_date_its_collapse():
    peaks = {100: 9, 200: 1, 300: 9, 400: 2.4, 500: 2.4}
    watched = [{"step": step, "steps/loss_max": peak} for step, peak in peaks.items()]
    run = with_losses(run_of([4, 4, 4, 4], watched=watched), [2.3, 1, 2.4, 2.4])
    assert "surged by step 300" in opening(run)


def test_the_charts_end_with_a_blow_up_and_tell_of_bad_mixing():
    run = run_of([30] * 9, alerts={"order": "Badly mixed."})
    charts = run_charts(with_losses(run, [2] + [math.nan] * 8).summary())
    assert 200 < charts["loss"].x_range[1] < 500 and "badly mixed" in charts["loss"].note


def test_a_relapse_is_not_called_unexplained_after_a_ratio_beyond_its_edge():
    run = run_of([2, 18, 3, 3, 3])
    run.records[-1]["probe/loss"] = 1.5
    assert "At step 200, sharpness and the batches' noise together were 1.06" in opening(run)
    run.records[1]["stability/break_even"] = 0.9
    assert "may have been unstable between measurements." in opening(run)


@pytest.mark.parametrize(
    ("drawn", "words"),
    [(0, "all examples"), (1, "fresh samples or all examples"), (3, "a fresh sample each")],
)
def test_only_what_was_sampled_is_called_a_sample(drawn, words):
    run = run_of([2, 3, 4], replace(SETTING, fresh=True))
    for record in run.records[:drawn]:
        record["probe/examples"] = 200.0
    assert f"3 measurements on {words}." in str(run.summary())


def test_a_probe_lost_in_its_error_is_not_drawn():
    watched = [
        {"step": step, "update/ratio": 0.9, "update/ratio_stderr": stderr}
        for step, stderr in ((8, 0.1), (16, 18000.0))
    ]
    summary = run_of([2, 3], watched=watched).summary()
    assert list(run_charts(summary, extras=True)["step"].series[0].x) == [8]


def test_the_step_probe_is_drawn_only_on_request():
    run = run_of([2, 3], watched=[{"step": 8, "update/ratio": 0.9}])
    charts = run_charts(run.summary())
    assert not any(8 in one.x for chart in charts.values() for one in chart.series)
    assert [ax.get_label() for ax in run.plot(["step"]).axes] == ["Step length"]
    run.records[:] = [{"step": one["step"], "probe/loss": 1.0} for one in run.records]
    assert [ax.get_label() for ax in run.plot(["ratios"]).axes] == ["Step length"]


def test_the_loss_panel_shows_the_climb_to_an_overflow():
    row = {"step": 8, "steps/count": 8, "steps/first_not_finite": 7}
    run = run_of([30, 30], watched=[row | {"steps/loss": 1e32, "steps/loss_max": 1e33}])
    chart = run_charts(with_losses(run, [2, math.nan]).summary())["loss"]
    assert (list(chart.series[0].x), list(chart.series[0].y)) == ([0, 6], [2, 1e33])
    assert chart.y_range is None


@pytest.mark.parametrize("alerts", [{}, {"order": "Badly mixed."}])
def test_a_loss_far_above_what_well_mixed_steps_saw_is_a_setback(alerts):
    watched = [{"step": step, "steps/loss": 0.2} for step in range(8, 600, 8)]
    run = run_of([2, 3, 4, 4], watched=watched, alerts=alerts)
    lines = opening(with_losses(run, [2, 0.25, 0.25, 0.5]))
    reason = "the data is badly mixed" if alerts else "the loss ends well above its lowest level"
    assert f": {reason}. At step 600, sharpness" in lines
    assert ("(0.200, a mean over batches)" in lines) == (not alerts)


@pytest.mark.parametrize("losses", [[2, 0.5, 0.5, 0.5], [2, 2, 2, 2]])
def test_steps_that_lack_the_rare_hard_examples_show_no_setback_or_collapse(losses):
    watched = [{"step": step, "steps/loss": 0.2} for step in range(8, 600, 8)]
    watched[30] |= {"steps/loss": 10, "steps/loss_max": 80}
    lines = opening(with_losses(run_of([2, 3, 4, 4], watched=watched), losses))
    assert "setback" not in lines and "COLLAPSED" not in lines


@pytest.mark.parametrize(
    ("means", "end", "recovered", "go_back"),
    [
        ({304: 0.2, 400: 0.21, 600: 0.5}, 0.5, 400, False),
        ({304: 0.2, 400: 0.5, 600: 0.5}, 0.5, None, True),
        ({400: 0.5, 600: 0.26}, 0.5, None, False),
        ({400: 0.5, 600: 0.5}, 0.26, None, False),
    ],
)
def test_going_back_needs_all_later_losses_to_be_high(means, end, recovered, go_back):
    watched = [{"step": step, "steps/count": 8, "steps/loss": mean} for step, mean in means.items()]
    run = run_of([2] * 4, watched=watched, spikes=[Spike(300, "loss", 0.2, 1.5, 0.1, 0.1)])
    assert with_losses(run, [2, 1, 0.6, end]).summary().spikes[0].recovered == recovered
    assert ("Go back" in opening(run)) == go_back


def test_a_spike_that_has_not_passed_leads_a_larger_one():
    spikes = [Spike(50, "loss", 0.2, 9, 0.1, 0.1, 60), Spike(300, "loss", 0.2, 2, 0.1, 0.1)]
    assert "step 300 (epoch 3), one of 2:" in opening(run_of([2] * 4, spikes=spikes))


def test_a_loss_of_constant_value_has_not_collapsed():
    watched = [{"step": 8 * i, "steps/loss_max": 0.01 + 0.2 * (i == 3)} for i in range(1, 9)]
    assert not with_losses(run_of([2, 4, 8], watched=watched), [0.01] * 3).summary().collapsed


def test_a_run_without_measurements_shows_its_doubts():
    assert opening(run_of([], doubts=["Why."])) == "CAUTION: Why.\nNothing has been measured yet."


def test_the_rate_is_drawn_from_the_start_and_no_band_makes_a_length_negative():
    row = {"step": 8, "steps/lr_max": 0.1, "update/ratio": 0.25, "update/ratio_stderr": 0.75}
    charts = run_charts(run_of([2, 3], watched=[row]).summary(), extras=True)
    assert list(charts["rate"].series[0].x) == [0, 8]
    step = charts["step"].series[0]
    assert (list(step.low), list(step.high)) == ([0], [1])


def test_a_surge_between_measurements_gives_its_height():
    watched = [{"step": 8, "steps/loss": 5e3, "steps/loss_max": 4e4}]
    high, low = (
        opening(with_losses(run_of([9] * 4, watched=watched), [2.3, 4, 4, end])) for end in (4, 1)
    )
    assert high.startswith("COLLAPSED") and "had reached 4.00e+04 by step 8." in high
    assert "only after a batch's loss had reached 4.00e+04" in low and "needs action" not in low


def test_a_loss_that_hardly_fell_gets_no_all_clear():
    lines = opening(with_losses(run_of([2] * 4), [2.3, 2.27, 2.24, 2.2]))
    assert "less than a tenth" in lines and "needs action" not in lines


def test_an_edge_that_was_met_before_it_held_says_so():
    edge = run_of([5, 27, 17, 22, 22, 22]).summary().verdict.criteria[0]
    assert "at step 200, then three times in a row from a point between steps 400 and 600" in edge


def test_a_dip_below_the_edge_is_told():
    edge = run_of([5, 20, 20, 20, 10, 20, 20, 20]).summary().verdict.criteria[0]
    assert "with a dip to 0.500 times the limit at step 800" in edge


@pytest.mark.parametrize("spikes", [[], [Spike(50, "loss", 1, 1.5, 0.1, 0.1, 55)]])
@pytest.mark.parametrize("sharpness", [2, 20])
@pytest.mark.parametrize(
    ("later", "clear"), [([1, 1, 1, 0.98], False), ([1, 0.9, 0.8, 0.7], True), ([0.1] * 4, True)]
)
def test_an_all_clear_needs_a_falling_or_small_loss(later, clear, sharpness, spikes):
    lines = opening(with_losses(run_of([sharpness] * 5, spikes=spikes), [2, *later]))
    assert any(words in lines for words in ("needs action", "no action", "can go on")) == clear
    assert ("little since step 200" in lines) != clear
    assert ("try a lower learning rate" in lines) == (sharpness == 20 and not clear)


@pytest.mark.parametrize("end", [20, 2000])
@pytest.mark.parametrize("marked", [False, True])
def test_losses_that_are_not_comparable_wreck_nothing(marked, end):
    run = with_losses(run_of([2, 3, 4, 4], notes=[REREAD] * (not marked)), [2, 1, 0.5, end])
    run.records[-1]["loop/differs"] = float(marked)
    assert not run.summary().wrecked and "does not show progress or harm." in opening(run)
    assert "Not healthy" not in opening(run) and "lower" not in opening(run)
    run.watched = [{"step": 8, "steps/loss": 2}, {"step": 600, "steps/loss": end}]
    assert run.summary().wrecked == marked


def test_a_wreck_warns_that_lower_curvature_is_no_improvement():
    for end, warned in ((0.5, False), (2000, True)):
        charts = run_charts(with_losses(run_of([9, 5, 1]), [2, 1, end]).summary())
        assert ("no sign of improvement" in charts["sharpness"].note) == warned


def test_few_measurements_are_drawn_as_points():
    few, many = (run_charts(run_of([2] * count).summary())["loss"] for count in (5, 50))
    assert (few.series[0].marker, many.series[0].marker) == (".", None)


def test_doubts_come_first_and_five_lines_lose_nothing():
    alerts = {topic: f"Mind the {topic}." for topic in ("order", "stairs", "gap", "door")}
    run = run_of([2, 3, 4], doubts=["One doubt.", "Another."], alerts=alerts)
    lines, verdict = run.summary().verdict.opening, str(run.summary())
    assert len(lines) <= 5 and lines[0] == "CAUTION: One doubt. (1 more under Details.)"
    assert all(verdict.count(line) == 1 for line in [*run.doubts, *alerts.values()])


@pytest.mark.parametrize(
    "key", ["hessian/converged", "hessian/lambda_min_converged", "fisher/density_converged"]
)
def test_every_solve_that_stopped_short_is_named(key):
    run = run_of([30, 40, 25, 9, 5])
    run.records[1][key] = 0.0
    assert f"CAUTION: At step 200, a solve did not converge (see {key})." in opening(run)
    assert "to 5.00, with a peak of 40.0 at step 200; no plateau" in str(run.summary())


def test_clipping_is_mentioned_only_where_it_acts():
    def verdict(*shares):
        rows = [
            {"step": count, "steps/count": count, "steps/clipped": share}
            for count, share in zip((10, 30), shares, strict=True)
        ]
        return str(run_of([2, 3], watched=rows).summary())

    assert "clipping acted at 25% of the steps" in verdict(1.0, 0.0)
    assert "clip" not in verdict(0.0, 0.0)


def test_what_does_not_apply_is_left_out():
    adam = replace(SETTING, optimizer="Adam", update="adaptive")
    assert "Proposition 8" not in str(run_of(TO_THE_NOISY_EDGE, adam).summary())
    momentum = str(run_of(TO_THE_NOISY_EDGE, replace(SETTING, update="momentum")).summary())
    assert "Proposition 8 is an extrapolation" in momentum and "Stochastic" not in momentum


def test_without_the_detector_the_plain_eigenvalue_is_given_as_such():
    plain = [
        {"step": s, "epoch": s / 100, "lr": 0.1, "hessian/lambda_1": 3.0 + s} for s in (12, 15)
    ]
    verdict = str(Run(replace(SETTING, update="adaptive"), plain).summary())
    assert "The Hessian's top eigenvalue went from 15.0 to 18.0" in verdict
    assert "Stability was not judged: not measured." in verdict


def test_verdict_records_and_figure_agree_where_more_examples_were_consulted():
    run = run_of([10, 17.2, 16], replace(SETTING, examples=100))
    run.records[0]["verified/stability/ratio"] = 0.228
    run.records[1]["stability/ratio_stderr"] = 0.05
    reason = run.summary().findings["edge_of_stability"].reason
    assert reason.startswith(
        "measurements peaked at 0.86 ± 0.05 times the limit, at step 200, and on more examples"
    )
    series = run_charts(run.summary())["ratios"].series
    curve, points = (one for one in series if "Edge of stability" in (one.label, one.of))
    assert (max(curve.y), curve.high[1], *points.y) == pytest.approx((0.86, 0.91, 0.228))


def test_the_figure_has_the_chosen_panels_and_size_and_names_its_lines():
    run = run_of([2, 3, 2, 900, 3, 2], spikes=[Spike(590, "loss", 1, 9, 0.1, 0.1)])
    figure = run.plot(["sharpness", "rate"], size=(7, 3))
    assert list(figure.get_size_inches()) == [7, 3]
    assert [ax.get_yscale() for ax in figure.axes] == ["log", "linear"]
    legends = [*figure.legends, figure.axes[0].get_legend()]
    assert {"stability limit 2/η", "Spike"} <= {
        t.get_text() for one in legends for t in one.get_texts()
    }
    with pytest.raises(ValueError, match="loss, sharpness, rate, ratios"):
        run.plot(["accuracy"])


@pytest.mark.parametrize(
    ("value", "stderr", "text"),
    [
        (0.954, 0.96, "1.0 ± 1.0"),
        (0.5595, 0.089, "0.56 ± 0.09"),
        (12345.6, 130, "12,350 ± 130"),
        (-0.001, 0.3, "0.0 ± 0.3"),
        (5.14e12, 3e11, "5.1e+12 ± 3e+11"),
        (123.456, 0, "123"),
        (2.345, math.nan, "2.3 (error unknown)"),
    ],
)
def test_a_number_ends_where_its_error_begins(value, stderr, text):
    assert plus_minus(value, stderr) == text


@given(st.lists(st.floats(allow_infinity=False), min_size=1, max_size=8), st.floats(0, 1e30))
def test_any_records_have_a_verdict(sharpness, stderr):
    run = run_of(sharpness, replace(SETTING, fresh=True, examples=100))
    for record in run.records:
        record |= {f"{key}_stderr": stderr for key in record if "/" in key}
    assert 1 <= len(run.summary().verdict.opening) <= 5


def test_a_spike_and_a_short_last_batch_each_get_their_advice():
    watched = [{"step": step, "steps/loss": 0.2} for step in (592, 600)]
    spikes = [Spike(300, "loss", 1, 9, 0.1, 4.0, recovered=400)]
    run = run_of([2, 3, 4, 4], replace(SETTING, n=992), watched=watched, spikes=spikes)
    first, *_, last = run.summary().verdict.opening
    assert "avoid the leap" in first and "drop_last=True" in last


def test_a_collapse_is_marked_and_leaves_no_room_for_proposition_8():
    summary = with_losses(run_of([30] * 4), [2, 80, 50, 40]).summary()
    assert summary.events["proposition_8"] == 0 and "does not apply" in summary.verdict.criteria[1]
    marks = {event.label: event.x for event in run_charts(summary)["loss"].events}
    assert marks["Collapse: the loss has surged"] == 200 and "Proposition" not in str(marks)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_of([5, 20, 20, 21, 20], notes=[f"{SCOPE} one part."]), "At the edge of stability"),
        (with_losses(run_of([30] * 4), [2, 80, 50, 40]), "COLLAPSED"),
        (run_of([2, 3, 4], spikes=[Spike(300, "loss", 0.2, 9, 0.1, 0.1)]), "SPIKE; Not healthy"),
        (run_of([2, 3], doubts=["Another loss."]), "CAUTION (see the verdict); Stable"),
    ],
)
def test_the_headline(run, words):
    assert run.summary().verdict.headline == words


def test_only_the_default_figure_has_the_headline():
    run = run_of([2, 3])
    titles = [
        run.plot(**how).get_suptitle() for how in ({}, {"panels": ["loss"]}, {"size": (7, 5)})
    ]
    assert titles == ["Stable", "", ""]


def test_the_figure_says_what_is_normal_at_the_edge():
    edge, stable = (run_charts(run_of([level] * 4).summary()) for level in (21, 5))
    assert "bumps are normal" in edge["loss"].note and "somewhat above" in edge["sharpness"].note
    assert "edge" not in stable["loss"].note + stable["sharpness"].note
    assert edge["sharpness"].y_range[0] == 0


@pytest.mark.parametrize(("gradient", "found"), [(5.0, [60]), (0.4, [])])
def test_a_noisy_loss_spikes_if_a_huge_gradient_came_first(gradient, found):
    finder, spikes = SpikeFinder(), []
    for step in range(1, 80):
        loss = {40: 0.55, 60: 1.3}.get(step, 0.15 + 0.05 * (step % 2))
        norm = {40: 1.0, 59: gradient}.get(step, 0.4)
        finder.see(Step(step, 0.1, loss, norm, 1.0), spikes)
    assert [spike.step for spike in spikes] == found

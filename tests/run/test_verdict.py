"""The words of the verdict, for records written by hand."""

from dataclasses import replace

from sgd_dynamics.run import Run
from sgd_dynamics.stability import Setting

SETTING = Setting(1000, 10, 100, 1000, "single-shuffle", False, "SGD", "plain")


def records(sharpness):
    return [
        {
            "step": 200 * index,
            "epoch": 2.0 * index,
            "lr": 0.1,
            "stability/sharpness": value,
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


RECORDS = records([4, 8, 12, 17, 17.2, 17, 16.9, 17, 17])


def test_a_whole_verdict():
    summary = Run(SETTING, RECORDS, notes=["A note."], outcome="finished").summary()
    assert str(summary).splitlines() == [
        "n = 1000, b = 10, k = 100, single-shuffle; SGD, η = 0.1.",
        "Finished at step 1,600 (epoch 16); 9 measurements on all examples.",
        "Proposition 8's inequality: first met between steps 200 and 400 (epochs 2 and 4).",
        "  Its hypothesis c‖g‖ ≪ 1 fails there: c‖g‖ = 3.4.",
        "  Its conclusion, that the regularizer's step outgrows GD's:",
        "    there it holds (ratio 10^5.2) with the paper's kernel "
        "and fails (ratio 0.01) with the exact one;",
        "    of 6 later measurements, it holds at 6 with the paper's and at 0 with the exact one.",
        "Break-even point: first met between steps 400 and 600 (epochs 4 and 6).",
        "Edge of stability: not seen (its ratio peaked at 0.860, at step 800).",
        "Stochastic edge: undetermined (met from step 1,600, but not yet three times in a row).",
        "First: Proposition 8's inequality.",
        "Sharpness levelled off at 17 (range 16.9 to 17.2), 0.85 of the threshold, "
        "from step 600 (epoch 6).",
        "Thresholds assume no gradient clipping.",
        "A note.",
    ]
    assert summary.events == {
        "proposition_8": 400,
        "edge_of_stability": None,
        "break_even": 600,
        "stochastic_edge": None,
    }


def test_momentum_is_called_an_extrapolation():
    verdict = str(Run(replace(SETTING, update="momentum"), RECORDS).summary())
    assert "Proposition 8 is an extrapolation" in verdict
    assert "Stochastic edge: not applicable" in verdict


def test_a_peak_without_a_plateau_and_a_solve_that_stopped_short():
    run = Run(SETTING, records([30, 40, 25, 9, 5]))
    run.records[1]["hessian/converged"] = 0.0
    verdict = str(run.summary())
    assert "Edge of stability: true from the start." in verdict
    assert "went from 30 to 5, with a peak of 40 at step 200; no plateau was seen." in verdict
    assert "At step 200, an eigensolve stopped short of its tolerance." in verdict


def test_the_plain_eigenvalue_is_not_called_preconditioned():
    plain = [{"step": s, "epoch": s / 100, "lr": 0.1, "hessian/lambda_1": 3.0 + s} for s in (0, 5)]
    adam = replace(SETTING, optimizer="Adam", update="adaptive")
    assert "The Hessian's top eigenvalue went from 3 to 8" in str(Run(adam, plain).summary())
    assert "The Hessian's top eigenvalue was 3 at step 0." in str(Run(adam, plain[:1]).summary())


def test_measurements_that_failed_do_not_count_against_the_conclusion():
    failed = {"step": 1800, "epoch": 18.0, "lr": 0.1, "probe/loss": float("nan")}
    assert "of 6 later measurements" in str(Run(SETTING, [*RECORDS, failed]).summary())


def test_a_loss_that_blows_up_and_stays_finite_is_reported():
    def verdict(first, last):
        run = Run(SETTING, records([4, 8]), outcome="finished")
        run.records[0]["probe/loss"], run.records[1]["probe/loss"] = first, last
        return str(run.summary())

    assert "The loss BLEW UP, from 0.97 to 1e+12." in verdict(0.97, 1e12)
    assert "BLEW UP" not in verdict(0.97, 3) + verdict(-1, -2)

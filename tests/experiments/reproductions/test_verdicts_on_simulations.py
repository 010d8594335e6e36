"""The reproductions' judgements, on made-up simulations for which a claim is true or false."""

import math
from types import SimpleNamespace as Made

import pytest
import torch

import sgd_dynamics as sgd
from sgd_dynamics.experiments.reproductions import (
    convergence_rate,
    drift_on_mnist,
    escape_time,
    least_squares_limit,
    product_model,
    scaling_limit,
    sgd_against_model,
    stationary_error,
    w_shape,
)
from sgd_dynamics.experiments.reproductions._exponents import SHUFFLES
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.theory import Agreement

WITHOUT, WITH = "random-reshuffle", "with-replacement"
NAMES = [scheme.name for scheme in SHUFFLES]


def verdicts(claims):
    return [claim.agrees for claim in claims]


def only_false(index, count):
    return [place != index for place in range(count)]


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("power", "expected"), [(-0.5, [True, True]), (-0.3, [False, False]), (-1, [False, True])]
)
def test_a_rate_must_match_inside_epochs_and_may_be_faster_at_their_ends(power, expected):
    size = convergence_rate.Size(64, 1, 16)

    def errors(power):
        return convergence_rate.Errors(*(torch.arange(1.0, 65) ** power).expand(2, 16, 64))

    by_scheme = dict.fromkeys(NAMES, errors(-0.5)) | {WITHOUT: errors(power), WITH: errors(0)}
    judges = convergence_rate._rate_claim, convergence_rate._end_claim
    assert [judge(0.5, by_scheme, size).agrees for judge in judges] == expected


@pytest.mark.parametrize(
    ("fresh", "repeated", "verdict"), [(0.5, 0, True), (0, 0, False), (0.5, 0.5, False)]
)
def test_only_fresh_orders_may_carry_the_logarithm(fresh, repeated, verdict):
    def errors(slope):
        squares = 1 + slope * (torch.arange(64.0) - 31).clamp(min=1).log()
        largest = (squares / (1.5 + torch.arange(64))).sqrt().expand(16, 64)
        return convergence_rate.Errors(largest, largest)

    by_scheme = {name: errors(fresh if "reshuffle" in name else repeated) for name in NAMES}
    assert convergence_rate._logarithm_claim(by_scheme, 0.5).agrees is verdict


@pytest.mark.parametrize(("power", "verdict"), [(0.2, True), (-0.2, False)])
def test_the_error_must_have_the_stated_power_of_the_period(power, verdict):
    errors = {WITHOUT: (torch.tensor(convergence_rate.PERIODS) ** power).expand(16, -1)}
    assert convergence_rate._period_claim(0.3, errors).agrees is verdict


@pytest.mark.parametrize(
    ("place", "cosine", "length", "expected"),
    [
        ((20, "OURS"), 0.8, 0.5, [True, True, True, True]),  # Beyond the hypothesis.
        ((0.2, "OURS"), 0.9, 1, [False, True, True, True]),
        ((0.2, "OURS"), 0.981, 1, [None, True, True, True]),
        ((2, "OURS"), 1, 0.8, [True, False, True, True]),
        ((2, "REPLACED"), 1, 1.2, [True, True, False, True]),
        ((20, "OURS"), 0.6, 1, [True, True, True, False]),
        ((20, "OURS"), math.nan, math.nan, [True, True, True, None]),
    ],
)
def test_the_drift_is_judged_within_its_hypothesis_and_its_errors(place, cosine, length, expected):
    def found(cosine, length):
        return Agreement(Estimate(cosine, 0.002), Estimate(length, 0.01))

    row = dict.fromkeys((drift_on_mnist.OURS, drift_on_mnist.REPLACED), found(1, 1))
    table = {size: row | {drift_on_mnist.SMITH: found(0.7, 1.5)} for size in (0.2, 2, 20)}
    table[place[0]][getattr(drift_on_mnist, place[1])] = found(cosine, length)
    assert verdicts(drift_on_mnist._claims(table, locality=0.02)) == expected


def escapes(epochs):
    return Made(median=Estimate(epochs), epochs=torch.full((16,), epochs, dtype=torch.float64))


@pytest.mark.parametrize("wrong", [None, *range(5)])
def test_escape_times_must_match_the_counts_and_beat_the_other_methods(wrong):
    sizes, predicted, measured = [0.1, 1.0], [], []
    for size in sizes:
        epochs = 10 * size ** (-1.5 if wrong == 4 else -0.8)
        exact, printed, *others = (
            epochs * (0.7 if wrong == i and size == 1 else 1.1) for i in range(4)
        )
        predicted.append(Made(epochs=Estimate(exact), printed_strict_epochs=printed))
        times = map(escapes, (epochs, *others))
        measured.append(dict(zip((WITHOUT, WITH, "noisy-gd"), times, strict=True)))
    assert verdicts(escape_time._strict_claims(sizes, predicted, measured)) == only_false(wrong, 5)


@pytest.mark.parametrize(("printed", "verdict"), [(110, True), (250, False)])
def test_the_flat_escape_is_judged_by_the_printed_count(printed, verdict):
    predicted = Made(printed_flat_epochs=printed, small_c_epochs=100, epochs=Estimate(100))
    assert escape_time._flat_claim(predicted, {WITHOUT: escapes(100)}).agrees is verdict


@pytest.mark.parametrize("wrong", [None, *range(3)])
def test_the_limit_must_be_approached_and_be_that_of_least_squares(wrong):
    sizes, times = (16, 64, 256), torch.arange(1.0, 9).double()
    spreads = torch.tensor(sizes).double()[:, None] ** (-0.25 if wrong == 2 else -0.5)
    limits, fits = least_squares_limit.TRUTH + spreads * normal(2, 1000, 3, 3)
    fits = fits + 0.02 * (wrong == 1)
    gaps = times[:, None] ** (-0.4 if wrong == 0 else -0.7)
    solutions = [
        Made(times=times, values=points[:, None] + gaps, limit=Made(points=points, converged=True))
        for points in limits.unbind(1)
    ]
    claims = least_squares_limit._claims(sizes, solutions, limits, fits, time=8)
    assert verdicts(claims) == only_false(wrong, 3)


@pytest.mark.parametrize("wrong", [None, *range(4)])
def test_the_product_models_paths_must_end_arrive_and_swing_as_published(wrong):
    def path(end, arrival=5, swing=0.0):
        imbalance = torch.where(torch.arange(20) < arrival, 35.0, end)
        second = ((imbalance + (imbalance**2 + 4 * (1 + swing) ** 2).sqrt()) / 2).sqrt()
        return torch.stack([(1 + swing) / second, second], dim=1)[:, None]

    paths = {}
    for lr in (product_model.SMALL, product_model.LARGE):
        paths["full-batch", lr] = path(20 + lr * (100 if wrong == 0 else -100))
        paths["noisy-gd", lr] = path(0.5 if wrong == 1 else 10)
        paths[WITH, lr] = path(0.1, arrival=8, swing=0.1)
        paths[WITHOUT, lr] = path(0.1, 9 if wrong == 2 else 5, 0.2 if wrong == 3 else 0.05)
    assert verdicts(product_model._claims(paths)) == only_false(wrong, 4)


@pytest.mark.parametrize("wrong", [None, *range(3)])
def test_sums_must_have_the_copulas_close_in_on_them_and_turn_gaussian(wrong):
    sizes = (8, 64, 512)
    gaps = (torch.tensor(sizes) ** (0.1 if wrong == 1 else -0.5)).expand(16, -1)
    sums = normal(500, 2) * (1.5 if wrong == 0 else 1)
    measured = {WITHOUT: scaling_limit.Measured(torch.eye(2).double(), [sums], gaps)}
    # A share p of ones among zeros has the excess kurtosis 1/p − 3.
    kurtosis = 6 * torch.tensor(scaling_limit.KURTOSIS_SIZES) ** (-0.5 if wrong == 2 else -1.0)
    short = (torch.arange(16_000)[:, None] // 16 < 1000 / (kurtosis + 3)).double()
    assert verdicts(scaling_limit._claims(sizes, measured, short)) == only_false(wrong, 3)


@pytest.mark.parametrize("wrong", [None, *range(4)])
def test_the_model_must_have_sgds_mean_and_variances_where_ordinary_noise_has_not(wrong):
    steps, noise = torch.arange(9.0)[:, None], normal(32, 1, 1, 2)
    noise = (noise - noise.mean(0)) * (steps > 0)
    spread = torch.ones(2, 9, 1)
    spread[1, 1::2] = 1.3 if wrong == 1 else 1.05
    spread[1, 4::4] = 0.7 if wrong == 2 else 1
    shuffled = (
        steps * torch.tensor([1, 1.1 if wrong == 0 else 1.02])[:, None, None] + spread * noise
    )
    ordinary = steps + (1 if wrong == 3 else 3) * noise.expand(-1, 2, -1, -1)
    runs = dict.fromkeys(NAMES, shuffled) | {WITH: ordinary}
    assert verdicts(sgd_against_model._claims("", runs, k=2)) == only_false(wrong, 4)


@pytest.mark.parametrize(("power", "verdict"), [(1.0, True), (2.0, False)])
def test_the_models_variance_must_have_sgds_power_of_the_rate(power, verdict, monkeypatch):
    noise = normal(16, 1, 1, 2)

    def both(self, scheme, epochs, decay):
        model = power if scheme is sgd.SingleShuffle else 1.0
        return noise * self.lr ** torch.tensor([1.0, model])[:, None, None]

    monkeypatch.setattr(sgd_against_model.Problem, "both", both)
    problem = sgd_against_model.Problem(None, lr=1.0, paths=16, seed=0)
    assert sgd_against_model._exponent_claim("", problem, (2, 4)).agrees is verdict


@pytest.mark.parametrize(
    ("values", "verdict"),
    [((3, 2, 1), True), ((2, 2, 1), False), ((3, 3, 1), False), ((3, 2, 1.2), False)],
)
def test_the_stationary_error_needs_both_powers_and_the_constant(values, verdict):
    *fits, ratio = (Estimate(value, 0.01) for value in values)
    assert stationary_error._claim(sgd.RandomReshuffle, "", fits, ratio).agrees is verdict


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [True, True, True, True]),
        ({"escape": 99}, [False, True, False, True]),
        ({"trend": 0.1}, [True, False, True, True]),
        ({"escape": 6}, [True, True, None, True]),
        ({"excess": 0.03}, [True, True, True, False]),
    ],
)
def test_sgd_must_flatten_then_escape_and_sooner_without_replacement(options, expected):
    def history(escape=4, trend=-0.1, excess=0.01):
        epochs = torch.arange(8.0)
        loss = torch.where(epochs < escape, 0.13 + excess * (epochs > 0), 0)
        # After the escape they fall whatever they did before.
        others = torch.where(epochs < escape, 1 + trend * epochs, 0.1)
        values = torch.stack([loss, others, others, others], dim=1)[..., None].expand(-1, -1, 10)
        return w_shape.History(epochs, values, torch.zeros(10, 1))

    pair = {WITHOUT: history(**options), WITH: history(escape=6, excess=0.02)}
    assert verdicts(w_shape._claims(20, torch.zeros(10, 1), {2: pair, 1: pair})) == expected
